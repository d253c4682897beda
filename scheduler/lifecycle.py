"""Every change to an actor's record, as one table. No I/O, no clock, no randomness.

    Suspended --Place--> Resuming --Start--> Running --BeginSave--> Suspending --Commit--> Suspended

A checkpoint is the same BeginSave and Commit, but stays Running, as does CommitFiles. FailStart and
AbortSave step back, Lose leads from any activation to Suspended, and Delete leads from anywhere to Deleting.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from scheduler.actor import Actor, Checkpoint, State
from scheduler.errors import NoCapacity, NotFound
from scheduler.fleet import Saved
from scheduler.policy import backoff

MAX_ALARMS = 64
MAX_CHECKPOINTS = 1024


class IllegalStep(Exception):
    """The scheduler asked for something that the table does not have. It is a bug."""


class Step(msgspec.Struct, frozen=True):
    pass


class ActivationStep(Step, frozen=True):
    """A step of one activation. It is ignored once that activation is over."""

    epoch: int


class Place(Step, frozen=True):
    worker: str
    node: str
    boot: bool = False


class Start(ActivationStep, frozen=True):
    boot: bool = False
    needs_timer_wakes: bool = False


class FailStart(ActivationStep, frozen=True):
    error: str


class BeginSave(ActivationStep, frozen=True):
    snapshot: str
    park: bool


class Commit(ActivationStep, frozen=True):
    saved: Saved


class CommitFiles(ActivationStep, frozen=True):
    """Commit a snapshot of the files alone, because the RAM could not be saved."""

    saved: Saved


class AbortSave(ActivationStep, frozen=True):
    error: str = ""
    unsaveable: bool = False


class Lose(ActivationStep, frozen=True):
    reason: str
    crashed: bool  # The sandbox's own doing, as opposed to its worker's.
    may_have_run: bool = True  # False if its start never reached the worker.


class Pause(Step, frozen=True):
    pass


class ScheduleWake(Step, frozen=True):
    """Wake it after `delay` with no caller."""

    delay: float = 0.0


class Postpone(Step, frozen=True):
    """A wake that is due waits for its atespace's quota. It falls due again after `delay`."""

    delay: float


class Defer(Step, frozen=True):
    """A wake with no caller failed. Try again later."""

    error: str


class Serve(Step, frozen=True):
    """Clear the wakes that have fallen due, since the actor is running."""


class SetAlarm(Step, frozen=True):
    at: float | None


class Keep(Step, frozen=True):
    annotations: tuple[str, ...] = ()


class Drop(Step, frozen=True):
    snapshot: str


class Rollback(Step, frozen=True):
    snapshot: str
    needs_timer_wakes: bool = False


class WentBack(Step, frozen=True):
    """The actor once reached `epoch`, in writes that the records have lost."""

    epoch: int
    reason: str

    def is_news_to(self, actor: Actor) -> bool:
        """Also if the record has that epoch's wake, but not its success: losing that counts no rollback."""
        has_not_run = actor.state is State.RESUMING or actor.wake_failed
        return self.epoch > actor.epoch or (self.epoch == actor.epoch and has_not_run)


class Reboot(Step, frozen=True):
    spec: bytes
    memory: int
    pins: tuple[str, ...]
    needs_timer_wakes: bool


class Update(Step, frozen=True):
    spec: bytes | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    priority: int | None = None


class SetExpiry(Step, frozen=True):
    at: float | None
    suspend: bool = False
    only_from: float | None = None  # If set, it changes no other expiry than this.


class Delete(Step, frozen=True):
    pass


def step(actor: Actor, event: Step, now: float) -> Actor:
    """The record after `event`: the same object if the event is stale."""
    if isinstance(event, ActivationStep) and is_stale(actor, event.epoch):
        return actor
    rule = RULES.get((actor.state, type(event)))
    if rule is not None:
        return rule(actor, event, now)
    if actor.state is State.DELETING:
        raise NotFound(f"actor {actor} was deleted")
    raise IllegalStep(f"{actor} is {actor.state} and cannot take {event}")


def is_stale(actor: Actor, epoch: int) -> bool:
    return epoch != actor.epoch or actor.state in (State.SUSPENDED, State.DELETING)


def checkpoint_of(actor: Actor, snapshot: str) -> Checkpoint:
    for kept in actor.checkpoints:
        if kept.snapshot == snapshot:
            return kept
    raise NotFound(f"{snapshot!r} is not a checkpoint of {actor}")


