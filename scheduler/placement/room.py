"""One worker's room for actors: what is taken, what is free, and what evictions could free."""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

from scheduler.fleet import WorkerInfo
from scheduler.placement.eviction import EvictionOrder

_RESERVE_SHARE = 0.05
_FEWEST_FOR_A_RESERVE = 20  # With fewer residents, the reserve would cost more than its share of them.


class Load(NamedTuple):
    """What one activation adds to its worker, or the sum over a worker's activations."""

    activations: int = 0
    memory: int = 0
    places: int = 0  # Of `max_residents`. An actor that cannot be saved takes none.
    residents: int = 0  # Activations that their actors' records name.
    frozen: int = 0
    clean: int = 0

    leaving: int = 0
    leaving_memory: int = 0
    leaving_places: int = 0
    # These three count a job only until it is slow. It then makes way for the next.
    prompt_leaving: int = 0
    starts: int = 0
    background_starts: int = 0

    newcomers: int = 0  # Placed lately, and not in demand.
    popular: int = 0
    idle_memory: int = 0  # Of those in `Room.idle`.
    in_demand_memory: int = 0  # Of those in `Room.in_demand`.
    lasting_memory: int = 0  # Of those that have been here a while and cannot be evicted.

    @property
    def slow_leaving(self) -> int:
        return self.leaving - self.prompt_leaving


class Occupant(Hashable, Protocol):
    memory: int


T = TypeVar("T", bound=Occupant)


@dataclass(slots=True, eq=False)
class Room(Generic[T]):
    worker: WorkerInfo
    capacity: int  # The memory that it may fill now.
    open: bool = False  # It takes actors.
    load: Load = field(default_factory=Load)
    idle: EvictionOrder[T] = field(default_factory=EvictionOrder)  # Those that may be evicted now.
    in_demand: OrderedDict[T, None] = field(default_factory=OrderedDict)  # Idle, but calls keep coming.
    passed_over: int = 0  # Rises when another worker had cheaper victims.

    # What one round of planning has set aside for actors that cannot start yet.
    promised: int = 0
    promised_memory: int = 0
    promised_background: int = 0
    closed: bool = False  # To later arrivals, until a large actor fits.

    @property
    def free_memory(self) -> int:
        return self.capacity - self.load.memory - self.promised_memory

    @property
    def free_places(self) -> int:
        return self.worker.resident_limit - self.load.places - self.promised

    @property
    def coming_memory(self) -> int:
        """What is free once the actors that are leaving have left."""
        return self.free_memory + self.load.leaving_memory

    @property
    def coming_places(self) -> int:
        return self.free_places + self.load.leaving_places

    @property
    def freeable_memory(self) -> int:
        """What is free once every actor that may be evicted has left."""
        in_demand = 0 if self._turning_over else self.load.in_demand_memory
        return self.coming_memory + self.load.idle_memory + in_demand

    @property
    def evictable(self) -> int:
        return len(self.idle) + (0 if self._turning_over else len(self.in_demand))

    @property
    def _turning_over(self) -> bool:
        """Whether room comes free here without the eviction of an actor that is in demand."""
        return self.load.leaving + self.load.newcomers > 0

    def starts(self, background: bool) -> int:
        """How many more actors may start here now."""
        free = self.worker.slots - self.load.starts
        return min(free, self._background_left) if background else free

    def may_evict(self, background: bool) -> bool:
        """Whether to make room for one more actor. Evictions run only one round of starts ahead.

        At most half the residents are replaced at once, or the most wanted would leave with the rest.
        """
        ahead = min(self.worker.slots, max(self.load.activations // 2, 2) - self.load.starts)
        return self.promised < ahead + self.load.slow_leaving and self.may_promise(background)

    def may_promise(self, background: bool) -> bool:
        return not background or self._background_left > 0

    @property
    def _background_left(self) -> int:
        """Starts with no caller leave one start for a caller, unless there is only one."""
        limit = min(self.worker.background_limit, max(self.worker.slots - 1, 1))
        return limit - self.load.background_starts - self.promised_background

    @property
    def background_evictions(self) -> int:
        """How many more evictions may begin that no actor waits for."""
        return self.worker.background_limit - self.load.prompt_leaving

    def reserve(self, arriving: int = 0) -> int:
        """The memory to keep free, so that a wake seldom waits for a save."""
        staying = self.load.activations - self.load.leaving + arriving
        return int(self.capacity * _RESERVE_SHARE) if staying >= _FEWEST_FOR_A_RESERVE else 0

    def in_eviction_order(self, now: float) -> Iterator[tuple[float, T]]:
        """Those that may be evicted, each after the cost of that. Any change invalidates the iterator."""
        if self._turning_over or not self.in_demand:
            return self.idle.victims(now)
        return itertools.chain(self.idle.victims(now), ((math.inf, each) for each in self.in_demand))

    def victims(self, memory: int, places: int, now: float) -> tuple[float, list[T]]:
        """The fewest from the front of that order to make this much room, or all, and the last one's cost."""
        memory, places = memory - self.coming_memory, places - self.coming_places
        cost, chosen = 0.0, []
        for score, occupant in self.in_eviction_order(now) if memory > 0 or places > 0 else ():
            chosen.append(occupant)
            cost, memory, places = score, memory - occupant.memory, places - 1
            if memory <= 0 and places <= 0:
                break
        return cost, chosen
