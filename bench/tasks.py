"""1,000 short Tasks, against the Python client running the same commands as actors of its own.

Each side gets a fresh cluster, and is timed until every command has ended and its state is stored.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

from ax_api.proto import ax_pb2 as ax
from ax_api.proto.ax_pb2_grpc import AXExtensionsStub
from bench.harness import Bench, machine_cpu_seconds
from substrate.client.blocking import Client
from substrate.client.endpoint import Endpoint

COUNT, QUICK_COUNT = 1000, 30
TARGET = 0.8
CALLERS = 16
WARM_UP = 4
PATIENCE_SECONDS = 3600

Side = Callable[[Endpoint, Client, list[str]], None]


class Cost(NamedTuple):
    rate: float
    server_ms: float
    machine_ms: float


def _command(name: str) -> list[str]:
    return ["sh", "-c", f"echo {name} | tee result"]


def _as_tasks(endpoint: Endpoint, _: Client, names: list[str]) -> None:
    tasks = [
        ax.Task(metadata=ax.ObjectMeta(name=name), spec=ax.TaskSpec(command=_command(name))) for name in names
    ]
    with endpoint.channel() as channel:
        stub, left = AXExtensionsStub(channel), set(names)
        stub.UpdateTasks(ax.UpdateTasksRequest(tasks=tasks), metadata=endpoint.metadata)
        request = ax.WatchTasksRequest(atespace="default", names=names)
        for change in stub.WatchTasks(request, metadata=endpoint.metadata, timeout=PATIENCE_SECONDS):
            if change.task.status.phase == "Failed":
                raise RuntimeError(f"a Task failed: {change.task}")
            if change.task.status.phase == "Completed":
                left.discard(change.task.metadata.name)
            if not left:
                return


def _as_actors(_: Endpoint, client: Client, names: list[str]) -> None:
    with ThreadPoolExecutor(CALLERS) as threads:
        list(threads.map(lambda name: client.create(name, command=_command(name)).resume(), names))
    deadline = time.monotonic() + PATIENCE_SECONDS
    while any(count for state, count in client.cluster().actors_by_state.items() if state != "Suspended"):
        if time.monotonic() > deadline:
            raise RuntimeError("the commands did not end")
        time.sleep(0.05)


def _measure(bench: Bench, side: Side, count: int) -> Cost:
    names = [f"job-{number}" for number in range(count)]
    with bench.cluster(workers=1) as (cluster, client):
        endpoint, server = Endpoint.of_home(cluster.home), psutil.Process(client.cluster().pid)

        def clocks() -> tuple[float, float, float]:
            return time.perf_counter(), sum(server.cpu_times()[:2]), machine_cpu_seconds()

        side(endpoint, client, [f"first-{number}" for number in range(WARM_UP)])
        before = clocks()
        side(endpoint, client, names)
        seconds, own, machine = (end - start for start, end in zip(before, clocks(), strict=True))
        for name in names:
            actor = client.get(name)
            if (actor.info().exit_code, actor.logs()) != (0, f"{name}\n".encode()):
                raise RuntimeError(f"{name} did not run to its end")
    return Cost(count / seconds, 1000 * own / count, 1000 * machine / count)


def run(bench: Bench) -> None:
    count = QUICK_COUNT if bench.quick else COUNT
    theirs, ours = _measure(bench, _as_actors, count), _measure(bench, _as_tasks, count)
    what, baseline = f"{count:,} short Tasks (gvisor, new)", "the Python client"
    bench.compare(f"{what}, run and stored", "a second", ours.rate, theirs.rate, baseline, at_least=TARGET)
    bench.compare(f"{what}, server CPU for each", "ms", ours.server_ms, theirs.server_ms, baseline)
    bench.compare(f"{what}, machine CPU for each", "ms", ours.machine_ms, theirs.machine_ms, baseline)