def child_of(parent: Actor, child: Actor) -> Actor:
    """`child`, a fresh record, set to carry on from the parent's snapshot."""
    return replace(
        child,
        spec=parent.spec,
        memory=parent.memory,
        kind=parent.kind,
        annotations=parent.annotations | child.annotations if child.annotations else parent.annotations,
        node=parent.node,
        snapshot=parent.snapshot,
        boot=parent.boot,
        files_only=parent.files_only,
        pins=parent.pins,
        needs=parent.needs,
        ram_needs=parent.ram_needs,
        measured_memory=parent.measured_memory,
        held_bytes=parent.held_bytes,
        needs_timer_wakes=parent.needs_timer_wakes,
        timer_wake_from=child.created_at if parent.needs_timer_wakes and parent.snapshot else None,
        alarms=parent.alarms,
        priority=parent.priority,
    )


def _parked(actor: Actor, now: float) -> Actor:
    timer_wake_from = now if actor.needs_timer_wakes else None
    return replace(actor, state=State.SUSPENDED, worker=None, pending=None, timer_wake_from=timer_wake_from)


def _retry_at(actor: Actor, now: float) -> float:
    return now + backoff(actor.failures, 1.0, 300.0)


def _place(actor: Actor, event: Place, now: float) -> Actor:
    leaves_ram = event.boot and not actor.boot and actor.snapshot is not None
    return replace(
        actor,
        state=State.RESUMING,
        worker=event.worker,
        node=event.node,
        epoch=actor.epoch + 1,
        incarnation=actor.incarnation + leaves_ram,
        files_only=actor.files_only and not event.boot,
    )


def _serve(actor: Actor, event: Step, now: float) -> Actor:
    return replace(actor, alarms=tuple(at for at in actor.alarms if at > now), wake_at=None, retry_at=None)


def _start(actor: Actor, event: Start, now: float) -> Actor:
    return replace(
        _serve(actor, event, now),
        state=State.RUNNING,
        explicitly_suspended=False,
        timer_wake_from=None,
        unsaveable="",
        boot=actor.boot or event.boot,
        needs_timer_wakes=actor.needs_timer_wakes or event.needs_timer_wakes,
        last_error="" if actor.wake_failed else actor.last_error,
        wake_failed=False,
    )


def _fail_start(actor: Actor, event: FailStart, now: float) -> Actor:
    actor = replace(actor, state=State.SUSPENDED, worker=None, last_error=event.error, wake_failed=True)
    # One that was waiting for a timer wake must not take all free room only to fail again.
    return _back_off(actor, now) if actor.timer_wake_from is not None else actor


def _begin_save(actor: Actor, event: BeginSave, now: float) -> Actor:
    return replace(actor, state=State.SUSPENDING if event.park else State.RUNNING, pending=event.snapshot)


def _take_pending(actor: Actor, saved: Saved, now: float, **if_changed: Any) -> Actor:
    """Make the pending snapshot the actor's, unless the save found nothing changed."""
    if actor.pending is None:
        raise IllegalStep(f"{actor} has no snapshot to commit")
    if saved.changed:
        if_changed.update(snapshot=actor.pending, generation=actor.generation + 1)
        actor = replace(actor, held_bytes=saved.held_bytes, **if_changed)
    return replace(
        _update(actor, Update(annotations=saved.annotations), now),
        pending=None,
        needs_timer_wakes=saved.needs_timer_wakes,
        uploaded_bytes=saved.uploaded_bytes,
    )


def _commit(actor: Actor, event: Commit, now: float) -> Actor:
    if actor.last_whole:
        actor = _drop(actor, Drop(actor.last_whole), now)
    actor = _take_pending(actor, event.saved, now, boot=False, files_only=False, ram_needs=event.saved.needs)
    actor = replace(actor, measured_memory=event.saved.memory, failures=0, last_error="", unsaveable="")
    return _parked(actor, now) if actor.state is State.SUSPENDING else actor


def _commit_files(actor: Actor, event: CommitFiles, now: float) -> Actor:
    """Keeps the last snapshot with RAM as a checkpoint, since a caller may have been told it is saved."""
    if event.saved.changed and not actor.boot and (kept := _keep(actor, Keep(), now)) is not actor:
        actor = replace(kept, last_whole=actor.snapshot)
    return _take_pending(actor, event.saved, now, boot=True, files_only=True)


