"""A Workspace of 10,000 files against an empty one: how soon a later Task is Ready, and resumes."""

from __future__ import annotations

import time
from collections.abc import Callable
from statistics import median

import grpc

from ax_api.proto import ax_pb2 as ax
from ax_api.proto.ax_pb2_grpc import AXStub
from bench.git_server import git_server
from bench.harness import Bench, timed
from substrate.client.endpoint import Endpoint

FILES = 10_000
TARGET = 1.5
SETTLE_SECONDS = 0.5  # Lets the last step's clean-up end, so that it is not charged to the next.


class Tasks:
    def __init__(self, endpoint: Endpoint, channel: grpc.Channel) -> None:
        self._stub, self._token = AXStub(channel), endpoint.metadata

    def add_workspace(self, name: str, *repositories: ax.GitRepo) -> None:
        workspace = ax.Workspace(metadata=ax.ObjectMeta(name=name), spec=ax.WorkspaceSpec(git=repositories))
        self._stub.UpdateWorkspace(ax.UpdateWorkspaceRequest(workspace=workspace), metadata=self._token)

    def start(self, name: str, workspace: str) -> float:
        spec = ax.TaskSpec(command=["sleep", "3600"], workspaces=[ax.WorkspaceRef(name=workspace)])
        request = ax.UpdateTaskRequest(task=ax.Task(metadata=ax.ObjectMeta(name=name), spec=spec))
        return self._time(name, "Running", lambda: self._stub.UpdateTask(request, metadata=self._token))

    def suspend(self, name: str) -> float:
        request = ax.SuspendTaskRequest(name=name)
        return self._time(name, "Suspended", lambda: self._stub.SuspendTask(request, metadata=self._token))

    def resume(self, name: str) -> float:
        request = ax.ResumeTaskRequest(name=name)
        return self._time(name, "Running", lambda: self._stub.ResumeTask(request, metadata=self._token))

    def _time(self, name: str, phase: str, ask: Callable[[], object]) -> float:
        time.sleep(SETTLE_SECONDS)
        return 1000 * (timed(ask) + timed(lambda: self._await(name, phase)))

    def _await(self, name: str, phase: str) -> None:
        request = ax.WatchTaskRequest(name=name, follow=True)
        changes = self._stub.WatchTask(request, metadata=self._token, timeout=900)
        status = next(each.task.status for each in changes if each.task.status.phase in (phase, "Failed"))
        changes.cancel()
        if status.phase != phase:
            raise RuntimeError(f"task {name} failed: {status}")


def run(bench: Bench) -> None:
    ready: dict[str, list[float]] = {"large": [], "empty": []}
    resumed: dict[str, list[float]] = {"large": [], "empty": []}
    with (
        git_server(bench.scratch) as git,
        bench.cluster(workers=1, slots=4, allow_loopback=True) as (cluster, client),
    ):
        git.commit("large", {f"d{n % 100}/f{n}.py": f"VALUE = {n}\n" * 50 for n in range(FILES)})
        endpoint = Endpoint.of_home(cluster.home)
        with endpoint.channel() as channel:
            tasks = Tasks(endpoint, channel)
            tasks.add_workspace("large", ax.GitRepo(repo=git.url("large"), dir="."))
            tasks.add_workspace("empty")
            for number in range(1 + bench.rounds(20)):
                for workspace in ready:
                    name = f"{workspace}-{number}"
                    ready[workspace].append(tasks.start(name, workspace))
                    tasks.suspend(name)
                    resumed[workspace].append(tasks.resume(name))
                    tasks.suspend(name)
        listed = client.get(f"large-{number}").exec(["sh", "-c", "find d* -type f | wc -l"])
        if int(listed.stdout) != FILES or git.packs_sent != ["large"]:
            raise RuntimeError(f"{listed.stdout!r} files, from {len(git.packs_sent)} clones")

    bench.series |= {"ready_ms": ready, "resume_ms": resumed}
    bench.compare("First Task Ready, 10,000 files (gvisor, new)", "ms", ready["large"][0])
    for name, (large, empty) in (
        ("Later Task Ready, 10,000 files (gvisor, new), median", (ready["large"][1:], ready["empty"][1:])),
        ("Task resume, 10,000 files (gvisor, cached), median", (resumed["large"], resumed["empty"])),
    ):
        bench.compare(name, "ms", median(large), median(empty), "an empty Workspace", at_most=TARGET)
