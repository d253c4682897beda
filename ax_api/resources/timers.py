"""When a Task next needs attention though nothing else happens. Times are Unix seconds. No I/O."""

from __future__ import annotations

import math

from ax_api.resources import status
from ax_api.resources.records import TaskRecord
from substrate.model.units import parse_duration

NEVER = math.inf


def time_limit(record: TaskRecord) -> float:
    """The earlier of its own deadline and the one that it inherited."""
    task, inherited = record.resource, record.intent.not_after or NEVER
    if not (task.spec.deadline and task.status.HasField("started_at")):
        return inherited
    return min(inherited, task.status.started_at.ToMilliseconds() / 1000 + parse_duration(task.spec.deadline))


def deadline(record: TaskRecord) -> float:
    """Its time limit, as long as that can still end it."""
    is_over = record.progress.expired or record.resource.status.phase in (
        *status.FINISHED,
        status.TERMINATING,
    )
    return NEVER if is_over else time_limit(record)


def removal(record: TaskRecord) -> float:
    task = record.resource
    if not (task.spec.ttl_after_finished and task.status.HasField("finished_at")):
        return NEVER
    return task.status.finished_at.ToMilliseconds() / 1000 + parse_duration(task.spec.ttl_after_finished)


def earliest(record: TaskRecord) -> float:
    is_pending = record.resource.status.phase == status.PENDING
    return min(deadline(record), removal(record), (is_pending and record.progress.retry_at) or NEVER)
