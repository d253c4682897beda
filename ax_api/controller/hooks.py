"""How a feature joins in each attempt to reconcile a Task. The controller holds the Task's lock meanwhile.

An attempt may end anywhere and be made again, so a hook must be safe to repeat. It may change
`attempt.record`'s status and progress, which are then saved, and raise `Requeue` to be polled.
"""

from __future__ import annotations

from ax_api.controller.attempt import Attempt
from ax_api.proto import ax_pb2 as ax
from ax_api.resources.records import TaskRecord
from substrate.proto import control_pb2 as pb


class Hook:
    async def before(self, attempt: Attempt) -> None:
        """Runs before the actor is brought in line with the Task, or deleted."""

    async def after(self, attempt: Attempt, actor: pb.Actor | None) -> None:
        """Runs once the status is up to date, before it is saved. Not for a Task that is being deleted."""

    def saved(self, before: ax.TaskStatus, record: TaskRecord) -> None:
        """Runs after each change that a controller has stored, with the status from before it."""

    async def before_removal(self, attempt: Attempt) -> None:
        """Runs once a deleted Task's actor is gone, before its record goes."""