def _abort_save(actor: Actor, event: AbortSave, now: float) -> Actor:
    return replace(
        actor,
        state=State.RUNNING,
        pending=None,
        last_error=event.error or actor.last_error,
        unsaveable=event.error if event.unsaveable else actor.unsaveable,
    )


def _loss_reason(actor: Actor, cause: str) -> str:
    if not actor.files_only or actor.state is State.RESUMING:
        return cause
    way_back = f", or roll it back to the checkpoint {actor.last_whole}" if actor.last_whole else ""
    return f"{cause}. Its RAM could not be saved: go on from its stored files{way_back}"


def _lose(actor: Actor, event: Lose, now: float) -> Actor:
    if not event.may_have_run:
        return replace(_parked(actor, now), last_error=event.reason, wake_failed=True, wake_at=now)
    # No caller has seen an actor that was still Resuming, but one that works unprompted may have run.
    lost_work = actor.state is not State.RESUMING or (actor.needs_timer_wakes and not event.crashed)
    reason = _loss_reason(actor, event.reason)
    # From here on `last_whole` is a checkpoint like any other, which only a user drops.
    after = replace(
        _parked(actor, now),
        incarnation=actor.incarnation + 1,
        last_error=reason,
        wake_failed=not lost_work,
        last_whole=None,
    )
    if lost_work:
        after = replace(after, rollbacks=actor.rollbacks + 1, rollback_reason=reason)
    if not event.crashed:
        return replace(after, wake_at=now)
    return _back_off(after, now) if actor.needs_timer_wakes else after


def _pause(actor: Actor, event: Pause, now: float) -> Actor:
    return replace(actor, explicitly_suspended=True, wake_at=None, retry_at=None)


def _schedule_wake(actor: Actor, event: ScheduleWake, now: float) -> Actor:
    return replace(actor, wake_at=now + event.delay)


def _postpone(actor: Actor, event: Postpone, now: float) -> Actor:
    return replace(actor, alarms=tuple(at for at in actor.alarms if at > now), wake_at=now + event.delay)


def _defer(actor: Actor, event: Defer, now: float) -> Actor:
    return _back_off(replace(actor, last_error=event.error, wake_failed=True), now)


def _back_off(actor: Actor, now: float) -> Actor:
    if actor.retry_at is not None and actor.retry_at > now and actor.wake_at is not None:
        return actor
    return replace(actor, wake_at=now, retry_at=_retry_at(actor, now), failures=actor.failures + 1)


def _set_alarm(actor: Actor, event: SetAlarm, now: float) -> Actor:
    alarms = () if event.at is None else tuple(sorted({*actor.alarms, float(event.at)}))
    if len(alarms) > MAX_ALARMS:
        raise NoCapacity(f"{actor} already has {MAX_ALARMS} alarms pending")
    return replace(actor, alarms=alarms)


def _keep(actor: Actor, event: Keep, now: float) -> Actor:
    if actor.snapshot is None or any(kept.snapshot == actor.snapshot for kept in actor.checkpoints):
        return actor
    kept = Checkpoint(actor.snapshot, actor.ram_needs, actor.needs_timer_wakes, actor.boot)
    if annotations := {key: actor.annotations[key] for key in event.annotations if key in actor.annotations}:
        actor = replace(
            actor, checkpoint_annotations=actor.checkpoint_annotations | {kept.snapshot: annotations}
        )
    sizes = actor.checkpoint_bytes | {kept.snapshot: actor.held_bytes}
    return replace(actor, checkpoints=(*actor.checkpoints, kept), checkpoint_bytes=sizes)


def _drop(actor: Actor, event: Drop, now: float) -> Actor:
    return replace(
        actor,
        checkpoints=tuple(kept for kept in actor.checkpoints if kept.snapshot != event.snapshot),
        checkpoint_annotations={k: v for k, v in actor.checkpoint_annotations.items() if k != event.snapshot},
        checkpoint_bytes={k: v for k, v in actor.checkpoint_bytes.items() if k != event.snapshot},
        last_whole=None if actor.last_whole == event.snapshot else actor.last_whole,
    )


