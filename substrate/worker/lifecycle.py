"""Every change to an activation's state on its worker, as one table. No I/O, no clock, no threads.

    Starting --Start--> Running --BeginCapture--> Capturing --FinishCapture--> Storing --FinishSave--> Saved
                           ^                          | AbortSave                 | AbortSave            |
                           +--------------------------+---------------------------+------- Proceed ------+

Release leads from each of the last four to Released. A clean sandbox goes from Running straight to Saved.

A capture leaves the sandbox paused. It is resumed only when it is next thawed, which may be while its
snapshot is still being stored. One that is never thawed is exactly its snapshot, and so is clean.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from msgspec import Struct
from msgspec.structs import replace


class IllegalStep(Exception):
    """The worker asked for something that the table does not have. It is a bug."""


class Phase(Enum):
    STARTING = auto()
    RUNNING = auto()
    CAPTURING = auto()  # Its RAM and changed files are being written to the node's disk.
    STORING = auto()
    SAVED = auto()  # Until the scheduler says whether the snapshot was committed.
    RELEASED = auto()


_STARTING, _RUNNING, _CAPTURING, _STORING, _SAVED, _RELEASED = Phase
_LIVE = (_RUNNING, _CAPTURING, _STORING, _SAVED)
_NO_SANDBOX = (_STARTING, _RELEASED)


class State(Struct, frozen=True):
    phase: Phase = Phase.STARTING
    frozen: bool = False  # It has no permit to run.
    fenced: bool = False  # The worker's lease has run out.
    paused: bool = False  # It has not run since a capture.
    resuming: bool = False  # It is coming out of that pause, and must not be stopped half way.
    held: bool = False  # It may not run until this save is over.
    files_only: bool = False  # Its latest capture left out the RAM.
    clean: bool = False  # It has not run since its last committed snapshot.
    snapshot: str | None = None  # Written, and not yet known to be committed.
    lost: str = ""  # Why the sandbox cannot go on.

    @property
    def has_sandbox(self) -> bool:
        return self.phase in _LIVE

    @property
    def is_usable(self) -> bool:
        return self.phase in _LIVE and not self.lost

    @property
    def is_stopped(self) -> bool:
        """Whether its processes are stopped by a signal."""
        return (self.frozen or self.fenced) and not self.resuming and self.phase is not _CAPTURING

    @property
    def takes_frames(self) -> bool:
        """Whether frames go straight to the guest. If not, they are buffered."""
        return not (self.frozen or self.fenced or self.paused or self.held) and self.phase in _LIVE


class Effect(Enum):
    STOP = auto()
    CONTINUE = auto()
    RESUME = auto()  # End the pause of a capture, and then apply `FinishResume`.
    FLUSH_FRAMES = auto()
    KILL = auto()
    DESTROY = auto()
    REPORT_LOSS = auto()
    ABANDON_SAVE = auto()
    ADOPT_SNAPSHOT = auto()  # It was committed, so the next save builds on it.
    DISCARD_SNAPSHOT = auto()


class Event(Struct, frozen=True):
    pass


class Start(Event, frozen=True):
    pass


class BeginCapture(Event, frozen=True):
    pass


class FinishCapture(Event, frozen=True):
    """It is left frozen. With `hold`, no `Thaw` may follow until the save is over."""

    hold: bool
    files_only: bool = False


class FinishSave(Event, frozen=True):
    snapshot: str


class SkipSave(Event, frozen=True):
    """A clean sandbox needs no new snapshot. With `hold`, no `Thaw` may follow until the save is over."""

    snapshot: str
    hold: bool = True


class AbortSave(Event, frozen=True):
    pass


class Proceed(Event, frozen=True):
    committed: bool


class FinishResume(Event, frozen=True):
    pass


class Release(Event, frozen=True):
    committed: bool


class Freeze(Event, frozen=True):
    pass


class Thaw(Event, frozen=True):
    pass


class Fence(Event, frozen=True):
    """The worker's lease is about to run out."""


class Unfence(Event, frozen=True):
    """The worker's lease was renewed."""


class Lose(Event, frozen=True):
    reason: str


class Kill(Lose, frozen=True):
    """Mark the sandbox lost, and end its processes without waiting for a save."""


class InterruptSave(Lose, frozen=True):
    """Kill it only if a save, which may be stuck, is under way."""


Outcome = tuple[State, tuple[Effect, ...]]


