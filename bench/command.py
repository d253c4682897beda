"""What every `ax` command costs, on few Tasks and on many, each beside the least that its work takes."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from bench.harness import Bench, timed
from substrate.client.blocking import Actor, Client

FEW, MANY = 50, 500
AX = Path(sys.executable).with_name("ax")

Ax = Callable[..., float]  # Runs the command, and returns how many seconds it took.

DOCKERFILE = "FROM ax.internal/base\nENV NAME=value\n"
TASK = """
kind: Task
metadata: {name: %s}
spec:
  debug: true
  outputs: [file]
  command:
    - sh
    - -c
    - |
      echo hello | tee file
      curl -sd '{"action": "end"}' "$AX_METADATA_URL/metadata/v1alpha1/ax/approvals"
"""
# The life of two Tasks and a secret, and the care of a small cluster. They run in this order.
SMALL = """
    version; help get; completion bash; ctx; e2b env; top; usage; get workers
    apply -f two.yaml; watch task one; get task one; describe task one; logs one; trace one; url one 8080
    ssh one -- true; cp two.yaml one:copy; cp one:copy copy; tunnel list; suspend one; resume one; fork one
    get approvals; approve one; deny two; wait task one; outputs one -o outputs; rerun one
    delete tasks --all; create secret one --from-literal key=value; delete secret one
    build -t one context; delete image one; token create one; token list; token revoke one
    set quota --actors none; backup backup; check; gc
"""
# On many suspended Tasks, each against `get tasks`.
LARGE = """
    get actors; get tasks -o json; describe tasks; logs -l kind=many; top; suspend tasks --all; usage
    backup many; check; check --read-data; gc
"""
# On a few finished Tasks, likewise.
FINISHED = "logs -l kind=many; outputs -l kind=many -o outputs; rerun tasks --all"


def run(bench: Bench) -> None:
    environ = {
        name: value
        for name, value in os.environ.items()
        if name not in ("AX_SERVER", "AX_TOKEN", "PYTHONDONTWRITEBYTECODE")
    }

    def program(variables: dict[str, str], *command: str | Path) -> float:
        def call() -> None:
            env = environ | variables
            done = subprocess.run(command, input=b"", capture_output=True, env=env, cwd=bench.scratch)
            if done.returncode:
                raise RuntimeError(f"{command} failed: {done.stderr[-1000:]!r}")

        return timed(call)

    with bench.cluster(workers=1) as (cluster, client):
        # Both sides run from bytecode, as installed programs do. The first round writes it.
        variables = {"AX_HOME": str(cluster.home), "PYTHONPYCACHEPREFIX": str(bench.scratch / "bytecode")}
        ax = partial(program, variables, AX)
        _few_tasks(bench, ax, partial(program, variables, sys.executable, "-c", "import grpc"))
        _many_tasks(bench, ax, client)
        _small(bench, ax)
        _finished_tasks(bench, ax)
        client.create("parent").resume()
        last = f"fork actor parent --count {MANY}; drain {client.workers()[0].name}"
        _against_listing(bench, ax, last, "one actor")
    _up_and_down(bench, partial(program, {"AX_HOME": str(bench.scratch / "home")}, AX))


def _lines(table: str) -> list[str]:
    return [line.strip() for line in table.strip().replace("\n", ";").split(";")]


def _small(bench: Bench, ax: Ax) -> None:
    (bench.scratch / "context").mkdir()
    (bench.scratch / "context/Dockerfile").write_text(DOCKERFILE)
    (bench.scratch / "two.yaml").write_text("---".join(TASK % name for name in ("one", "two")))
    seconds = defaultdict(list)
    for _ in range(2 if bench.quick else 4):
        (bench.scratch / "backup").unlink(missing_ok=True)
        for line in _lines(SMALL):
            seconds[line].append(ax(*shlex.split(line)))
    milliseconds = {line: 1000 * median(each[1:]) for line, each in seconds.items()}
    least = milliseconds.pop("ctx")
    for line, ours in milliseconds.items():
        bench.compare(f"`ax {line}`", "ms", ours, least, "`ax ctx`")


def _up_and_down(bench: Bench, ax: Ax) -> None:
    ports = [f"--{name}=127.0.0.1:0" for name in ("listen", "router-listen", "metrics-listen", "e2b-listen")]
    up = partial(ax, "up", "--detach", "--workers=1", *ports)
    seconds = {"doctor": ax("doctor"), "up": up()}
    try:
        ax("backup", "empty")
    finally:
        seconds["down"] = ax("down")
    shutil.rmtree(bench.scratch / "home/redis")
    seconds["restore"] = ax("restore", "empty")
    for name, each in seconds.items():
        bench.compare(f"`ax {name}`, with no actor", "s", each)


def _manifest(bench: Bench, count: int) -> Path:
    """Tasks that are suspended, so that no sandbox's start is timed."""
    file = bench.scratch / "tasks.yaml"
    task = "kind: Task\nmetadata: {name: task-%d, labels: {kind: many}}\n"
    task += "spec: {suspend: true, command: [sh, -c, echo hello | tee file], outputs: [file]}\n"
    file.write_text("---\n".join(task % number for number in range(count)))
    return file


def _few_tasks(bench: Bench, ax: Ax, import_grpc: Callable[[], float]) -> None:
    ax("apply", "-f", _manifest(bench, FEW))
    ax("wait", "tasks", "--all", "--for", "Suspended")
    rounds = [(ax("get", "tasks"), import_grpc()) for _ in range(1 + bench.rounds(100))]
    ours, baseline = (1000 * median(side) for side in zip(*rounds[1:], strict=True))
    bench.compare(f"`ax get tasks` with {FEW} Tasks, p50", "ms", ours, baseline, "`import grpc`", at_most=2)
    ax("delete", "tasks", "--all")


def _finished_tasks(bench: Bench, ax: Ax) -> None:
    ax("apply", "-f", _manifest(bench, count := bench.rounds(FEW)))
    running = ax("resume", "tasks", "--all") + ax("wait", "tasks", "--all", "--timeout", "10m")
    bench.compare(f"From `ax resume` until {count} Tasks have completed", "s", running)
    _against_listing(bench, ax, FINISHED, f"{count} finished Tasks")
    ax("delete", "tasks", "--all")


def _against_listing(bench: Bench, ax: Ax, table: str, what: str) -> None:
    listing = min(ax("get", "tasks") for _ in range(3))
    for line in _lines(table):
        bench.compare(f"`ax {line}`, {what}", "s", ax(*shlex.split(line)), listing, "`ax get tasks`")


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
    _against_listing(bench, ax, LARGE, f"{count} Tasks")
    deleting = ax("delete", "tasks", "--all")

    actors: list[Actor] = []
    creating = timed(lambda: actors.extend(client.create() for _ in range(count)))
    creating += timed(lambda: [actor.suspend() for actor in actors])
    removing = timed(lambda: [actor.delete() for actor in actors])
    compare("From `ax apply` until all are Suspended", starting, creating, "bare actors, one by one", 3)
    compare("`ax delete`", deleting, removing, "bare actors, one by one", 4)
