"""Adds a line to a Task's trace for each change of its phase, its reason or its attempt."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ax_api.controller.attempt import Attempt
from ax_api.controller.hooks import Hook
from ax_api.proto import ax_pb2 as ax
from ax_api.resources import status
from ax_api.resources.records import TaskRecord


class TaskTracing(Hook):
    def __init__(self, trace: Callable[..., None]) -> None:
        self._trace = trace

    def saved(self, before: ax.TaskStatus, record: TaskRecord) -> None:
        after = record.resource.status
        if (state := _state(after)) == _state(before):
            return
        if (ready := status.condition(after, "Ready")) and ready.message:
            state["message"] = ready.message
        if after.HasField("exit_code"):
            state["exit_code"] = after.exit_code
        self._add(record, ended=after.phase in status.FINISHED, **state)

    async def before_removal(self, attempt: Attempt) -> None:
        self._add(attempt.record, ended=True, event="task-deleted")

    def _add(self, record: TaskRecord, **fields: Any) -> None:
        metadata = record.resource.metadata
        self._trace(metadata.atespace, metadata.name, record.intent.uid, "lifecycle", **fields)


def _state(of: ax.TaskStatus) -> dict[str, Any]:
    return {"event": "phase", "phase": of.phase, "reason": status.reason(of), "attempt": of.attempts}
