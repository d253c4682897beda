"""Decides which actor runs on which worker, and when it wakes or is parked.

See docs/internals/scheduling.md.
"""

from scheduler.actor import Actor, Checkpoint, NewActor, State
from scheduler.errors import (
    AlreadyExists,
    Invalid,
    NewerRecords,
    NoCapacity,
    NotFound,
    NoWorkerFits,
    QuotaExceeded,
    RamNotSaved,
    SchedulerError,
    StartFailed,
    SuspendFailed,
    Timeout,
    Unavailable,
)
from scheduler.fleet import (
    ActivationId,
    Busy,
    Failed,
    Fleet,
    Gone,
    Launch,
    Reason,
    Report,
    Resident,
    Saved,
    Started,
    Unreachable,
    Unsaveable,
    Usage,
    WorkerInfo,
)
from scheduler.policy import Policy, Quota
from scheduler.records.prefix import KEY_PREFIX
from scheduler.records.protocol import Records
from scheduler.records.redis import RedisRecords, WorkerLease
from scheduler.scheduler import Scheduler
from scheduler.views import Event, Grant, Observer, ResidentView, Stats, WorkerView

__all__ = [
    "KEY_PREFIX",
    "ActivationId",
    "Actor",
    "AlreadyExists",
    "Busy",
    "Checkpoint",
    "Event",
    "Failed",
    "Fleet",
    "Gone",
    "Grant",
    "Invalid",
    "Launch",
    "NewActor",
    "NewerRecords",
    "NoCapacity",
    "NoWorkerFits",
    "NotFound",
    "Observer",
    "Policy",
    "Quota",
    "QuotaExceeded",
    "RamNotSaved",
    "Reason",
    "Records",
    "RedisRecords",
    "Report",
    "Resident",
    "ResidentView",
    "Saved",
    "Scheduler",
    "SchedulerError",
    "StartFailed",
    "Started",
    "State",
    "Stats",
    "SuspendFailed",
    "Timeout",
    "Unavailable",
    "Unreachable",
    "Unsaveable",
    "Usage",
    "WorkerInfo",
    "WorkerLease",
    "WorkerView",
]
