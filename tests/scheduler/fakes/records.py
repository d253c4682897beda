"""Records in memory, and a connection to them that can be slow, cut or lossy."""

import asyncio
from collections import Counter
from functools import partial

from scheduler import State, Unavailable
from scheduler.errors import Deposed
from scheduler.records.protocol import Outcome, Refusal, Registration, Term
from tests.scheduler.fakes.clock import now


class MemoryRecords:
    def __init__(self):
        self.actors = {}
        self.names = {}
        self.references = Counter()
        self.released_ids = {}
        self.holders = {}
        self.workers = {}
        self.revoked = set()
        self.term = Term(0, "")
        self.lease = (None, 0.0)
        self.batch = (0, [])
        self.on_change = lambda term, before, after: None

    def fence(self, term):
        if term.token != self.term.token:
            raise Deposed("this server no longer leads the cluster")

    async def acquire(self, token, address, seconds):
        if token != self.term.token:
            if await self.leader() is not None:
                return None
            self.term, self.batch = Term(self.term.number + 1, token), (0, [])
        self.lease = (address, now() + seconds)
        return self.term

    async def extend(self, term, address, seconds):
        self.fence(term)
        self.lease = (address, now() + seconds)

    async def resign(self, term):
        self.fence(term)
        self.term, self.lease = Term(term.number, ""), (None, 0.0)

    async def leader(self):
        return self.lease[0] if now() < self.lease[1] else None

    async def write(self, term, sequence, changes):
        self.fence(term)
        if sequence > self.batch[0]:
            self.batch = (sequence, [self._refusal(c) or self._apply(term, c) for c in changes])
        return self.batch[1]

    def is_stale(self, id, expected):
        found = self.actors.get(id)
        return (found and (found.epoch, found.revision)) != (expected and (expected.epoch, expected.revision))

    def _refusal(self, change):
        for before, after in change.actors:
            if self.is_stale((before or after).id, before):
                return Outcome(Refusal.STALE, (before or after).id)
            if before is None and (after.atespace, after.name) in self.names:
                return Outcome(Refusal.NAME_TAKEN, str(after))
        rising = [snapshot for snapshot, delta in change.reference_deltas().items() if delta > 0]
        for snapshot in [*rising, change.pin and change.pin[1]]:
            if snapshot not in (None, change.minted) and snapshot not in self.references:
                return Outcome(Refusal.UNREFERENCED, snapshot)
        return None

    def _apply(self, term, change):
        for before, after in change.actors:
            self.on_change(term, self.actors.get((before or after).id), after)
            if after is None:
                del self.actors[before.id], self.names[before.atespace, before.name]
            else:
                self.actors[after.id], self.names[after.atespace, after.name] = after, after.id
        for snapshot, delta in change.reference_deltas().items():
            self._refer(snapshot, delta)
        if change.pin:
            holder, snapshot = change.pin
            old = self.holders.pop(holder, None)
            if snapshot:
                self.holders[holder] = snapshot
                self._refer(snapshot, 1)
            if old:
                self._refer(old, -1)
        only = change.actors[0][1] if len(change.actors) == 1 else None
        return Outcome(
            references=self.references[only.snapshot] if only and only.state is State.RESUMING else 0
        )

    def _refer(self, snapshot, delta):
        self.references[snapshot] += delta
        if self.references[snapshot] <= 0:
            del self.references[snapshot]
            self.released_ids[snapshot] = None

    async def load(self, ids):
        return [self.actors[id] for id in ids if id in self.actors]

    async def find(self, atespace, name):
        return self.names.get((atespace, name))

    async def page(self, atespace, label, after, limit):
        return [
            (*key, id)
            for key, id in sorted(self.names.items())
            if atespace in (None, key[0])
            and (label is None or label in self.actors[id].labels.items())
            and (after is None or key > after)
        ][:limit]

    async def count(self):
        return len(self.actors)

    async def active(self):
        return sorted(id for id, actor in self.actors.items() if actor.state is not State.SUSPENDED)

    async def earliest(self, timer, limit):
        times = sorted((at, id) for id, actor in self.actors.items() if (at := timer.of(actor)) is not None)
        return [(id, at) for at, id in times[:limit]]

    async def pins(self):
        return dict(self.holders)

    async def referenced(self, snapshots):
        return set(snapshots) & self.references.keys()

    async def released(self, limit):
        return list(self.released_ids)[:limit]

    async def acknowledge_released(self, snapshots):
        for snapshot in snapshots:
            self.released_ids.pop(snapshot, None)

    async def registrations(self):
        return [self.workers[id] for id in sorted(self.workers)]

    async def mark_draining(self, term, worker):
        self._amend(term, worker, draining=True)

    async def block_renewals(self, term, worker):
        self._amend(term, worker, beat=0)

    def _amend(self, term, worker, **fields):
        self.fence(term)
        if worker in self.workers:
            self.workers[worker] = self.workers[worker]._replace(**fields)

    async def revoke(self, term, worker, beat):
        self.fence(term)
        if beat is not None and beat != (self.workers[worker].beat if worker in self.workers else 0):
            return False
        self.workers.pop(worker, None)
        self.revoked.add(worker)
        return True


class MemoryLease:
    def __init__(self, records, info, duration):
        self.records, self.info, self.duration, self.period = records, info, duration, duration / 8

    async def register(self):
        self.records.workers.setdefault(self.info.id, Registration(self.info, self.duration, 1, False))

    async def renew(self):
        found = self.records.workers.get(self.info.id)
        if found is None or not found.beat:
            return False
        self.records.workers[self.info.id] = found._replace(beat=found.beat + 1)
        return True


class Connection:
    """One server's way to the records."""

    def __init__(self, world):
        self.world = world
        self.cut_until = 0.0
        self.calls = Counter()

    def __getattr__(self, name):
        return partial(self.call, getattr(self.world.records, name))

    async def call(self, method, *args):
        self.calls[method.__name__] += 1
        await self._travel()
        answer = await method(*args)
        await self._travel()
        return answer

    async def _travel(self):
        world = self.world
        await asyncio.sleep(world.random.uniform(0.0001, 0.001))
        if now() < max(self.cut_until, world.redis_down_until) or world.loses_message():
            raise Unavailable("Redis is unavailable: connection lost")
