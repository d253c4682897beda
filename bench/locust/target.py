"""One locust process's connection to the cluster, and everything that it has made there."""

from __future__ import annotations

import secrets
from contextlib import suppress
from functools import cache
from threading import Lock
from typing import Any

import grpc

from ax_api.demo.job import COUNTER, COUNTER_PORT
from ax_api.proto import ax_pb2 as ax
from ax_api.proto.ax_pb2_grpc import AXStub
from substrate import NotFound
from substrate.client.blocking import Actor, Client
from substrate.client.endpoint import Endpoint
from substrate.proto import control_pb2 as pb
from substrate.proto.control_pb2_grpc import ControlStub

TIMEOUT = 600


@cache
def _make_grpc_yield() -> None:
    """Once, and after `--processes` has forked. Without it, one call blocks every user."""
    from grpc.experimental import gevent  # type: ignore[import-not-found,import-untyped,attr-defined,unused-ignore]

    gevent.init_gevent()


class Target:
    def __init__(self, server: str | None, atespace: str) -> None:
        _make_grpc_yield()
        self.endpoint = Endpoint.find(server)
        self.client = Client(self.endpoint, atespace)
        self.name = f"locust-{secrets.token_hex(4)}"
        self.labels = {"locust": self.name}
        self.tasks: set[str] = set()
        self._channel = self.endpoint.channel()
        self._control, self._ax = ControlStub(self._channel), AXStub(self._channel)
        self._options: dict[str, Any] = {"metadata": self.endpoint.metadata, "timeout": TIMEOUT}
        self._template_lock, self._has_template = Lock(), False

    def new_counter(self) -> Actor:
        with self._template_lock:
            if not self._has_template:
                self.client.create_template(self.name, command=COUNTER, port=COUNTER_PORT, golden=True)
                self._has_template = True
        return self.client.create(template=self.name, labels=self.labels)

    def resume(self, actor: Actor) -> str:
        """Returns the tier."""
        ref = pb.Ref(atespace=actor.atespace, name=actor.name, id=actor.id)
        return self._control.ResumeActor(pb.ResumeRequest(actor=ref), **self._options).tier

    def start_task(self, name: str) -> None:
        self.tasks.add(name)
        metadata = ax.ObjectMeta(name=name, atespace=self.client.atespace)
        task = ax.Task(metadata=metadata, spec=ax.TaskSpec(command=["sleep", "infinity"]))
        self._ax.UpdateTask(ax.UpdateTaskRequest(task=task), **self._options)
        self._await_task(name, "Running")

    def suspend_task(self, name: str) -> None:
        self._ax.SuspendTask(ax.SuspendTaskRequest(name=name, atespace=self.client.atespace), **self._options)
        self._await_task(name, "Suspended")

    def resume_task(self, name: str) -> None:
        self._ax.ResumeTask(ax.ResumeTaskRequest(name=name, atespace=self.client.atespace), **self._options)
        self._await_task(name, "Running")

    def delete_task(self, name: str) -> None:
        try:
            request = ax.DeleteTaskRequest(name=name, atespace=self.client.atespace)
            self._ax.DeleteTask(request, **self._options)
        except grpc.RpcError as error:
            if error.code() is not grpc.StatusCode.NOT_FOUND:
                raise
        self.tasks.discard(name)

    def delete_all(self) -> None:
        for name in list(self.tasks):
            self.delete_task(name)
        self.client.delete_actors(self.labels)
        with suppress(NotFound):
            self.client.delete_template(self.name)

    def _await_task(self, name: str, phase: str) -> None:
        request = ax.WatchTaskRequest(name=name, atespace=self.client.atespace, follow=True)
        changes = self._ax.WatchTask(request, **self._options)
        try:
            phases = (change.task.status.phase for change in changes)
            reached = next((each for each in phases if each in (phase, "Failed")), "deleted")
        finally:
            changes.cancel()
        if reached != phase:
            raise RuntimeError(f"the Task is {reached}, not {phase}")
