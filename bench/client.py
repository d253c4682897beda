"""The Python client's calls on large inputs, each against the same work done outside a sandbox."""

from __future__ import annotations

import os
import pickle
import subprocess
from functools import partial
from pathlib import Path
from statistics import median

from bench.harness import Bench, timed
from substrate.client.blocking import Actor, Client

FILES, FILES_IN_A_FOLDER = 100_000, 200
LARGE_MIB, ARGUMENT_MIB = 1024, 10
RECORDS = 2000


class Echo:
    def echo(self, value: bytes) -> bytes:
        return value


def run(bench: Bench) -> None:
    with bench.cluster(workers=1) as (_, client):
        measure(bench, client)


def measure(bench: Bench, client: Client) -> None:
    with client.create() as box:
        commands(bench, box)
        small_files(bench, box)
        large_data(bench, box)
    arguments(bench, client)
    records(bench, client)


def outside(script: str, *words: Path | int) -> float:
    return timed(partial(subprocess.run, ["sh", "-c", script, "sh", *map(str, words)], check=True))


def commands(bench: Bench, box: Actor) -> None:
    shell, rounds = box.shell(), range(bench.rounds(200))
    shell.run("true")
    bare = median(outside(":") for _ in rounds) * 1000
    for name, call in (
        ("exec", lambda: box.exec(["true"])),
        ("A shell's command", lambda: shell.run("true")),
    ):
        bench.compare(name, "ms", median(timed(call) for _ in rounds) * 1000, bare, "a local process")


def small_files(bench: Bench, box: Actor) -> None:
    count, source = bench.rounds(FILES), bench.scratch / "small"
    for number in range(count):
        folder = source / str(number // FILES_IN_A_FOLDER)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / str(number)).write_bytes(os.urandom(number % 2000))
    tar = outside('mkdir "$2" && tar -C "$1" -c . | tar -C "$2" -x', source, bench.scratch / "untarred")
    upload = partial(box.upload, source, "small")
    download = partial(box.download, "small", bench.scratch / "downloaded")
    for name, call in (("Upload", upload), ("Download", download)):
        bench.compare(f"{name} of {count:,} small files", "s", timed(call), tar, "tar into tar")
        bench.compare(f"{name} of them over an earlier copy", "s", timed(call), tar, "tar into tar")


def large_data(bench: Bench, box: Actor) -> None:
    mebibytes, source, copy = bench.rounds(LARGE_MIB), bench.scratch / "large", bench.scratch / "copy"
    data = os.urandom(1 << 20) * mebibytes
    source.write_bytes(data)
    piped = outside('cat "$1" | cat >"$2"', source, copy)
    for name, call in (
        ("Upload of a file", lambda: box.upload(source, "large")),
        ("Download of a file", lambda: box.download("large", copy)),
        ("read_file", lambda: box.read_file("large")),
        ("A command's input", lambda: box.exec(["wc", "-c"], stdin=data)),
        ("A command's output", lambda: box.exec(["cat", "large"])),
        ("A shell command's output", lambda: box.shell().run("cat large")),
    ):
        bench.compare(f"{name}, {mebibytes} MiB", "s", timed(call), piped, "cat into cat")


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


def records(bench: Bench, client: Client) -> None:
    """Calls on many actors at once, against one call for each."""
    count, labels = bench.rounds(RECORDS), {"bench": "client"}
    with client.spawn(Echo) as parent:
        singly = timed(lambda: [parent.info() for _ in range(count)])
        for name, call in (
            ("fork", lambda: parent.fork(count, labels=labels)),
            ("actors", lambda: client.actors(labels)),
            ("delete_actors", lambda: client.delete_actors(labels)),
            ("map", lambda: list(parent.map(lambda child, item: item, range(count)))),
        ):
            bench.compare(f"{name}, {count:,} actors", "s", timed(call), singly, "as many calls of info")
