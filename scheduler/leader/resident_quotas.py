"""Holds each atespace to its quotas of resident actors and their memory. No I/O.

A ticket of such an atespace waits here, apart from the cluster's queue, until its atespace has room for it.
So it holds up no other atespace. Room is made as on a full worker: by evicting the atespace's idle actors.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from sortedcontainers import SortedList

from scheduler.actor import Actor
from scheduler.errors import QuotaExceeded
from scheduler.leader.accounting import Accounting
from scheduler.leader.state import Activation, Ticket
from scheduler.placement.queue import FairQueue
from scheduler.policy import Quota

_EVICTED_FOR = 8  # Tickets for which evictions may be under way at once.

_Rank = tuple[bool, int, float, int, Activation]


class _Counted(NamedTuple):
    memory: int
    leaving: bool
    rank: _Rank | None  # Its place among those that may be evicted.


class Allowance:
    """One atespace's quota, what its residents use of it, and the tickets that wait for it."""

    def __init__(self, atespace: str, quota: Quota, queue_limit: int) -> None:
        self.atespace, self.quota = atespace, quota
        self.held: FairQueue[Ticket] = FairQueue(queue_limit)
        self.admitted: dict[Ticket, int] = {}  # Those in the cluster's queue, with the memory set aside.
        self.memory = 0
        self._admitted_memory = self._leaving = self._leaving_memory = 0
        self._counted: dict[Activation, _Counted] = {}
        self._evictable: SortedList[_Rank] = SortedList()
        self._serials = itertools.count()

    @property
    def residents(self) -> int:
        return len(self._counted)

    @property
    def limits_residents(self) -> bool:
        return (self.quota.running, self.quota.memory) != (None, None)

    @property
    def needs_review(self) -> bool:
        return bool(self.held) or not self._within(self.residents, self.memory)

    def count(self, activation: Activation, accounting: Accounting) -> None:
        if old := self._counted.pop(activation, None):
            self._add(old, -1)
            if old.rank:
                self._evictable.remove(old.rank)
        if accounting.load.activations:
            rank, priority = None, activation.entry.actor.priority
            if accounting.idle or accounting.in_demand:
                rank = accounting.in_demand, priority, activation.wanted_at, next(self._serials), activation
                self._evictable.add(rank)
            new = self._counted[activation] = _Counted(activation.memory, activation.leaving, rank)
            self._add(new, 1)

    def _add(self, counted: _Counted, sign: int) -> None:
        self.memory += sign * counted.memory
        self._leaving += sign * counted.leaving
        self._leaving_memory += sign * counted.leaving * counted.memory

    def require_fit(self, actor: Actor) -> None:
        if self.quota.memory is not None and actor.memory > self.quota.memory:
            raise QuotaExceeded(
                f"{actor} asks for {actor.memory >> 20} MiB, and {self._memory_in_words()}", "memory"
            )

    def has_room(self, actor: Actor) -> bool:
        residents, memory = self.residents + len(self.admitted), self.memory + self._admitted_memory
        return self._within(residents + 1, memory + self._charge(actor))

    def admit(self) -> Iterator[Ticket]:
        """Take out the first tickets, for as long as there is room."""
        while (ticket := next(iter(self.held), None)) and self.has_room(ticket.entry.actor):
            self.held.serve(ticket)
            self.admitted[ticket] = self._charge(ticket.entry.actor)
            self._admitted_memory += self.admitted[ticket]
            yield ticket

    def release(self, ticket: Ticket) -> None:
        self._admitted_memory -= self.admitted.pop(ticket, 0)

    def victims(self, overdue_from: float) -> list[Activation]:
        """Who must leave for the first tickets. A timer wake evicts nobody until it is overdue."""
        wanted = wanted_memory = 0
        for ticket in itertools.islice(self.held, _EVICTED_FOR):
            actor = ticket.entry.actor
            if not ticket.timer_wake or (actor.timer_wake_from or 0) <= overdue_from:
                if not self._within(wanted + 1, wanted_memory + self._charge(actor)):
                    break
                wanted, wanted_memory = wanted + 1, wanted_memory + self._charge(actor)
        residents = self.residents - self._leaving + len(self.admitted) + wanted
        memory = self.memory - self._leaving_memory + self._admitted_memory + wanted_memory
        victims = []
        for *_, activation in itertools.islice(self._evictable, _EVICTED_FOR):
            # Evicting the last resident for its size would only bring it back.
            if self._within(residents, memory if residents > 1 else 0):
                break
            victims.append(activation)
            residents, memory = residents - 1, memory - self._counted[activation].memory
        return victims

    def why_waiting(self) -> str:
        running, residents = self.quota.running, self.residents + len(self.admitted)
        if running is not None and (residents >= running or self.quota.memory is None):
            quota = (
                f'atespace "{self.atespace}" has a quota of {running} running actors, and uses {residents}'
            )
        else:
            quota = self._memory_in_words()
        return f"{quota}, with {len(self.held)} waiting"

    def _memory_in_words(self) -> str:
        quota, used = (self.quota.memory or 0) >> 20, (self.memory + self._admitted_memory) >> 20
        return f'atespace "{self.atespace}" has a quota of {quota} MiB of memory, and uses {used} MiB'

    def _charge(self, actor: Actor) -> int:
        """An actor that has outgrown the quota counts for all of it, so that it can still run alone."""
        size = actor.measured_memory or actor.memory
        return size if self.quota.memory is None else max(min(size, self.quota.memory), 1)

    def _within(self, residents: int, memory: int) -> bool:
        running, most = self.quota.running, self.quota.memory
        return (running is None or residents <= running) and (most is None or memory <= most)


class ResidentQuotas:
    """The allowances of the atespaces that have a quota. Read them only after `Occupancy.refresh`."""

    def __init__(self) -> None:
        self.allowances: dict[str, Allowance] = {}
        self.waiting: dict[Allowance, None] = {}  # Those that hold tickets.
        self.changed: dict[Allowance, None] = {}  # Those that the next round of planning must look at.

    def limiting(self, atespace: str) -> Allowance | None:
        allowance = self.allowances.get(atespace)
        return allowance if allowance and allowance.limits_residents else None

    def holding(self, ticket: Ticket | None) -> Allowance | None:
        allowance = self.allowances.get(ticket.atespace) if ticket else None
        return allowance if allowance and ticket in allowance.held else None

    def count(self, activation: Activation, accounting: Accounting) -> None:
        if allowance := self.allowances.get(activation.entry.actor.atespace):
            allowance.count(activation, accounting)
            self.review(allowance)

    def release(self, ticket: Ticket) -> None:
        """Forget a ticket that has left the cluster's queue."""
        if allowance := self.allowances.get(ticket.atespace):
            allowance.release(ticket)
            self.review(allowance)

    def review(self, allowance: Allowance) -> None:
        if allowance.needs_review:
            self.changed[allowance] = None
        if allowance.held:
            self.waiting[allowance] = None
        else:
            self.waiting.pop(allowance, None)
