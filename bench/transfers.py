"""The Python client's calls on large inputs, each against the same work done outside a sandbox."""

from __future__ import annotations

import io
import os
import pickle
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from bench.client import Echo
from bench.harness import Bench, timed
from substrate.client.blocking import Actor, Client

FILES, BUILT_FILES, FILES_IN_A_FOLDER = 100_000, 10_000, 200
LARGE_MIB, ARGUMENT_MIB, LOG_MIB = 1024, 10, 16
COPY_ALL = "FROM ax.internal/base\nCOPY . /files\n"
FILE_SERVER = ["python3", "-m", "http.server", "8080"]


def run(bench: Bench) -> None:
    with bench.cluster(workers=1) as (_, client):
        for measure in (small_files, large_data):
            with client.create(command=FILE_SERVER, port=8080) as box:
                box.resume()
                measure(bench, box)
        build(bench, client)
        log(bench, client)
        arguments(bench, client)


def outside(script: str, *words: Path | int) -> float:
    command = ["sh", "-c", script, "sh", *map(str, words)]
    return timed(partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL))


def make_files(source: Path, count: int) -> dict[str, float]:
    """Returns how long each baseline takes on them."""
    for number in range(count):
        folder = source / str(number // FILES_IN_A_FOLDER)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / str(number)).write_bytes(os.urandom(number % 2000))
    scripts = {
        "tar into tar": 'mkdir "$2" && tar -C "$1" -c . | tar -C "$2" -x',
        "tar into tar, again": 'tar -C "$1" -c . | tar -C "$2" -x',
        "find -ls": 'find "$2" -ls',
        "rm -r": 'rm -r "$2"',
    }
    return {name: outside(script, source, source.with_name("untarred")) for name, script in scripts.items()}


def build(bench: Bench, client: Client) -> None:
    baselines = make_files(source := bench.scratch / "context", count := bench.rounds(BUILT_FILES))
    for name, baseline in (("build", "tar into tar"), ("build, unchanged", "find -ls")):
        ours = timed(lambda: client.build(source, "files", dockerfile=io.StringIO(COPY_ALL)))
        bench.compare(f"{name}, {count:,} small files", "s", ours, baselines[baseline], baseline)


def small_files(bench: Bench, box: Actor) -> None:
    source, downloaded = bench.scratch / "small", bench.scratch / "downloaded"
    baselines = make_files(source, count := bench.rounds(FILES))
    upload, download = partial(box.upload, source, "small"), partial(box.download, "small", downloaded)
    calls: tuple[tuple[str, Callable[[], object], str], ...] = (
        ("upload", upload, "tar into tar"),
        ("upload over an earlier copy", upload, "tar into tar, again"),
        ("download", download, "tar into tar"),
        ("download over an earlier copy", download, "tar into tar, again"),
        ("list_files", lambda: box.list_files("small", 2), "find -ls"),
        ("A recursive watcher", lambda: box.start_watcher("small", recursive=True).stop(), "find -ls"),
        ("suspend", box.suspend, "tar into tar"),
        ("resume", box.resume, "find -ls"),
        ("remove", lambda: box.remove("small"), "rm -r"),
    )
    for name, call, baseline in calls:
        bench.compare(f"{name}, {count:,} small files", "s", timed(call), baselines[baseline], baseline)


def large_data(bench: Bench, box: Actor) -> None:
    mebibytes, source, copy = bench.rounds(LARGE_MIB), bench.scratch / "large", bench.scratch / "copy"
    data = os.urandom(1 << 20) * mebibytes
    source.write_bytes(data)
    piped = outside('cat "$1" | cat >"$2"', source, copy)
    for name, call in (
        ("upload", lambda: box.upload(source, "large")),
        ("write_file over it", lambda: box.write_file("large", data)),
        ("download", lambda: box.download("large", copy)),
        ("read_file", lambda: box.read_file("large")),
        ("A request's reply", lambda: box.request("GET", "/large")),
        ("A command's input", lambda: box.exec(["wc", "-c"], stdin=data)),
        ("A background process's input", lambda: box.start(["wc", "-c"], stdin=True).write(data, close=True)),
        ("A command's output", lambda: box.exec(["cat", "large"])),
        ("A launched process's output", lambda: sum(1 for _ in box.launch(["cat", "large"]))),
        ("A shell command's output", lambda: box.shell().run("cat large")),
        ("move to another file system", lambda: box.move("large", "/tmp/large")),
    ):
        bench.compare(f"{name}, {mebibytes} MiB", "s", timed(call), piped, "cat into cat")


def log(bench: Bench, client: Client) -> None:
    script = f"yes a line of a log | head -c {LOG_MIB}M"
    piped = outside(script)
    with client.create(command=["sh", "-c", script]) as job:
        for name, call in (
            ("resume and follow_logs", lambda: (job.resume(), list(job.follow_logs()))),
            ("logs", job.logs),
        ):
            bench.compare(f"{name}, {LOG_MIB} MiB", "s", timed(call), piped, "the command alone")


def arguments(bench: Bench, client: Client) -> None:
    value, rounds = os.urandom(ARGUMENT_MIB << 20), range(bench.rounds(30))

    def through_a_pipe() -> None:
        pickle.loads(
            subprocess.run(["cat"], input=pickle.dumps(value), capture_output=True, check=True).stdout
        )

    with client.spawn(Echo) as actor:
        ours = median(timed(lambda: actor.call.echo(value)) for _ in rounds)
    bare = median(timed(through_a_pipe) for _ in rounds)
    bench.compare(f"A Python call that echoes {ARGUMENT_MIB} MiB", "s", ours, bare, "a pickle through cat")
