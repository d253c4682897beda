"""Choosing a worker for an actor, and the actors that must leave it. No choice looks at every worker."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Generic, NamedTuple

import msgspec

from scheduler.actor import Actor
from scheduler.fleet import WorkerInfo
from scheduler.placement.ranking import Key, Ranking
from scheduler.placement.room import Room, T

_COMPARED = 2  # Workers whose victims are compared. The cheaper one is compared again next time.


class Demand(msgspec.Struct, frozen=True):
    memory: int
    measured_memory: int = 0
    needs: frozenset[str] = frozenset()
    node: str | None = None  # Preferred.
    worker: str | None = None  # Required, by name.

    @classmethod
    def of(cls, actor: Actor, *, boot: bool = False, worker: str | None = None) -> Demand:
        needs = actor.needs if boot or actor.boot else actor.needs | actor.ram_needs
        return cls(actor.memory, actor.measured_memory, needs, actor.node, worker)

    def fits(self, worker: WorkerInfo) -> bool:
        return (
            self.worker in (None, worker.name)
            and self.needs <= worker.offers
            and self.memory <= worker.memory
        )

    def charge(self, worker: WorkerInfo) -> int:
        """The memory to reserve. An actor that outgrew its worker gets a whole one, so it still fits."""
        return min(self.measured_memory or self.memory, worker.memory)


def why_none_fits(actor: Actor, demand: Demand, workers: Collection[WorkerInfo]) -> str | None:
    """Why none of these workers could ever take the actor. With no workers, one may yet come."""
    named = [worker for worker in workers if demand.worker in (None, worker.name)]
    if not named or any(demand.fits(worker) for worker in named):
        return None
    if able := [worker for worker in named if demand.needs <= worker.offers]:
        asked, most = demand.memory >> 20, max(worker.memory for worker in able) >> 20
        return f"no worker fits {actor}: it asks for {asked} MiB and the largest has {most} MiB"
    missing = min((demand.needs - worker.offers for worker in named), key=len)
    reason = f"no worker fits {actor}: it needs {', '.join(sorted(missing))}"
    if any(actor.needs <= worker.offers for worker in named):
        reason += (
            ", so its RAM cannot be restored. Bring such a worker back, or resume it with boot (`ax resume "
            "--boot`), which starts from its kept folders, and loses its RAM, its running processes and "
            "the files that it wrote elsewhere"
        )
    return reason


class _Rankings(NamedTuple, Generic[T]):
    """The workers that offer the same things, in each order that a choice needs."""

    startable: Ranking[Room[T]]
    startable_in_background: Ranking[Room[T]]
    coming: Ranking[Room[T]]
    least_passed_over: Ranking[Room[T]]
    freeable: Ranking[Room[T]]
    least_lasting: Ranking[Room[T]]

    @staticmethod
    def new() -> _Rankings[T]:
        def ranking(include: Callable[[Room[T]], bool], key: Callable[[Room[T]], Key]) -> Ranking[Room[T]]:
            return Ranking(
                lambda room: key(room) if room.open and not room.closed and include(room) else None
            )

        def can_evict(room: Room[T]) -> bool:
            return room.evictable > max(-room.coming_places, 0) and room.may_evict(background=False)

        return _Rankings(
            ranking(lambda room: _can_start(room, background=False), _emptiness),
            ranking(lambda room: _can_start(room, background=True), _emptiness),
            ranking(lambda room: room.coming_places > 0, lambda room: (room.coming_memory,)),
            ranking(can_evict, lambda room: (-room.passed_over,)),
            ranking(can_evict, lambda room: (room.freeable_memory,)),
            ranking(lambda _: True, lambda room: (room.capacity - room.load.lasting_memory,)),
        )


def _can_start(room: Room[T], background: bool) -> bool:
    return room.free_places > 0 and room.free_memory >= 0 and room.starts(background) > 0


def _is_coming(room: Room[T], demand: Demand) -> bool:
    return room.coming_places > 0 and room.coming_memory >= demand.charge(room.worker)


def _is_current(room: Room[T]) -> bool:
    """False for a worker of release 0.1.0, which is about to be replaced, and so is the last choice."""
    return room.worker.max_residents > 0


def _emptiness(room: Room[T]) -> Key:
    return room.free_memory, room.free_places


class Rooms(Generic[T]):
    """Every worker's room, indexed. Call `update` after any change to one."""

    def __init__(self) -> None:
        self._by_offers: dict[frozenset[str], _Rankings[T]] = {}
        self._by_name: dict[str, list[Room[T]]] = {}
        self._by_node: dict[str, list[Room[T]]] = {}
        self._largest: dict[frozenset[str], WorkerInfo] = {}  # For each set of offers.
        self._promised: dict[Room[T], None] = {}
        self._unranked: dict[Room[T], None] = {}  # Promised since a ranking was last read.
        self._comparisons = itertools.count(1)

    def add(self, room: Room[T]) -> None:
        worker = room.worker
        if worker.offers not in self._by_offers:
            self._by_offers[worker.offers] = _Rankings.new()
        self._by_name.setdefault(worker.name, []).append(room)
        self._by_node.setdefault(worker.node, []).append(room)
        self._largest[worker.offers] = max(self._largest.get(worker.offers, worker), worker, key=_memory)
        self.update(room)

    def update(self, room: Room[T]) -> None:
        for ranking in self._by_offers[room.worker.offers]:
            ranking.update(room)

    def remove(self, room: Room[T]) -> None:
        offers, room.open = room.worker.offers, False
        for ranking in self._by_offers[offers]:
            ranking.remove(room)
        for index, key in ((self._by_name, room.worker.name), (self._by_node, room.worker.node)):
            index[key].remove(room)
            if not index[key]:
                del index[key]
        if alike := [
            r.worker for rooms in self._by_name.values() for r in rooms if r.worker.offers == offers
        ]:
            self._largest[offers] = max(alike, key=_memory)
        else:
            del self._largest[offers], self._by_offers[offers]

    def named(self, name: str) -> list[Room[T]]:
        return self._by_name.get(name, [])

    def why_none_fits(self, actor: Actor, demand: Demand) -> str | None:
        if demand.worker is None:
            return why_none_fits(actor, demand, self._largest.values())
        return why_none_fits(actor, demand, [room.worker for room in self.named(demand.worker)])

    def _rankings(self) -> dict[frozenset[str], _Rankings[T]]:
        while self._unranked:
            self.update(self._unranked.popitem()[0])
        return self._by_offers

    def _first(
        self, demand: Demand, order: Callable[[_Rankings[T]], Ranking[Room[T]]], count: int = 1
    ) -> Iterator[Room[T]]:
        """The first few rooms that the actor fits, from each ranking. A named worker may be in none."""
        if demand.worker is not None:
            yield from _fitting(demand, self.named(demand.worker))
            return
        for offers, rankings in self._rankings().items():
            if demand.needs <= offers:
                yield from itertools.islice(_fitting(demand, order(rankings)), count)

    def any_startable(self) -> bool:
        return any(next(iter(rankings.startable), None) for rankings in self._rankings().values())

    def free(self, demand: Demand, *, background: bool, keep_reserve: bool = False) -> Room[T] | None:
        """A worker on which the actor can start now: on its last node, or else the emptiest."""

        def has_room(room: Room[T]) -> bool:
            reserve = room.reserve(arriving=1) if keep_reserve else 0
            return room.free_memory >= demand.charge(room.worker) + reserve and _can_start(room, background)

        near = self._by_node.get(demand.node or "")
        rooms = list(filter(has_room, _fitting(demand, near))) if near else []
        if not any(map(_is_current, rooms)):
            first = self._first(demand, lambda by: by.startable_in_background if background else by.startable)
            anywhere = list(filter(has_room, first))
            rooms = anywhere if not rooms or any(map(_is_current, anywhere)) else rooms
        return max(rooms, key=lambda room: (_is_current(room), _emptiness(room)), default=None)

    def coming(self, demand: Demand, promised: Room[T] | None = None) -> Room[T] | None:
        """A worker that needs no further eviction: the actor only waits for one to end, or for a start."""
        if promised and promised.open and not promised.closed and _is_coming(promised, demand):
            return promised
        return next((r for r in self._first(demand, lambda by: by.coming) if _is_coming(r, demand)), None)

    def to_make(self, demand: Demand, now: float, *, background: bool) -> tuple[Room[T], list[T]] | None:
        """A worker on which room costs little, and the actors that must leave it."""

        def options(rooms: Iterable[Room[T]]) -> list[tuple[tuple[float, list[T]], Room[T]]]:
            return [
                (room.victims(charge, 1, now), room)
                for room in rooms
                if room.freeable_memory >= (charge := demand.charge(room.worker))
                and room.coming_places + room.evictable > 0
                and room.may_evict(background)
            ]

        compared = list(self._first(demand, lambda by: by.least_passed_over, _COMPARED))
        found = options(compared) or options(self._first(demand, lambda by: by.freeable))
        best = min(found, key=lambda option: option[0][0], default=None)
        for room in compared:
            if best is None or room is not best[1]:
                room.passed_over = next(self._comparisons)
                self.update(room)
        return best and (best[1], best[0][1])

    def roomiest(self, demand: Demand) -> Room[T] | None:
        """Of the workers that take actors and fit this one, the one with the least held for long."""
        rooms = self._first(demand, lambda by: by.least_lasting)
        return max(rooms, key=lambda room: room.capacity - room.load.lasting_memory, default=None)

    def to_await(self, demand: Demand, *, background: bool) -> Room[T] | None:
        """A worker to close to later arrivals, so that a stream of small actors cannot starve a large one.

        It must be one on which only newcomers are in the way: closing it behind a long job would idle it.
        """
        if (room := self.roomiest(demand)) is None or not room.may_evict(background):
            return None
        hopeful = (
            room.freeable_memory < demand.charge(room.worker) <= room.capacity - room.load.lasting_memory
        )
        return room if hopeful else None

    def promise(self, room: Room[T], demand: Demand, *, background: bool, close: bool = False) -> None:
        """Set room aside for an actor that cannot start yet, until `end_round`."""
        room.promised += 1
        room.promised_memory += demand.charge(room.worker)
        room.promised_background += background
        room.closed = close
        self._promised[room] = self._unranked[room] = None

    def end_round(self) -> None:
        for room in self._promised:
            room.promised = room.promised_memory = room.promised_background = 0
            room.closed = False
            self.update(room)
        self._promised.clear()
        self._unranked.clear()


def _fitting(demand: Demand, rooms: Iterable[Room[T]]) -> Iterator[Room[T]]:
    return (room for room in rooms if room.open and not room.closed and demand.fits(room.worker))


def _memory(worker: WorkerInfo) -> int:
    return worker.memory
