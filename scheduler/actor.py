"""An actor's record, as Redis stores it, and the indexes that find actors by time."""

from __future__ import annotations

import enum

import msgspec


class State(enum.StrEnum):
    SUSPENDED = "Suspended"
    RESUMING = "Resuming"
    RUNNING = "Running"
    SUSPENDING = "Suspending"
    DELETING = "Deleting"


class NewActor(msgspec.Struct, frozen=True):
    atespace: str
    name: str
    spec: bytes
    memory: int  # Set aside for it until its use has been measured.
    labels: dict[str, str] = {}
    ttl: float | None = None
    snapshot: str | None = None  # A golden snapshot to start from.
    needs: frozenset[str] = frozenset()  # With `snapshot`, these are its RAM's, and a boot drops them.
    pins: tuple[str, ...] = ()
    kind: str = ""
    annotations: dict[str, str] = {}
    needs_timer_wakes: bool = False  # Known to work unprompted, even before a save says so.
    priority: int = 0  # Among its atespace's actors, a higher one is woken sooner and evicted later.
    suspend_at_expiry: bool = False


class Checkpoint(msgspec.Struct, frozen=True, array_like=True):
    """A snapshot kept for rollback. Records name these by digest, so a new field needs a migration."""

    snapshot: str
    ram_needs: frozenset[str]
    needs_timer_wakes: bool
    boot: bool


class Actor(msgspec.Struct, frozen=True, array_like=True):
    """An actor's record. Stored by position: add fields last, with defaults. Times are wall-clock."""

    id: str
    atespace: str
    name: str
    spec: bytes
    memory: int
    created_at: float
    kind: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    expires_at: float | None = None

    state: State = State.SUSPENDED
    worker: str | None = None
    node: str | None = None  # Of its last activation.
    revision: int = 0  # Counts writes.
    epoch: int = 0  # Counts activations.
    incarnation: int = 1
    generation: int = 0  # Counts committed snapshots.
    rollbacks: int = 0  # Counts the times that it lost unsaved work.
    rollback_reason: str = ""
    last_error: str = ""

    snapshot: str | None = None
    pending: str | None = None  # The snapshot that is being written.
    boot: bool = False  # Only the snapshot's files may be used.
    pins: tuple[str, ...] = ()
    checkpoints: tuple[Checkpoint, ...] = ()
    needs: frozenset[str] = frozenset()
    ram_needs: frozenset[str] = frozenset()
    measured_memory: int = 0
    held_bytes: int = 0
    uploaded_bytes: int = 0

    explicitly_suspended: bool = False
    needs_timer_wakes: bool = False
    timer_wake_from: float | None = None  # When it began to wait for a timer wake.
    alarms: tuple[float, ...] = ()  # Sorted.
    wake_at: float | None = None  # A scheduled wake: after a shutdown, a lost worker or a failed try.
    retry_at: float | None = None  # No unprompted wake before this.
    failures: int = 0  # Failed starts and crashes since its last save.
    checkpoint_annotations: dict[str, dict[str, str]] = {}  # By snapshot, for the checkpoints that kept any.
    unsaveable: str = ""  # Why its RAM could not be saved. It counts only while it is resident.
    last_whole: str | None = None  # A checkpoint that we keep only while its later snapshots lack RAM.
    files_only: bool = False  # `boot` is set because its RAM could not be saved, and not on request.
    priority: int = 0
    suspend_at_expiry: bool = False  # At `expires_at` it is suspended, and not deleted.
    wake_failed: bool = False  # `last_error` is why it could not be woken, and it has not run since.
    checkpoint_bytes: dict[str, int] = {}  # By snapshot, its `held_bytes` when it was kept.

    def __str__(self) -> str:
        return f"{self.atespace}/{self.name}"

    @property
    def has_times(self) -> bool:
        """Whether it may be in any `Timer` index. Most actors are in none."""
        return bool(self.alarms) or (self.expires_at, self.wake_at, self.timer_wake_from) != (
            None,
            None,
            None,
        )

    @property
    def stored_bytes(self) -> int:
        """Its snapshot and its checkpoints, each in full."""
        if not (kept := self.checkpoint_bytes):
            return self.held_bytes
        return sum(kept.values()) + (0 if self.snapshot in kept else self.held_bytes)

    def references(self) -> list[str]:
        """The snapshots that it keeps alive, once for each reason."""
        held = (self.snapshot, self.pending, *self.pins, *(kept.snapshot for kept in self.checkpoints))
        return [snapshot for snapshot in held if snapshot]


class Timer(enum.StrEnum):
    """The indexes that find actors by time."""

    EXPIRY = "expiries"
    SCHEDULED_WAKE = "wakes"
    TIMER_WAKE = "turns"

    def of(self, actor: Actor) -> float | None:
        """The actor's time in this index, or None if it is not in it."""
        if actor.state is State.DELETING:
            return None
        if self is Timer.EXPIRY:
            return actor.expires_at
        if actor.explicitly_suspended:
            return None
        if self is Timer.TIMER_WAKE:
            waits = actor.state is State.SUSPENDED and actor.needs_timer_wakes and actor.wake_at is None
            return actor.timer_wake_from if waits else None
        times = actor.alarms[:1] if actor.wake_at is None else (*actor.alarms[:1], actor.wake_at)
        return max(min(times), actor.retry_at or 0.0) if times else None
