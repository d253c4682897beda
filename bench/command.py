"""What `ax` commands cost, on few Tasks and on many, each beside the least that its work takes."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from bench.harness import Bench, timed
from substrate.client.blocking import Actor, Client

FEW, MANY = 50, 500

Ax = Callable[..., float]  # Runs the command, and returns how many seconds it took.


def run(bench: Bench) -> None:
    with bench.cluster(workers=1) as (cluster, client):
        environ = {
            name: value
            for name, value in os.environ.items()
            if name not in ("AX_SERVER", "AX_TOKEN", "PYTHONDONTWRITEBYTECODE")
        }
        # Both sides run from bytecode, as installed programs do. The first round writes it.
        environ |= {"AX_HOME": str(cluster.home), "PYTHONPYCACHEPREFIX": str(bench.scratch / "bytecode")}

        def program(*command: str | Path) -> float:
            return timed(lambda: subprocess.run(command, env=environ, check=True, capture_output=True))

        ax = partial(program, Path(sys.executable).with_name("ax"))
        _few_tasks(bench, ax, partial(program, sys.executable, "-c", "import grpc"))
        _many_tasks(bench, ax, client)


def _manifest(bench: Bench, count: int) -> Path:
    """Tasks that are suspended, so that no sandbox's start is timed."""
    file = bench.scratch / "tasks.yaml"
    task = "kind: Task\nmetadata: {name: task-%d}\nspec: {suspend: true, command: [echo, hello]}\n"
    file.write_text("---\n".join(task % number for number in range(count)))
    return file


def _few_tasks(bench: Bench, ax: Ax, import_grpc: Callable[[], float]) -> None:
    ax("apply", "-f", _manifest(bench, FEW))
    ax("wait", "tasks", "--all", "--for", "Suspended")
    rounds = [(ax("get", "tasks"), import_grpc()) for _ in range(1 + bench.rounds(100))]
    ours, baseline = (1000 * median(side) for side in zip(*rounds[1:], strict=True))
    bench.compare(f"`ax get tasks` with {FEW} Tasks, p50", "ms", ours, baseline, "`import grpc`", at_most=2)
    ax("delete", "tasks", "--all")


def _many_tasks(bench: Bench, ax: Ax, client: Client) -> None:
    count = FEW if bench.quick else MANY
    file = _manifest(bench, count)

    def compare(name: str, ours: float, baseline: float, against: str, at_most: float) -> None:
        bench.compare(f"{name}, {count} Tasks", "s", ours, baseline, against, at_most=at_most)

    def best(*words: str | Path) -> float:
        return min(ax(*words) for _ in range(3))

    reading = best("apply", "--dry-run", "-f", file)
    applying = ax("apply", "-f", file)
    starting = applying + ax("wait", "tasks", "--all", "--for", "Suspended", "--timeout", "10m")
    listing = best("get", "tasks")
    compare("`ax apply`", applying, reading, "`--dry-run`", 3)
    compare("`ax apply`, unchanged", best("apply", "-f", file), reading, "`--dry-run`", 2)
    compare("`ax get -o yaml`", best("get", "tasks", "-o", "yaml"), listing, "the table", 3)
    compare("`ax wait`, met", best("wait", "tasks", "--all", "--for", "Suspended"), listing, "`ax get`", 2)
    deleting = ax("delete", "tasks", "--all")

    actors: list[Actor] = []
    creating = timed(lambda: actors.extend(client.create() for _ in range(count)))
    creating += timed(lambda: [actor.suspend() for actor in actors])
    removing = timed(lambda: [actor.delete() for actor in actors])
    compare("From `ax apply` until all are Suspended", starting, creating, "bare actors, one by one", 3)
    compare("`ax delete`", deleting, removing, "bare actors, one by one", 4)
