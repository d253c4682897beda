"""Counts what happens to Tasks, from each status that a controller stores."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Histogram

from ax_api.controller.hooks import Hook
from ax_api.proto import ax_pb2 as ax
from ax_api.resources import status
from ax_api.resources.records import TaskRecord
from substrate.control.metrics.operations import BUCKETS

OUTCOMES = ("completed", "failed", "deadline", "not-started")


class TaskMetrics(Hook):
    def __init__(self) -> None:
        own = self.registry = CollectorRegistry(auto_describe=True)
        self._finished = Counter("ax_tasks_finished", "Tasks that ended, by how.", ["outcome"], registry=own)
        self._attempts = Counter("ax_task_attempts", "Starts of a Task's command.", ["kind"], registry=own)
        self._faults = Counter("ax_task_platform_faults", "Attempts that the platform ended.", registry=own)
        self._expired = Counter("ax_tasks_expired", "Tasks deleted by ttlAfterFinished.", registry=own)
        self._start = Histogram(
            "ax_task_start_seconds",
            "From a Task's creation to its first start.",
            registry=own,
            buckets=BUCKETS,
        )
        # Prometheus sees no increase in a series that first appears at 1.
        for outcome in OUTCOMES:
            self._finished.labels(outcome)
        for kind in ("first", "later"):
            self._attempts.labels(kind)

    def saved(self, before: ax.TaskStatus, record: TaskRecord) -> None:
        task, after = record.resource, record.resource.status
        if after.attempts > before.attempts:
            self._attempts.labels("later" if before.attempts else "first").inc()
            if not before.attempts:
                waited = after.started_at.ToMilliseconds() - task.metadata.creation_timestamp.ToMilliseconds()
                self._start.observe(max(waited, 0) / 1000)
        if after.platform_faults > before.platform_faults:
            self._faults.inc()
        if after.phase in status.FINISHED and before.phase not in status.FINISHED:
            self._finished.labels(_outcome(record)).inc()
        elif after.phase == status.TERMINATING and status.reason(after) == status.TTL_EXPIRED:
            self._expired.inc(before.phase != status.TERMINATING)


def _outcome(record: TaskRecord) -> str:
    if record.resource.status.phase == status.COMPLETED:
        return "completed"
    if record.progress.expired:
        return "deadline"
    return "failed" if record.progress.is_counted else "not-started"
