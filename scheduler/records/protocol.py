"""`Records`, the interface to the scheduler's database, and the values that pass through it."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import msgspec

from scheduler.actor import Actor, Timer
from scheduler.fleet import WorkerInfo


class Term(NamedTuple):
    """One scheduler's time as leader."""

    number: int
    token: str


class Change(msgspec.Struct, frozen=True):
    """Writes that happen together or not at all."""

    # Each actor as it is and as it will be; None where it does not exist.
    actors: Sequence[tuple[Actor | None, Actor | None]] = ()
    pin: tuple[str, str | None] | None = None  # A holder, and the snapshot that it is to hold.
    minted: str | None = None  # The one snapshot id whose count may rise from nothing.

    def reference_deltas(self) -> dict[str, int]:
        deltas: dict[str, int] = {}
        for before, after in self.actors:
            for snapshot in before.references() if before else ():
                deltas[snapshot] = deltas.get(snapshot, 0) - 1
            for snapshot in after.references() if after else ():
                deltas[snapshot] = deltas.get(snapshot, 0) + 1
        return {snapshot: delta for snapshot, delta in deltas.items() if delta}


class Refusal(enum.StrEnum):
    STALE = "stale"  # The actor's epoch or revision is not the expected one.
    NAME_TAKEN = "name-taken"
    UNREFERENCED = "unreferenced"


class Outcome(NamedTuple):
    refusal: Refusal | None = None
    subject: str = ""  # The actor id, name or snapshot id that was refused.
    references: int = 0  # For a single actor that begins an activation: its snapshot's count.


class Registration(NamedTuple):
    info: WorkerInfo
    duration: float
    beat: int  # Rises with each renewal. Zero once its renewals are blocked.
    draining: bool


class Records(Protocol):
    """Any call may raise `Unavailable`, and may then have happened. One with a term may raise `Deposed`."""

    async def acquire(self, token: str, address: str, seconds: float) -> Term | None:
        """Become leader, unless another's lease is running."""

    async def extend(self, term: Term, address: str, seconds: float) -> None:
        """Renew the lease, even a lapsed one, if nobody has led since."""

    async def resign(self, term: Term) -> None: ...

    async def leader(self) -> str | None:
        """The address of the scheduler whose lease is running."""

    async def write(self, term: Term, sequence: int, changes: Sequence[Change]) -> list[Outcome]:
        """Apply each change in order. Sent again with the same `sequence`, it only repeats its answer."""

    async def load(self, ids: Sequence[str]) -> list[Actor]:
        """The records of those `ids` that exist, in the order given."""

    async def find(self, atespace: str, name: str) -> str | None: ...

    async def page(
        self, atespace: str | None, label: tuple[str, str] | None, after: tuple[str, str] | None, limit: int
    ) -> list[tuple[str, str, str]]:
        """A sorted page of (atespace, name, id), starting past the atespace and name in `after`."""

    async def count(self) -> int: ...

    async def active(self) -> list[str]:
        """The ids of the actors that are not Suspended."""

    async def earliest(self, timer: Timer, limit: int) -> list[tuple[str, float]]: ...

    async def pins(self) -> dict[str, str]: ...

    async def referenced(self, snapshots: Sequence[str]) -> set[str]: ...

    async def released(self, limit: int) -> list[str]: ...

    async def acknowledge_released(self, snapshots: Sequence[str]) -> None: ...

    async def registrations(self) -> list[Registration]: ...

    async def mark_draining(self, term: Term, worker: str) -> None: ...

    async def block_renewals(self, term: Term, worker: str) -> None:
        """Refuse the worker's renewals from now on."""

    async def revoke(self, term: Term, worker: str, beat: int | None) -> bool:
        """Remove the worker, unless it has renewed since `beat`."""