def step(state: State, event: Event) -> Outcome:
    """The state after `event`, and what the worker must do for it, in order."""
    rule = RULES.get((state.phase, type(event)))
    if rule is None or (state.held and isinstance(event, Thaw)):
        raise IllegalStep(f"an activation that is {state.phase.name.lower()} cannot take {event}")
    after, effects = rule(state, event)
    if after is state or not after.is_usable:
        return after, effects
    if after.paused and (after.phase is _CAPTURING or not (after.frozen or after.fenced)):
        after, effects = replace(after, paused=False, resuming=True, clean=False), (*effects, Effect.RESUME)
    if after.is_stopped != state.is_stopped:
        effects = (Effect.STOP if after.is_stopped else Effect.CONTINUE, *effects)
    if isinstance(event, BeginCapture) or (after.takes_frames and not state.takes_frames):
        effects = (*effects, Effect.FLUSH_FRAMES)
    return after, effects


Rule = Callable[[State, Any], Outcome]


def _ignore(state: State, event: Event) -> Outcome:
    return state, ()


def _set(*effects: Effect, **fields: Any) -> Rule:
    return lambda state, event: (replace(state, **fields), effects)


def _finish_capture(state: State, event: FinishCapture) -> Outcome:
    captured = replace(state, phase=_STORING, frozen=True, paused=True)
    return replace(captured, held=event.hold, files_only=event.files_only), ()


def _finish_save(state: State, event: FinishSave) -> Outcome:
    return replace(state, phase=_SAVED, snapshot=event.snapshot), ()


def _skip_save(state: State, event: SkipSave) -> Outcome:
    if not state.clean:
        raise IllegalStep("only a clean sandbox can skip a save")
    saved = replace(state, phase=_SAVED, snapshot=event.snapshot)
    return replace(saved, frozen=True, held=True) if event.hold else saved, ()


def _resolve_snapshot(committed: bool) -> Effect:
    return Effect.ADOPT_SNAPSHOT if committed else Effect.DISCARD_SNAPSHOT


def _proceed(state: State, event: Proceed) -> Outcome:
    clean = state.clean or (event.committed and state.paused and not state.files_only)
    after = replace(state, phase=_RUNNING, snapshot=None, held=False, clean=clean)
    return after, (_resolve_snapshot(event.committed),)


def _release(state: State, event: Release) -> Outcome:
    resolve = (_resolve_snapshot(event.committed),) if state.snapshot else ()
    return replace(state, phase=_RELEASED), (Effect.DESTROY, *resolve)


def _lose(state: State, event: Lose) -> Outcome:
    """Mark the sandbox lost. During a save it is not reported yet, since the snapshot may be good."""
    if state.lost:
        return state, ()
    if state.phase is _RUNNING:
        return replace(state, lost=event.reason), (Effect.REPORT_LOSS,)
    return replace(state, lost=event.reason), () if state.held else (Effect.KILL,)


def _kill(state: State, event: Lose) -> Outcome:
    state, effects = _lose(state, event)
    return state, effects if Effect.KILL in effects else (*effects, Effect.KILL)


_TABLE: list[tuple[type[Event], tuple[Phase, ...], Rule]] = [
    (Start, (_STARTING,), _set(phase=_RUNNING)),
    (BeginCapture, (_RUNNING,), _set(phase=_CAPTURING, frozen=False, held=True)),
    (FinishCapture, (_CAPTURING,), _finish_capture),
    (FinishSave, (_STORING,), _finish_save),
    (SkipSave, (_RUNNING,), _skip_save),
    # A capture may have got as far as the pause. Resuming at once shows whether the sandbox survived.
    (AbortSave, (_CAPTURING,), _set(Effect.ABANDON_SAVE, phase=_RUNNING, paused=True, held=False)),
    (AbortSave, (_STORING,), _set(Effect.ABANDON_SAVE, phase=_RUNNING, held=False)),
    (AbortSave, (_RUNNING,), _ignore),
    (Proceed, (_SAVED,), _proceed),
    (Proceed, (_RUNNING,), _ignore),  # The scheduler retries it.
    (FinishResume, _LIVE, _set(resuming=False)),
    (Release, _LIVE, _release),
    (Freeze, (_RUNNING, _STORING, _SAVED), _set(frozen=True)),
    (Thaw, (_RUNNING, _STORING, _SAVED), _set(frozen=False)),
    (Fence, _LIVE, _set(fenced=True)),
    (Unfence, _LIVE, _set(fenced=False)),
    (Lose, _LIVE, _lose),
    (Kill, _LIVE, _kill),
    (InterruptSave, (_CAPTURING, _STORING), _kill),
    (InterruptSave, (_RUNNING, _SAVED), _ignore),
    # These can arrive at any time.
    *(
        (kind, _NO_SANDBOX, _ignore)
        for kind in (FinishResume, Release, Fence, Unfence, Lose, Kill, InterruptSave)
    ),
]
RULES = {(phase, kind): rule for kind, phases, rule in _TABLE for phase in phases}
