"""The read-only values that the scheduler hands out: grants, events, workers and statistics."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import msgspec

from scheduler.actor import Actor, State
from scheduler.fleet import ActivationId, WorkerInfo


class Grant(msgspec.Struct, frozen=True):
    """Where an acquired actor runs, and the tier that it woke from."""

    activation_id: ActivationId
    incarnation: int
    tier: str  # "running", "frozen", "cached", "stored" or "new"
    rollbacks: int
    worker: WorkerInfo


class Event(msgspec.Struct, frozen=True):
    # created, woke, wake-failed, suspended, suspend-failed, checkpointed, frozen, rolled-back,
    # rebooted, deleted, or paused: explicitly suspended while it was parked.
    kind: str
    actor: Actor  # As it is afterwards.
    detail: str = ""  # The trigger, or the cause of a failure.
    seconds: float = 0.0
    tier: str = ""
    queued: float = 0.0  # Seconds spent in the queue.
    lost_work: bool = False  # It is a rollback that no user asked for.


class Observer(Protocol):
    def event(self, event: Event) -> None: ...


class ResidentView(NamedTuple):
    id: str
    atespace: str
    name: str
    state: State
    frozen: bool
    memory: int = 0
    cpu: float = 0.0  # The cores that it has used lately.
    cpu_seconds: float = 0.0  # In this activation.
    clean: bool = False  # It has not run since its last committed snapshot.
    priority: int = 0


class WorkerView(msgspec.Struct, frozen=True):
    info: WorkerInfo
    residents: list[ResidentView]  # Empty unless they were asked for.
    draining: bool
    memory_used: int
    answering: bool
    memory: int = 0  # What it may fill now. Under pressure from its node, less than `info.memory`.
    resident_count: int = 0
    frozen: int = 0  # Of those residents.
    clean: int = 0
    oldest_unsaved: float = 0.0  # This and the next two are from its last `Report`.
    waiting_for_slot: int = 0
    waiting_for_save: int = 0


class Stats(msgspec.Struct, frozen=True):
    queue_depth: int
    oldest_wait: float
    states: dict[State, int]
    slots: int
    slots_used: int  # Residents that are not frozen, up to each worker's slots.
    late_timer_wakes: int  # Those that came over a quarter of the interval late, in this term.
    timer_wake_delay: float  # How overdue the next timer wake is.
    actors_in_memory: int  # Records that the leader holds.
    # The rest sum up the fields of `WorkerView`. `oldest_unsaved` is their greatest.
    residents: int
    frozen: int
    clean: int
    memory: int
    memory_used: int
    oldest_unsaved: float
    waiting_for_slot: int
    waiting_for_save: int
    waiting_for_quota: int = 0  # These are not in `queue_depth`.
