"""Places queued actors on workers, and decides which resident actors are evicted to make room."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Callable, Iterator

from scheduler.actor import Actor
from scheduler.errors import NoCapacity, NotFound, NoWorkerFits
from scheduler.leader.accounting import NEWCOMER_SECONDS
from scheduler.leader.leadership import Leadership
from scheduler.leader.occupancy import Occupancy
from scheduler.leader.resident_quotas import Allowance
from scheduler.leader.state import Activation, Entry, Ticket, Worker
from scheduler.placement.packing import Demand
from scheduler.placement.queue import FairQueue
from scheduler.placement.room import Room
from scheduler.policy import Quota

_LOOKAHEAD = 512  # Tickets that one round may pass over: more than the wakes that timers have under way.
_RESERVE_LOOKAHEAD = 16  # Residents, in eviction order, among which one is sought that has long been idle.
_LEAST_PAUSE = 0.005
_WORKERS_AT_ONCE = 32
_MOST_DELAYS = 4  # A round waits for at most this many times the leader's batch delay.
_SHORT_OF_MEMORY_SECONDS = 60.0  # After an eviction for want of memory, another is expected for this long.


class Placer:
    def __init__(
        self, leadership: Leadership, evict: Callable[[Activation, str], None], on_vacancy: Callable[[], None]
    ) -> None:
        self._lead = leadership
        self.occupancy = Occupancy(leadership.policy, leadership.now)
        self.workers, self._rooms = self.occupancy.workers, self.occupancy.rooms
        self.quotas = self.occupancy.quotas
        self.queue: FairQueue[Ticket] = FairQueue(leadership.policy.queue_limit)
        self._begin_eviction, self.on_vacancy = evict, on_vacancy
        self._short_of_memory: dict[Worker, float] = {}  # Until when.
        self._planned = False
        self._retry: asyncio.TimerHandle | None = None

    def named(self, name: str) -> list[Worker]:
        """The workers of this name. There are two while a restarted worker's old lease runs out."""
        if rooms := self._rooms.named(name):
            return [self.workers[room.worker.id] for room in rooms]
        raise NotFound(f"worker {name} does not exist")

    def require_fit(self, actor: Actor, demand: Demand) -> None:
        if reason := self._rooms.why_none_fits(actor, demand):
            raise NoWorkerFits(reason)

    # The queue

    def enqueue(
        self, entry: Entry, demand: Demand, *, bounded: bool, timer_wake: bool
    ) -> asyncio.Future[Activation | None]:
        actor = entry.actor
        self.require_fit(actor, demand)
        if allowance := self.quotas.limiting(actor.atespace):
            allowance.require_fit(actor)
        if bounded and self.queue.full:
            self.occupancy.refresh()
            if self._rooms.free(demand, background=False):
                self._plan()
        served: asyncio.Future[Activation | None] = asyncio.get_running_loop().create_future()
        entry.ticket = Ticket(
            entry, actor.atespace, actor.priority, demand, bounded, timer_wake, self._lead.now(), served
        )
        if allowance is None:
            self._queue(entry.ticket)
        elif refused := allowance.held.add(entry.ticket):
            self._refuse(refused, f"{refused.entry.actor} cannot queue: {allowance.why_waiting()}")
        else:
            self.quotas.review(allowance)
        self.replan()
        return served

    def _queue(self, ticket: Ticket) -> None:
        if refused := self.queue.add(ticket):
            actor, limit = refused.entry.actor, self._lead.policy.queue_limit
            self._refuse(refused, f"no worker has room for {actor} now, and {limit} actors already wait")

    def _refuse(self, ticket: Ticket, why: str) -> None:
        ticket.entry.ticket = None
        self.quotas.release(ticket)
        ticket.served.set_exception(NoCapacity(why))

    def tickets(self) -> list[Ticket]:
        """Every ticket: those in the queue, and those that wait for a quota."""
        return [*self.queue, *(ticket for allowance in self.quotas.waiting for ticket in allowance.held)]

    def withdraw(self, entry: Entry) -> None:
        if (ticket := entry.ticket) is not None:
            entry.ticket = None
            allowance = self.quotas.holding(ticket)
            (allowance.held if allowance else self.queue).remove(ticket)
            self.quotas.release(ticket)
            if not ticket.served.done():
                ticket.served.set_result(None)
            self.replan()  # Room may have been set aside for it.

    # Quotas

    def set_quota(self, atespace: str, quota: Quota | None) -> None:
        for ticket in self.tickets():
            if ticket.atespace == atespace:
                self.withdraw(ticket.entry)  # It queues again on the new terms.
        if old := self.quotas.allowances.pop(atespace, None):
            self.quotas.changed.pop(old, None)
        if quota is not None:
            self.quotas.allowances[atespace] = Allowance(atespace, quota, self._lead.policy.queue_limit)
            for worker in self.workers.values():
                for activation in worker.activations:
                    if activation.entry.actor.atespace == atespace:
                        activation.changed()
        self.replan(even_if_nobody_waits=True)

    def lacks_quota(self, entry: Entry) -> bool:
        """Whether the actor waits for its atespace's quota, or would have to if it were woken now."""
        if entry.activation or not (allowance := self.quotas.limiting(entry.actor.atespace)):
            return False
        if entry.waking is not None:
            return entry.ticket in allowance.held
        self.occupancy.refresh()
        return bool(allowance.held) or not allowance.has_room(entry.actor)

    def _apply_quotas(self) -> None:
        """Queue the tickets whose atespaces have room, and evict from those that need it."""
        overdue_from = self._lead.wall() - self._lead.policy.timer_wake_interval
        for allowance in list(self.quotas.changed):
            for ticket in allowance.admit():
                self._queue(ticket)
            self._evict(allowance.victims(overdue_from), "quota")
            self.quotas.review(allowance)
            self.quotas.changed.pop(allowance, None)

    # Activations

    def take_free(self, entry: Entry) -> Activation | None:
        """Place an actor with no caller in free memory, unless other actors are queued."""
        if self.queue:
            return None
        self.occupancy.refresh()
        demand = Demand.of(entry.actor)
        room = self._rooms.free(demand, background=True, keep_reserve=True)
        return self._place(entry, room, demand) if room else None

    def adopt(self, entry: Entry, worker_id: str) -> None:
        """Count an actor that an earlier leader placed."""
        worker = self.workers.get(worker_id) or self.occupancy.lost_worker(worker_id)
        entry.activation = self._occupy(entry, worker, Demand.of(entry.actor))
        entry.activation.epoch, entry.activation.placed_at = entry.actor.epoch, -math.inf

    def _place(self, entry: Entry, room: Room[Activation], demand: Demand) -> Activation:
        activation = self._occupy(entry, self.workers[room.worker.id], demand)
        activation.starting, activation.background = True, not entry.awaited
        return activation

    def _occupy(self, entry: Entry, worker: Worker, demand: Demand) -> Activation:
        now = self._lead.now()
        activation = Activation(entry, worker, demand.charge(worker.info), placed_at=now, wanted_at=now)
        activation.unsaved_since = now
        worker.activations[activation] = None
        activation.changed()
        return activation

    def resize(self, activation: Activation, memory: int) -> None:
        """Take in a measurement. One from the middle of a start does not yet show all that is needed."""
        grew = memory > activation.memory
        if grew or not activation.starting:
            activation.memory = memory
        activation.changed()
        self.replan(even_if_nobody_waits=grew)

    def vacate(self, activation: Activation) -> None:
        activation.stop_serving()
        activation.worker.activations.pop(activation, None)
        if activation.entry.activation is activation:
            activation.entry.activation = None
        self.replan()
        if not self.queue:
            self.on_vacancy()

    # Planning

    def replan(self, *, even_if_nobody_waits: bool = False) -> None:
        if not self._planned and (self.queue or self.quotas.waiting or even_if_nobody_waits):
            self._planned = True
            loop = asyncio.get_running_loop()
            # A round looks at each ticket, so the more there are, the longer it lets changes gather.
            if pause := self._lead.batch_delay * min(len(self.queue).bit_length() // 2, _MOST_DELAYS):
                loop.call_later(pause, self._plan)
            else:
                loop.call_soon(self._plan)

    def _plan(self) -> None:
        self._planned = False
        if self._retry is not None:
            self._retry.cancel()
        if not self._lead.leading:
            return
        self.occupancy.refresh()
        self._relieve_overfull()
        if self.quotas.changed:
            self._apply_quotas()
        try:
            placed = self._place_queued()
        finally:
            self._rooms.end_round()
        for ticket, activation in placed:
            self.queue.serve(ticket)
            self.quotas.release(ticket)
            ticket.entry.ticket = None
            ticket.served.set_result(activation)
            if not self.queue:
                self._keep_reserve(activation.worker)
        if (self.queue or self.quotas.waiting) and (soonest := self.occupancy.next_review()) < math.inf:
            pause = max(soonest - self._lead.now(), _LEAST_PAUSE)
            self._retry = asyncio.get_running_loop().call_later(pause, self._plan)

    def _place_queued(self) -> list[tuple[Ticket, Activation]]:
        """Give free room to the first in the queue, and start just enough evictions for the next."""
        placed: list[tuple[Ticket, Activation]] = []
        passed, promises_left = 0, self.occupancy.slots + self.occupancy.slow_leaving
        # For each kind of ticket, the least memory that was not free, and that could not be had at all.
        # Room only shrinks during a round, so a ticket that needs as much need not look.
        not_free: dict[tuple[object, ...], int] = {}
        hopeless: dict[tuple[object, ...], int] = {}
        for ticket in self.queue:
            if passed >= _LOOKAHEAD or (promises_left <= 0 and not self._rooms.any_startable()):
                break
            # Recovery and timers are paced, so that a caller never finds a worker swamped by them.
            demand, background = ticket.demand, not ticket.entry.awaited
            kind = demand.needs, demand.worker, demand.memory, background
            size = demand.measured_memory or demand.memory
            if size < not_free.get(kind, math.inf):
                if room := self._rooms.free(demand, background=background):
                    placed.append((ticket, self._place(ticket.entry, room, demand)))
                    self.occupancy.refresh()
                    continue
                not_free[kind] = size
            if promises_left > 0 and size < hopeless.get(kind, math.inf):
                if self._make_room(ticket, background):
                    promises_left -= not background
                    continue
                hopeless[kind] = size
            passed += 1
        return placed

    def _make_room(self, ticket: Ticket, background: bool) -> bool:
        """Set aside room that is coming, or evict for it. Says whether enough is on its way."""
        rooms, demand = self._rooms, ticket.demand
        if room := rooms.coming(demand, ticket.promised):
            if not room.may_promise(background):
                return False
        elif choice := rooms.to_make(demand, self._lead.now(), background=background):
            room, victims = choice
            if room.coming_memory < demand.charge(room.worker):
                self._short_of_memory[self.workers[room.worker.id]] = (
                    self._lead.now() + _SHORT_OF_MEMORY_SECONDS
                )
            self._evict(victims, "evicted")
        else:
            if room := rooms.to_await(demand, background=background):
                # Those in use leave at their first idle moment: they may never all be idle at once.
                now = self._lead.now()
                idle = (victim for _, victim in room.in_eviction_order(now))
                self._evict([each for each in idle if now - each.wanted_at < NEWCOMER_SECONDS], "evicted")
                rooms.promise(room, demand, background=background, close=True)
            return False
        rooms.promise(room, demand, background=background)
        ticket.promised = room
        return True

    def _evict(self, victims: list[Activation], why: str) -> None:
        for victim in victims:
            self._begin_eviction(victim, why)
        self.occupancy.refresh()

    # Evictions that no actor waits for

    def free_memory(self) -> None:
        """Evict from the workers that are over their memory or short of their reserve, and for quotas."""
        self.occupancy.refresh()
        self._relieve_overfull()
        self.quotas.changed |= self.quotas.waiting  # A timer wake may have become overdue.
        if self.quotas.changed:
            self.replan(even_if_nobody_waits=True)
        for worker in list(self.occupancy.below_reserve):
            self._keep_reserve(worker)

    def next_victims(self) -> Iterator[Activation]:
        """Who would be evicted next from quiet workers that are short of memory and keep no reserve.

        Of many such workers, each call takes the next few in turn.
        """
        self.occupancy.refresh()
        now = self._lead.now()
        for worker in list(itertools.islice(self._short_of_memory, _WORKERS_AT_ONCE)):
            room, until = worker.room, self._short_of_memory.pop(worker)
            if worker.lost or now >= until:
                continue
            self._short_of_memory[worker] = until
            if room.open and not (self.queue or room.reserve() or room.load.starts or room.load.leaving):
                yield from [victim for _, victim in itertools.islice(room.idle.victims(now), 1)]

    def _relieve_overfull(self) -> None:
        for worker in list(self.occupancy.overfull):
            room = worker.room
            _, victims = room.victims(0, room.coming_places, self._lead.now())
            self._evict(victims[: room.load.activations - room.load.leaving - 1], "memory")

    def _keep_reserve(self, worker: Worker) -> None:
        now = self._lead.now()
        while worker in self.occupancy.below_reserve and worker.room.background_evictions > 0:
            if (victim := self._dispensable(worker.room, now)) is None:
                return
            self._evict([victim], "memory")

    def _dispensable(self, room: Room[Activation], now: float) -> Activation | None:
        """A resident that has been idle a while, and that no timer wake would bring straight back."""
        lowest: dict[str, int] = {}  # The lowest priority in each atespace, which must leave first.
        for _, activation in itertools.islice(room.idle.victims(now), _RESERVE_LOOKAHEAD):
            actor = activation.entry.actor
            if (
                actor.priority == lowest.setdefault(actor.atespace, actor.priority)
                and now - activation.wanted_at >= self._lead.policy.reserve_after
                and (not actor.needs_timer_wakes or now < (activation.idle_until or now))
            ):
                return activation
        return None
