"""`Fleet`, the interface through which the scheduler drives workers, with its messages and errors."""

from __future__ import annotations

import enum
from typing import Protocol

import msgspec

# A deploy drains old workers over their links, so these fields keep the names that those workers use.
_ON_THE_WIRE = {
    "activation_id": "activation",
    "needs_timer_wakes": "needs_turns",
    "annotations": "notes",
    "awaiting_commit": "paused",
}


class WorkerInfo(msgspec.Struct, frozen=True):
    """What a worker registers along with its lease."""

    id: str  # New each time the worker's process starts.
    name: str  # Stable across restarts; what users see.
    node: str  # Workers on one node share a cache.
    pid: int
    address: str
    slots: int  # How many of its actors may run at once.
    memory: int
    # What the worker can restore. An actor fits if its `needs` are a subset.
    offers: frozenset[str] = frozenset()
    background_limit: int = 2  # Starts at once that no caller waits for, and likewise evictions.
    max_residents: int = 0  # 0 comes from a worker of release 0.1.0, which holds one actor for each slot.

    @property
    def resident_limit(self) -> int:
        return self.max_residents or self.slots


class ActivationId(msgspec.Struct, frozen=True):
    """Names an activation: one period of an actor on a worker."""

    worker: str  # WorkerInfo.id
    actor: str  # The actor's id.
    epoch: int


class Launch(msgspec.Struct, frozen=True, rename=_ON_THE_WIRE):
    activation_id: ActivationId
    atespace: str
    name: str
    incarnation: int
    spec: bytes  # Opaque to the scheduler.
    snapshot: str | None
    shared: bool  # Others refer to the snapshot too, so its cached copy must be left in place.
    boot: bool  # Leave the snapshot's RAM aside and start from its files.
    size: int = 0  # Of the snapshot, uncompressed.
    ram_needs: frozenset[str] = frozenset()  # As the save of the snapshot reported them.


class Started(msgspec.Struct, frozen=True, rename=_ON_THE_WIRE):
    tier: str  # "new", "cached" or "stored"
    memory: int
    needs_timer_wakes: bool = False  # It booted a command that works unprompted, whatever its last save said.


class Reason(enum.StrEnum):
    """Why a snapshot is taken, which decides whether the worker may refuse."""

    EVICT = "evict"  # Refused while the actor is working.
    IDLE = "idle"  # Refused too if the actor needs timer wakes.
    EXPLICIT = "explicit"
    CHECKPOINT = "checkpoint"
    FILES = "files"  # Without the RAM. Asked only of an actor whose save has just raised `Unsaveable`.


class Saved(msgspec.Struct, frozen=True, rename=_ON_THE_WIRE):
    changed: bool  # False: nothing was written, and the actor's last snapshot still holds.
    needs: frozenset[str]
    needs_timer_wakes: bool  # The actor may be asleep on a timer that nobody else can see.
    memory: int
    held_bytes: int
    uploaded_bytes: int
    annotations: dict[str, str] = {}  # Merged into the actor's own, in the same write as the snapshot.


class Resident(msgspec.Struct, frozen=True, rename=_ON_THE_WIRE):
    activation_id: ActivationId
    awaiting_commit: bool  # Saved, and waiting for `proceed` or `release`. It may be running meanwhile.
    memory: int
    snapshot: str | None = None  # While it awaits that: the id that `save` was given.
    booted: bool = False  # It had no RAM image, so only a `start` that returned has made it ready.


class Usage(msgspec.Struct, frozen=True, array_like=True):
    """What a resident actor uses."""

    activation_id: ActivationId
    memory: int  # With the sandbox's own.
    cpu_seconds: float  # In this activation.
    cpu: float  # The cores that it has used lately.
    frozen: bool
    clean: bool  # It has not run since its last committed snapshot, so evicting it needs no save.


class Report(msgspec.Struct, frozen=True, array_like=True):
    """A worker's periodic account of its load."""

    memory: int  # What it may fill now: less than it registered while other programs need the node's memory.
    oldest_unsaved: float  # The age in seconds of the oldest work that no committed snapshot holds.
    waiting_for_slot: int
    waiting_for_save: int  # Clean actors that may run only once another has been saved.
    usage: list[Usage]  # Of the residents that changed since the last report.


class Busy(Exception):
    """The worker declines to park the actor now."""


class Failed(Exception):
    """The operation did not happen, for the stated cause, and nothing was lost."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code  # Opaque to the scheduler; passed on to whoever waits.


class Unsaveable(Failed):
    """The actor holds something that keeps its RAM from being saved."""

    def __init__(self, message: str, has_files: bool) -> None:
        super().__init__(message)
        self.has_files = has_files  # It could start from its files alone.


class Gone(Exception):
    """The sandbox no longer exists."""


class Unreachable(Exception):
    """The worker did not answer. The operation may or may not have happened."""


class Fleet(Protocol):
    """Calls to workers. Any may raise `Unreachable`. Each names its epoch, so a late one does no harm.

    Those for one activation must take effect in the order sent, or not at all: a `proceed` that overtook
    a later `save` would let the actor run past its snapshot. Nothing may `start` after its `release`.
    """

    async def start(self, launch: Launch) -> Started:
        """Boot or restore, and return once the actor can serve. `Failed` leaves no sandbox."""

    async def save(self, activation_id: ActivationId, snapshot: str, reason: Reason) -> Saved:
        """Make the actor's present state durable under the id `snapshot`. `proceed` or `release` follows.

        Until then it stays paused, unless this is a checkpoint: that pauses it only while its state is
        captured. After `Busy` or `Failed` it is running.
        """

    async def proceed(self, activation_id: ActivationId, committed: bool) -> None:
        """End a save, and let the actor run on. `committed` says whether its snapshot became the actor's."""

    async def await_start(self, activation_id: ActivationId) -> bool | None:
        """Give a `start` whose answer was lost some time to end.

        Returns whether it reached the worker, or None if it is still under way.
        """

    async def release(self, activation_id: ActivationId, committed: bool) -> None:
        """End the sandbox, in any state, and free its memory. A committed snapshot stays cached."""

    async def terminate(self, activation_id: ActivationId) -> None:
        """Give the actor's processes their grace period. `release` follows."""

    async def thaw(self, activation_id: ActivationId) -> None:
        """Give the CPU back, if it was taken, when there is no traffic to do so: for an alarm or a resume."""
        return

    async def residents(self, worker: str) -> list[Resident]:
        """What the worker holds, for a scheduler that takes over or that lost an answer."""
