"""Every call of the Python client, on small inputs and on many records. `transfers` has the large inputs."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from subprocess import run as local_process
from time import perf_counter
from typing import Any

from ax_api.demo.job import COUNTER, COUNTER_PORT
from bench.harness import Bench
from substrate.client.blocking import Actor, Client

RECORDS = 2000
LABELS = {"bench": "client"}
DOCKERFILE = "FROM ax.internal/base\nCOPY file /file\nRUN cp /file /copy\n"


class Echo:
    def echo(self, value: bytes) -> bytes:
        return value


class Timer:
    """Makes calls, and keeps each one's times under its name. An iterator is read to its end."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)

    def __call__(self, call: Callable[..., Any], *args: Any, _as: str = "", **kwargs: Any) -> Any:
        began = perf_counter()
        result = call(*args, **kwargs)
        if isinstance(result, Iterator):
            result = list(result)
        self.seconds[_as or call.__qualname__].append(perf_counter() - began)
        return result

    def report(self, bench: Bench, reference: str, suffix: str = "") -> None:
        milliseconds = {name: 1000 * median(seconds) for name, seconds in self.seconds.items()}
        baseline = milliseconds.pop(reference)
        for name, ours in milliseconds.items():
            bench.compare(name + suffix, "ms", ours, baseline, reference)


def records(time: Timer, client: Client, box: Actor, folder: Path) -> None:
    time(box.info)
    for listing in (client.cluster, client.workers, client.actors, client.list_page, client.usage):
        time(listing)
    actor = time(client.create, "one", labels=LABELS)
    time(client.get, "one")
    time(actor.set_ttl, "1h")
    time(actor.set_egress, ["example.com:443"])
    time(actor.annotate, {"note": "text"})
    time(actor.url, 80)
    time(actor.events)
    time(box.logs)
    time(actor.delete)
    time(client.delete_actors, client.create(labels=LABELS).info().labels)
    time(client.create_template, "one", command=["true"])
    time(client.pull_image, "ax.internal/base", name="one")
    time(client.put_secret, "one", {"key": "value"})
    for call in (client.templates, client.images, client.secrets, client.quota):
        time(call)
    for by_name in (client.template, client.image, client.delete_template, client.delete_image):
        time(by_name, "one")
    time(client.delete_secret, "one")
    time(client.set_quota, actors=None)


def processes(time: Timer, client: Client, box: Actor, folder: Path) -> None:
    time(local_process, ["sh", "-c", ":"], _as="a local process")
    time(box.exec, ["true"])
    time(box.launch, ["true"])
    cat = time(box.start, ["cat"], stdin=True)
    time(cat.write, "text")
    time(cat.read)
    time(box.processes)
    time(cat.signal)
    time(cat.wait)
    time(cat.consume)
    terminal = box.launch(["cat"], terminal=(24, 80))
    cat = box.process(next(terminal).started.pid)
    time(cat.resize, 50, 132)
    cat.signal()
    list(terminal)
    time(box.usage)
    time(box.shell().run, "true", _as="Shell.run, the first")
    time(box.shell().run, "true")
    time(box.shell().close)


def files(time: Timer, client: Client, box: Actor, folder: Path) -> None:
    def stream() -> None:
        with box.stream("POST", content=b"") as reply:
            reply.read()

    time(box.exec, ["true"])
    time(box.request, "POST", content=b"")
    time(stream, _as="Actor.stream")
    time(box.make_folder, "folder")
    time(lambda: next(box.watch("folder")), _as="Actor.watch, until it has begun")
    watcher = time(box.start_watcher, "folder")
    time(box.write_file, "folder/file", b"text")
    time(watcher.changes)
    time(watcher.stop)
    for by_path in (box.read_file, box.read_chunks, box.stat):
        time(by_path, "folder/file")
    time(box.list_files, "folder")
    for what, path in (("a file", "folder/file"), ("a folder", "folder")):
        time(box.download, path, folder.parent / what, _as=f"Actor.download of {what}")
        time(box.upload, folder.parent / what, path, _as=f"Actor.upload of {what}")
    time(box.move, "folder", "moved")
    time(box.remove, "moved")


def snapshots(time: Timer, client: Client, box: Actor, folder: Path) -> None:
    def changed() -> Actor:
        box.exec(["touch", "file"])
        return box

    time(changed().suspend)
    time(box.resume)
    mark = time(changed().checkpoint)
    time(changed().rollback, mark)
    time(box.drop_checkpoint, mark)
    time(changed().fork, labels=LABELS)
    time(changed().save_template, "saved", replace=True)
    time(client.create_template, "golden", golden=True, _as="Client.create_template, golden")
    client.delete_template("golden")
    with time(client.spawn, Echo) as echo:
        time(echo.call.echo, b"", _as="Actor.call")
    with client.create(command=["echo", "text"], trace=True) as job:
        time(job.resume, _as="Actor.resume, the first")
        time(job.follow_logs)
        time(job.trace)
        time(client.trace, job.name)
        time(job.delete, _as="Actor.delete, of a running one")
    client.delete_actors(LABELS)


def builds(time: Timer, client: Client, box: Actor, folder: Path) -> None:
    def by_hand() -> None:
        with client.create(image="ax.internal/base") as actor:
            actor.upload(folder / "file", "/file")
            actor.exec(["cp", "/file", "/copy"])
            actor.suspend()

    time(by_hand, _as="the same steps in an actor")
    for name, fresh in (("Client.build", True), ("Client.build, unchanged", False)):
        time(client.build, folder, "built", dockerfile=io.StringIO(DOCKERFILE), no_cache=fresh, _as=name)


# Each function leaves the cluster as it found it. Its calls are compared with the one that is named.
SMALL = (
    (records, 30, "Actor.info"),
    (processes, 20, "a local process"),
    (files, 10, "Actor.exec"),
    (snapshots, 5, "Actor.suspend"),
    (builds, 3, "the same steps in an actor"),
)


def many_records(bench: Bench, client: Client) -> None:
    time, count, reference = Timer(), bench.rounds(RECORDS), "as many calls of info"
    names = [f"name-{number}" for number in range(count)]
    for name in names:
        client.put_secret(name, {"key": "value"})
        client.create_template(name)
    with client.spawn(Echo) as parent, client.create(trace=True) as traced:
        time(lambda: [parent.info() for _ in names], _as=reference)
        time(parent.fork, names, labels=LABELS)
        time(client.actors, LABELS)
        time(client.delete_actors, LABELS)
        time(parent.map, lambda child, item: item, names)
        time(client.secrets)
        time(client.templates)
        for _ in range(count // 4):  # A command has two lines, and is much slower than a record.
            traced.exec(["true"])
        time(traced.trace, _as="Actor.trace of half")
    time.report(bench, reference, f", {count:,}")


def run(bench: Bench) -> None:
    (folder := bench.scratch / "context").mkdir()
    (folder / "file").write_text("text")
    with bench.cluster(workers=1) as (_, client):
        with client.create(command=COUNTER, port=COUNTER_PORT) as box:
            box.resume()
            for calls, rounds, reference in SMALL:
                time = Timer()
                for _ in range(bench.rounds(rounds)):
                    calls(time, client, box, folder)
                time.report(bench, reference)
        many_records(bench, client)
