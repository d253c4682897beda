"""A peer's copies of actors' records. They are read from Redis, and the leader then sends each change."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable

import scheduler
from scheduler import Actor, Event, RedisRecords
from substrate.control.peers.leader_link import LeaderLink
from substrate.net.rpc import Rpc
from substrate.system.tally import Tally

MOST_RECORDS = 16_384  # Beside those of actors that the peer has a session with.
PAGE = 500
REDIS_SECONDS = 0.5  # Past this, the leader is asked: it knows the resident actors without Redis.


class RecordCache:
    def __init__(
        self,
        name: str,
        leader: LeaderLink,
        records: RedisRecords,
        is_in_use: Callable[[str], bool],
        on_record: Callable[[Actor], None],
        on_event: Callable[[Event], None],
    ) -> None:
        self._leader, self._records, self._is_in_use = leader, records, is_in_use
        self._on_record, self._on_event = on_record, on_event
        self._by_id: OrderedDict[str, Actor] = OrderedDict()  # The least recently used first.
        self._ids: dict[tuple[str, str], str] = {}
        self._loading: Tally[str] = Tally()
        leader.handlers |= {"record": self._changed, "event": self._happened}
        leader.on_link.insert(0, lambda rpc: rpc.notify("hello", name, list(self._by_id)))
        leader.on_no_leader.append(self._read_again)

    def peek(self, id: str) -> Actor | None:
        return self._by_id.get(id)

    async def get(self, atespace: str, name: str) -> Actor:
        if (id := self._ids.get((atespace, name))) is None and (atespace + name).isprintable():
            try:
                async with asyncio.timeout(REDIS_SECONDS):
                    id = await self._records.find(atespace, name)
            except (TimeoutError, scheduler.Unavailable):
                id = await self._leader.call("lookup", str, atespace, name)
        if not id:
            raise scheduler.NotFound(f"actor {atespace}/{name} does not exist")
        return await self.get_by_id(id)

    async def get_by_id(self, id: str) -> Actor:
        await self._leader.wait_for_contact()
        if id not in self._by_id:
            with self._loading.counting(id):
                try:
                    async with asyncio.timeout(REDIS_SECONDS):
                        found = await self._records.load([id])
                except (TimeoutError, scheduler.Unavailable):
                    found = await self._leader.call("get", list[Actor], id)
            if not found:
                raise scheduler.NotFound(f"the actor with id {id} does not exist")
            if id not in self._by_id:
                self._add(found[0])
        self._by_id.move_to_end(id)
        return self._by_id[id]

    async def _read_again(self) -> None:
        copies = list(self._by_id.values())
        for start in range(0, len(copies), PAGE):
            page = copies[start : start + PAGE]
            found = {actor.id: actor for actor in await self._records.load([each.id for each in page])}
            for copy in page:
                if self._by_id.get(copy.id) is not copy:  # A leader has told us meanwhile.
                    continue
                if copy.id in found:
                    self._changed(None, found[copy.id])
                else:
                    self._happened(None, copy.id, "deleted", "")

    def _add(self, actor: Actor) -> None:
        for _ in range(2 if len(self._by_id) >= MOST_RECORDS else 0):
            if self._is_in_use(oldest := next(iter(self._by_id))):
                self._by_id.move_to_end(oldest)
            else:
                self._forget(oldest)
        self._by_id[actor.id], self._ids[actor.atespace, actor.name] = actor, actor.id
        self._leader.notify("watch", [actor.id])

    def _forget(self, id: str) -> None:
        actor = self._by_id.pop(id)
        if self._ids.get((actor.atespace, actor.name)) == id:
            del self._ids[actor.atespace, actor.name]
        self._leader.notify("unwatch", [id])

    def _changed(self, _: Rpc | None, actor: Actor) -> None:
        if (known := self._by_id.get(actor.id)) and known != actor:
            self._by_id[actor.id] = actor
            self._on_record(actor)
        elif not known and actor.id in self._loading:  # What Redis is about to answer may be older.
            self._add(actor)

    def _happened(self, _: Rpc | None, id: str, kind: str, detail: str) -> None:
        if actor := self._by_id.get(id):
            if kind == "deleted":
                self._forget(id)
            self._on_event(Event(kind, actor, detail))
