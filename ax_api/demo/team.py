"""The workload of `ax demo --team`: a lead and its children, with a retry, an approval and a restart.

It runs the `ax` command as a person would, and shows what that prints.
"""

from __future__ import annotations

import json
import math
import os
import secrets
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib.resources import files
from typing import Any, cast

import grpc

from ax_api.demo.fake_provider import FakeProvider
from ax_api.proto import ax_pb2 as ax
from ax_api.proto.ax_pb2_grpc import AXStub
from ax_api.resources import status
from substrate.client.endpoint import Endpoint, WithMetadata
from substrate.cluster.launch import ThrowawayCluster, throwaway_home
from substrate.errors import Error, Timeout
from substrate.provision.cache import Report

CHILDREN, RANGE, BUDGET = 16, 1000, 5000
FLAKY, CAREFUL = 4, 11
PATIENCE_SECONDS = 900
LEAD = files(__package__).joinpath("lead.py").read_text()


def part(number: int) -> str:
    return f"part-{number:02}"


class TeamDemo:
    def __init__(self, show: Callable[[str], None], report: Report) -> None:
        self._show, self._report = show, report

    def run(self, **settings: Any) -> list[str]:
        """Run it on a cluster with these settings. Returns what came out wrong."""
        with throwaway_home() as home, FakeProvider(key=f"sk-{secrets.token_hex(16)}") as model:
            self._home, settings = home, settings | {"home": home, "allow_loopback": True}
            with ThrowawayCluster(self._report, **settings):
                self._ax("apply", "-f", "-", input=_manifests(model))
                self._wait(_only_one_waits)
                self._ax("get", "tasks")
                self._report(f"Stopping the cluster while {part(CAREFUL)} waits for a person")
            self._report("Starting it again")
            with ThrowawayCluster(self._report, **settings):
                self._ax("get", "approvals")
                self._ax("approve", part(CAREFUL))
                tasks = self._wait(lambda tasks: tasks["lead"].status.phase in status.FINISHED)
                self._ax("get", "tasks")
                self._ax("trace", part(FLAKY))
                self._ax("trace", part(CAREFUL))
                self._ax("outputs", "lead", "-o", str(home / "outputs"))
            total = int((home / "outputs" / "total").read_text())
        tokens = sum(
            each.status.usage.prompt_tokens + each.status.usage.completion_tokens for each in tasks.values()
        )
        self._show(f"\n{CHILDREN} children found {total} primes up to {CHILDREN * RANGE}")
        self._show(f"{len(model.calls)} model calls used {tokens} of the lead's {BUDGET} tokens")
        return list(_faults(tasks, total, len(model.calls)))

    def _ax(self, *arguments: str, input: str = "") -> None:
        self._show(f"\n$ ax {shlex.join(arguments)}")
        inherited = {
            name: value for name, value in os.environ.items() if name not in ("AX_SERVER", "AX_TOKEN")
        }
        done = subprocess.run(
            [sys.executable, "-P", "-m", "ax_api", *arguments],
            input=input,
            env=inherited | {"AX_HOME": str(self._home)},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise Error(f"ax {arguments[0]} failed: {done.stderr.strip()}")
        self._show(done.stdout.rstrip())

    def _wait(self, is_done: Callable[[dict[str, ax.Task]], bool]) -> dict[str, ax.Task]:
        endpoint, deadline, shown = Endpoint.of_home(self._home), time.monotonic() + PATIENCE_SECONDS, 0
        with endpoint.channel() as channel:
            stub = AXStub(cast("grpc.Channel", WithMetadata(channel, endpoint.metadata)))
            while time.monotonic() < deadline:
                tasks = {task.metadata.name: task for task in stub.ListTasks(ax.ListTasksRequest()).tasks}
                for name, task in tasks.items():
                    if task.status.phase == status.FAILED:
                        self._ax("logs", name)
                        raise Error(f"{name} failed: {status.condition(task.status, 'Ready')}")
                if is_done(tasks):
                    return tasks
                if (count := _completed(tasks)) // 4 > shown // 4:
                    self._report(f"{(shown := count)} of {CHILDREN} children have completed")
                time.sleep(0.2)
        raise Timeout(f"the team did not get there within {PATIENCE_SECONDS} s")


def _completed(tasks: dict[str, ax.Task]) -> int:
    return sum(task.status.phase == status.COMPLETED for task in tasks.values())


def _only_one_waits(tasks: dict[str, ax.Task]) -> bool:
    return _completed(tasks) == CHILDREN - 1 and any(
        task.status.pending_approval.id for task in tasks.values()
    )


def _manifests(model: FakeProvider) -> str:
    key = {"name": "model", "key": "key"}
    lead = {
        "command": ["python3", "-c", LEAD, *map(str, (CHILDREN, RANGE, FLAKY, CAREFUL))],
        "children": {"max": CHILDREN},
        "budget": {"maxTokens": BUDGET},
        "outputs": ["total"],
    }
    spec = {"provider": "openai", "model": "fake", "baseURL": model.url, "secretKey": key}
    return json.dumps(
        [
            {"kind": "Secret", "metadata": {"name": "model"}, "stringData": {"key": model.key}},
            {"kind": "Model", "metadata": {"name": "model"}, "spec": spec},
            {"kind": "Task", "metadata": {"name": "lead"}, "spec": lead},
        ]
    )


def _faults(tasks: dict[str, ax.Task], total: int, calls: int) -> Iterator[str]:
    numbers = range(2, CHILDREN * RANGE + 1)
    if total != (primes := sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in numbers)):
        yield f"there are {primes} primes, not {total}"
    if calls != CHILDREN:
        yield f"the model was called {calls} times, not {CHILDREN}"
    for name, task in tasks.items():
        if task.status.attempts != 1 + (name == part(FLAKY)):
            yield f"{name} took {task.status.attempts} attempts"
