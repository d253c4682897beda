"""The leader's in-memory table of actors. Every change to an actor's record is written through it."""

from __future__ import annotations

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from scheduler import lifecycle
from scheduler.actor import Actor, State
from scheduler.errors import Deposed, NotFound
from scheduler.fleet import ActivationId
from scheduler.leader.leadership import Leadership
from scheduler.leader.state import Activation, Entry
from scheduler.leader.stored_quotas import StoredQuotas
from scheduler.records.protocol import Change, Outcome
from scheduler.views import Event

T = TypeVar("T")


class ActorTable:
    def __init__(
        self, leadership: Leadership, on_write: Callable[[Actor], None], on_operation_end: Callable[[], None]
    ) -> None:
        self._lead = leadership
        self.quotas = StoredQuotas(leadership)
        self.entries: dict[str, Entry] = {}
        self.states: Counter[State] = Counter()
        self._on_write, self._on_operation_end = on_write, on_operation_end
        self._ids: dict[tuple[str, str], str] = {}
        self._recent: OrderedDict[str, None] = OrderedDict()  # May be dropped unless they are in use.
        self._loading: dict[str, asyncio.Task[set[str]]] = {}
        self._unsent: tuple[list[str], asyncio.Task[set[str]]] | None = None  # A read that others may join.

    async def lookup(self, atespace: str, name: str) -> str:
        id = self._ids.get((atespace, name))
        if id is None and (atespace + name).isprintable():
            await self._lead.gather()
            id = await self._lead.records.find(atespace, name)
        if id is None:
            raise NotFound(f"actor {atespace}/{name} does not exist")
        return id

    async def entry(self, id: str) -> Entry:
        """The actor's entry, loaded if need be. Unless an operation uses it, any await may drop it."""
        self._lead.require_leading()
        while (entry := self.entries.get(id)) is None:
            # One read at a time, or a slow one could bring back a record that has since changed.
            if id not in self._loading:
                # A batch is small beside the recent actors, or it would push its own first ones out.
                if self._unsent is None or len(self._unsent[0]) >= self._lead.policy.recent_actors // 8:
                    ids: list[str] = []
                    self._unsent = ids, self._lead.spawn(self._load(ids))
                self._unsent[0].append(id)
                self._loading[id] = self._unsent[1]
            if id not in await self._lead.result(self._loading[id]):
                raise NotFound(f"the actor with id {id} does not exist")
        if id in self._recent:
            self._recent.move_to_end(id)
        return entry

    async def _load(self, ids: list[str]) -> set[str]:
        """Read the records that were asked for together, in one round trip. Returns the ids that exist."""
        try:
            await self._lead.gather()
            self._unsent = None
            found = await self._lead.records.load(ids)
        finally:
            for id in ids:
                del self._loading[id]
        for actor in found:
            if actor.state is not State.SUSPENDED:  # Ours are all in memory, so a successor woke it.
                raise Deposed(f"the record of actor {actor} changed behind this server's back")
            self.admit(actor)
        return {actor.id for actor in found}

    def admit(self, actor: Actor) -> Entry:
        entry = self.entries[actor.id] = Entry(actor)
        self._ids[actor.atespace, actor.name] = actor.id
        self.mark_recent(entry)
        return entry

    def mark_recent(self, entry: Entry) -> None:
        """Add the actor to the recent ones, and drop the oldest of those from memory unless it is in use."""
        if entry.removed:
            return
        limit = max(self._lead.policy.recent_actors, 1)
        while len(self._recent) >= limit and entry.actor.id not in self._recent:
            oldest = self.entries[self._recent.popitem(last=False)[0]]
            if not (oldest.operations or oldest.activation or oldest.waking or oldest.waiters):
                self._forget(oldest.actor)
        self._recent[entry.actor.id] = None

    def _forget(self, actor: Actor) -> None:
        del self.entries[actor.id]
        self._recent.pop(actor.id, None)
        if self._ids.get((actor.atespace, actor.name)) == actor.id:
            del self._ids[actor.atespace, actor.name]

    def activation_of(self, activation_id: ActivationId) -> Activation | None:
        """The activation with this id, unless it is over."""
        entry = self.entries.get(activation_id.actor)
        activation = entry.activation if entry else None
        return activation if activation and activation.activation_id == activation_id else None

    def operate(self, entry: Entry, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Spawn `work`, and keep the actor in memory and safe from eviction until it ends."""

        def ended(_: object) -> None:
            entry.operations -= 1
            entry.changed()
            self.mark_recent(entry)
            self._on_operation_end()

        entry.operations += 1
        entry.changed()
        task = self._lead.spawn(work, entry.actor.id)
        task.add_done_callback(ended)
        return task

    async def insert(self, actors: Sequence[Actor]) -> None:
        async with self.quotas.reserving(actors):
            await self._lead.write(Change([(None, actor) for actor in actors]))
        self.states[State.SUSPENDED] += len(actors)
        for actor in actors:
            self.quotas.on_write(None, actor)
            self._on_write(actor)
            self._lead.emit(Event("created", actor))

    async def apply(self, entry: Entry, *steps: lifecycle.Step) -> Outcome:
        """Apply lifecycle steps to the record, in one write. Memory never runs ahead of Redis."""
        async with entry.writing:
            before = after = entry.actor
            now = self._lead.wall()
            for step in steps:
                after = lifecycle.step(after, step, now)
            if after == before:
                return Outcome()
            after = replace(after, revision=before.revision + 1)
            minted = after.pending if before.pending is None else None
            outcome = await self._lead.write(Change([(before, after)], minted=minted))
            entry.actor = after
            entry.changed()
            self.states[before.state] -= 1
            self.states[after.state] += 1
            self.quotas.on_write(before, after)
            self._on_write(after)
            return outcome

    async def remove(self, entry: Entry) -> None:
        async with entry.writing:
            await self._lead.write(Change([(entry.actor, None)]))
            entry.removed = True
            self.quotas.on_write(entry.actor, None)
            self.states[entry.actor.state] -= 1
            self._forget(entry.actor)