def _rollback(actor: Actor, event: Rollback, now: float) -> Actor:
    kept = checkpoint_of(actor, event.snapshot)
    actor = replace(
        actor,
        snapshot=kept.snapshot,
        held_bytes=actor.checkpoint_bytes.get(kept.snapshot, actor.held_bytes),
        ram_needs=kept.ram_needs,
        needs_timer_wakes=kept.needs_timer_wakes or event.needs_timer_wakes,
        boot=kept.boot,
        files_only=False,
        last_whole=None,
        incarnation=actor.incarnation + 1,
        failures=0,
        retry_at=None,
        last_error="",
        wake_failed=False,
    )
    return _parked(actor, now)


def _went_back(actor: Actor, event: WentBack, now: float) -> Actor:
    if not event.is_news_to(actor):
        return actor
    return replace(
        actor,
        epoch=event.epoch,
        incarnation=actor.incarnation + 1 + event.epoch - actor.epoch,  # Past any that a lost activation had.
        rollbacks=actor.rollbacks + 1,
        rollback_reason=event.reason,
        last_error=event.reason,
        wake_failed=False,
    )


def _reboot(actor: Actor, event: Reboot, now: float) -> Actor:
    # The RAM in its checkpoints belongs to the old spec too.
    stale_ram = event.spec != actor.spec
    actor = replace(
        actor,
        spec=event.spec,
        memory=event.memory,
        measured_memory=0,
        pins=event.pins,
        boot=True,
        files_only=False,
        checkpoints=tuple(replace(kept, boot=kept.boot or stale_ram) for kept in actor.checkpoints),
        needs_timer_wakes=event.needs_timer_wakes,
        incarnation=actor.incarnation + 1,
        failures=0,
        retry_at=None,
        last_error="",
        wake_failed=False,
    )
    return _parked(actor, now) if actor.epoch or actor.timer_wake_from else actor


def _update(actor: Actor, event: Update, now: float) -> Actor:
    return replace(
        actor,
        spec=actor.spec if event.spec is None else event.spec,
        priority=actor.priority if event.priority is None else event.priority,
        labels=actor.labels if event.labels is None else dict(event.labels),
        annotations={
            key: value for key, value in (actor.annotations | (event.annotations or {})).items() if value
        },
    )


def _set_expiry(actor: Actor, event: SetExpiry, now: float) -> Actor:
    if event.only_from not in (None, actor.expires_at):
        return actor
    return replace(actor, expires_at=event.at, suspend_at_expiry=event.suspend)


def _delete(actor: Actor, event: Delete, now: float) -> Actor:
    return replace(actor, state=State.DELETING)


_SUSPENDED, _RESUMING, _RUNNING, _SUSPENDING, _DELETING = State
_ALIVE = (_SUSPENDED, _RESUMING, _RUNNING, _SUSPENDING)

Rule = Callable[[Actor, Any, float], Actor]
_TABLE: list[tuple[type[Step], tuple[State, ...], Rule]] = [
    (Place, (_SUSPENDED,), _place),
    (Start, (_RESUMING,), _start),
    (FailStart, (_RESUMING,), _fail_start),
    (BeginSave, (_RUNNING,), _begin_save),
    (Commit, (_RUNNING, _SUSPENDING), _commit),
    (CommitFiles, (_RUNNING,), _commit_files),
    (AbortSave, (_RUNNING, _SUSPENDING), _abort_save),
    (Lose, (_RESUMING, _RUNNING, _SUSPENDING), _lose),
    (Serve, (_RUNNING,), _serve),
    (Pause, (_SUSPENDED,), _pause),
    (ScheduleWake, (_SUSPENDED,), _schedule_wake),
    (Postpone, (_SUSPENDED,), _postpone),
    (Defer, (_SUSPENDED,), _defer),
    (Reboot, (_SUSPENDED,), _reboot),
    (WentBack, (_SUSPENDED,), _went_back),
    (Keep, (_SUSPENDED, _RUNNING), _keep),
    (Rollback, (_SUSPENDED, _RUNNING), _rollback),
    (Drop, _ALIVE, _drop),
    (SetAlarm, _ALIVE, _set_alarm),
    (Update, _ALIVE, _update),
    (SetExpiry, _ALIVE, _set_expiry),
    (Delete, (*_ALIVE, _DELETING), _delete),
]
RULES = {(state, kind): rule for kind, states, rule in _TABLE for state in states}
