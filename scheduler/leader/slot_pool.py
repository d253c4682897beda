"""Gives the workers' slots to queued actors, and decides which resident actors are evicted for them."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Callable

from scheduler.actor import Actor
from scheduler.errors import NoCapacity, NotFound, NoWorkerFits
from scheduler.leader.leadership import Leadership
from scheduler.leader.state import Activation, Entry, Ticket, Worker
from scheduler.placement.packing import Demand, Room, free_room, room_to_await, room_to_make, why_none_fits
from scheduler.placement.queue import FairQueue

_LOOKAHEAD = 256  # Tickets beyond the number of slots that one round may pass over.
_NEWCOMER_SECONDS = 5.0


def _for_background(rooms: list[Room[Activation]]) -> list[Room[Activation]]:
    return [room for room in rooms if room.background_starts > 0]


class SlotPool:
    def __init__(
        self, leadership: Leadership, evict: Callable[[Activation, str], None], on_vacancy: Callable[[], None]
    ) -> None:
        self._lead = leadership
        self.workers: dict[str, Worker] = {}
        self.queue: FairQueue[Ticket] = FairQueue(leadership.policy.queue_limit)
        self._evict, self.on_vacancy = evict, on_vacancy
        self._planned = False
        self._retry: asyncio.TimerHandle | None = None

    def activations(self) -> list[Activation]:
        return [activation for worker in self.workers.values() for activation in worker.activations]

    @property
    def slots(self) -> int:
        return sum(worker.info.slots for worker in self.workers.values())

    def free_slots(self) -> int:
        return sum(max(w.info.slots - w.slots_used, 0) for w in self.workers.values() if w.takes_actors)

    def background_slots(self) -> int:
        """The free slots that may be filled right now with actors for which no caller waits."""
        now = self._lead.now()
        return sum(
            max(min(worker.info.slots - worker.slots_used, self._background_starts(worker, now)), 0)
            for worker in self.workers.values()
            if worker.takes_actors
        )

    def _background_starts(self, worker: Worker, now: float) -> int:
        slow_before = now - self._lead.policy.slow_after
        starting = sum(
            activation.background and activation.placed_at > slow_before for activation in worker.activations
        )
        return worker.info.background_limit - starting

    def named(self, name: str) -> list[Worker]:
        """The workers of this name. There are two while a restarted worker's old lease runs out."""
        if found := [worker for worker in self.workers.values() if worker.info.name == name]:
            return found
        raise NotFound(f"worker {name} does not exist")

    def require_fit(self, actor: Actor, demand: Demand) -> None:
        if reason := why_none_fits(actor, demand, [worker.info for worker in self.workers.values()]):
            raise NoWorkerFits(reason)

    def enqueue(
        self, entry: Entry, demand: Demand, *, bounded: bool, timer_wake: bool
    ) -> asyncio.Future[Activation | None]:
        self.require_fit(entry.actor, demand)
        if bounded and self.queue.full and self.free_slots():
            self._plan()
        served: asyncio.Future[Activation | None] = asyncio.get_running_loop().create_future()
        entry.ticket = Ticket(
            entry, entry.actor.atespace, demand, bounded, timer_wake, self._lead.now(), served
        )
        if refused := self.queue.add(entry.ticket):
            actor, limit = refused.entry.actor, self._lead.policy.queue_limit
            refused.entry.ticket = None
            error = NoCapacity(f"no slot is free for {actor}, and {limit} actors already wait for one")
            refused.served.set_exception(error)
        self.replan()
        return served

    def withdraw(self, entry: Entry) -> None:
        if (ticket := entry.ticket) is not None:
            entry.ticket = None
            self.queue.remove(ticket)
            if not ticket.served.done():
                ticket.served.set_result(None)

    def take_free(self, entry: Entry) -> Activation | None:
        """Reserve a free slot for a background start, unless other actors are queued."""
        demand = Demand.of(entry.actor)
        room = None if self.queue else free_room(demand, _for_background(self._rooms(self._lead.now())))
        return None if room is None else self.occupy(entry, self.workers[room.worker.id], demand)

    def occupy(self, entry: Entry, worker: Worker, demand: Demand) -> Activation:
        now = self._lead.now()
        activation = Activation(entry, worker, demand.charge(worker.info), placed_at=now, wanted_at=now)
        activation.background = not entry.awaited
        worker.activations[activation] = None
        return activation

    def vacate(self, activation: Activation) -> None:
        activation.open = False
        activation.worker.activations.pop(activation, None)
        if activation.entry.activation is activation:
            activation.entry.activation = None
        self.replan()
        if not self.queue:
            self.on_vacancy()

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.info.id]
        self.replan()

    def replan(self, *, even_if_nobody_waits: bool = False) -> None:
        if not self._planned and (self.queue or even_if_nobody_waits):
            self._planned = True
            asyncio.get_running_loop().call_soon(self._plan)

    def _rooms(self, now: float) -> list[Room[Activation]]:
        rooms = []
        for worker in self.workers.values():
            if not worker.takes_actors:
                continue
            room: Room[Activation] = Room(
                worker.info, worker.info.slots - worker.slots_used, worker.info.memory
            )
            room.background_starts = self._background_starts(worker, now)
            turning_over = any(
                activation.leaving
                or (now - activation.placed_at < _NEWCOMER_SECONDS and not activation.in_demand(now))
                for activation in worker.activations
            )
            for activation in worker.activations:
                room.memory -= activation.memory
                if activation.leaving:
                    room.coming_slots += not activation.unsaveable
                    room.coming_memory += activation.memory
                elif activation.evictable_at() <= now and turning_over and activation.in_demand(now):
                    room.has_busy_resident = True
                elif activation.evictable_at() <= now:
                    room.idle.append(activation)
                elif now - activation.placed_at >= _NEWCOMER_SECONDS:
                    room.lasting_memory += activation.memory
            room.idle.sort(key=lambda activation: activation.wanted_at)
            rooms.append(room)
        return rooms

    def _plan(self) -> None:
        """Give free slots to the first in the queue, and start just enough evictions for the next."""
        self._planned = False
        if self._retry is not None:
            self._retry.cancel()
        if not self._lead.leading:
            return
        now = self._lead.now()
        rooms = self._rooms(now)
        overfull = [self._evict_if_overfull(room) for room in rooms]
        served, awaited = [], any(room.has_busy_resident for room in rooms)
        for ticket in itertools.islice(self.queue, self.slots + _LOOKAHEAD):
            if all(room.exhausted for room in rooms):
                break
            # Recovery and timers are paced, so that a caller never finds a worker swamped by them.
            background = not ticket.entry.awaited
            usable = _for_background(rooms) if background else rooms
            awaited |= len(usable) < len(rooms)
            if not usable:
                continue
            if (room := free_room(ticket.demand, usable)) is not None:
                room.claim(ticket.demand)
                room.background_starts -= background
                served.append((ticket, self.workers[room.worker.id]))
            elif (choice := room_to_make(ticket.demand, usable)) is not None:
                room, count = choice
                for victim in room.evict(count):
                    self._evict(victim, "evicted")
                room.claim(ticket.demand)
                room.background_starts -= background
            elif (room := room_to_await(ticket.demand, usable)) is not None:
                # Each leaves at its first idle moment: they may never all be idle at once.
                for victim in room.evict(len(room.idle)):
                    self._evict(victim, "evicted")
                rooms.remove(room)
                awaited = True
        for ticket, worker in served:
            self.queue.serve(ticket)
            ticket.entry.ticket = None
            ticket.served.set_result(self.occupy(ticket.entry, worker, ticket.demand))
        if self.queue or any(overfull):
            soonest = min(
                (at for activation in self.activations() if (at := activation.evictable_at()) > now),
                default=math.inf,
            )
            if awaited:  # Newcomers age, and demand lapses, without any event.
                soonest = min(soonest, now + self._lead.policy.poll_every)
            if soonest < math.inf:
                self._retry = asyncio.get_running_loop().call_later(max(soonest - now, 0.001), self._plan)

    def _evict_if_overfull(self, room: Room[Activation]) -> bool:
        """Evict from a worker whose actors outgrew it, down to the last one. Says whether it is overfull."""
        if room.memory >= 0:
            return False
        staying = sum(not activation.leaving for activation in self.workers[room.worker.id].activations)
        while room.memory + room.coming_memory < 0 and room.idle and staying > 1:
            self._evict(room.evict(1)[0], "memory")
            staying -= 1
        return True
