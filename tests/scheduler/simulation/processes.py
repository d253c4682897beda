"""A leader's term and a proxy, built from the real parts, in a world with a simulated network and Redis."""

import asyncio
import contextlib
import itertools
import sys
from collections import defaultdict
from random import Random
from types import SimpleNamespace
from unittest import mock

from scheduler import Scheduler
from substrate.control.auth.guard import Guard
from substrate.control.peers import hub, peer
from substrate.control.peers.hub import PeerHub
from substrate.control.peers.ledger import LedgerService, RemoteLedger
from substrate.control.peers.presence import Heartbeat, Presence
from substrate.control.peers.tokens import TokenFollower, share_tokens
from substrate.control.workers.python_calls import PythonCalls
from substrate.proxy.outbound import ledger
from substrate.system.background import Background
from tests.scheduler.fakes.clock import now, wall
from tests.scheduler.fakes.keys import FakeRedis, FakeUsageStore, MemoryKeys
from tests.scheduler.fakes.network import HOST, Network, Process
from tests.scheduler.fakes.peered_worker import KEY, PeeredWorker
from tests.scheduler.fakes.world import FakeFleet, World

READ_THE_CLOCK = ("substrate.control.peers.", "substrate.net.", "substrate.worker.peers")


class PeeredWorld(World):
    worker_class = PeeredWorker

    def __init__(self, *args, **policy):
        super().__init__(*args, **policy)
        self.network, self.keys, self.terms = Network(self.random), MemoryKeys(), {}
        self.streams = defaultdict(dict)  # Each actor's, as saved in each epoch.
        self.lost_at = {}  # When each actor last lost a sandbox, or its worker's lease.
        self.on_number = None

    def new_scheduler(self, connection):
        term = Term(self, connection)
        self.terms[term.scheduler] = term
        return term.scheduler

    async def holders(self, actor_id):
        return await self.terms[self.scheduler].hub.holders(actor_id)

    def take_over_loop(self):
        loop = asyncio.get_running_loop()
        task, future = (self._ordered(kind) for kind in (asyncio.Task, asyncio.Future))
        loop.set_task_factory(lambda loop, work, **options: task(work, loop=loop, **options))
        loop.create_future = lambda: future(loop=loop)
        self.network.install()

    def _ordered(self, kind):
        """Sets of these have the same order in each run, so that a seed replays."""
        serials = itertools.count()

        class Ordered(kind):
            def __init__(self, *args, **options):
                self.serial = next(serials)
                super().__init__(*args, **options)

            def __hash__(self):
                return self.serial

        return Ordered

    @contextlib.contextmanager
    def patches(self):
        clock = SimpleNamespace(monotonic=now, time=wall)
        with contextlib.ExitStack() as patches:
            for name, module in list(sys.modules.items()):
                if name.startswith(READ_THE_CLOCK) and hasattr(module, "time"):
                    patches.enter_context(mock.patch.object(module, "time", clock))
            patches.enter_context(mock.patch.object(hub, "Rpc", self._ordered(hub.Rpc)))
            patches.enter_context(mock.patch.object(peer, "RedisRecords", lambda redis: redis.records))
            patches.enter_context(mock.patch.object(ledger, "UsageStore", FakeUsageStore))
            yield


class Term:
    def __init__(self, world, connection):
        self._world, redis, random = world, FakeRedis(world, connection), Random(world.random.random())
        self.scheduler = Scheduler(
            connection,
            FakeFleet(world),
            world.policy,
            self,
            wall_clock=wall,
            random=random,
            on_write=lambda actor: self.hub.on_write(actor),
        )
        self.hub, self.process = PeerHub(KEY, redis, self.scheduler), Process()
        self.tokens, self._ledger = Guard("admin", redis).tokens, ledger.Ledger(redis)
        self._presence = Presence(self.hub)
        self._background = LedgerService(self.hub, self._presence, self._ledger).background
        share_tokens(self.hub, self.tokens)
        self.serves = False

    def event(self, event):
        self._world.event(event)
        self.hub.on_event(event)

    async def run(self):
        try:
            await self._ledger.take_over()
            await self.tokens.load()
            await self.hub.start(HOST)
            for loop in (self._presence.run, self._ledger.keep_saving):
                self._background.keep_running(loop)
            self.serves = True
            await self.scheduler.deposed()
        finally:
            self.serves = False
            await self.scheduler.stop()
            await self.hub.stop()
            await self._background.cancel()


class Proxy:
    def __init__(self, world, name):
        self.redis, self.process, self.background = FakeRedis(world), Process(), Background()
        self.peer = peer.Peer(name, KEY, self.redis, PythonCalls(enabled=False))
        self.guard, self._heartbeat = Guard("admin", self.redis), Heartbeat(name, self.peer.leader)
        TokenFollower(self.peer.leader, self.guard)
        self.ledger = RemoteLedger(self._heartbeat.owner, self.peer.leader)
        self.serves = False

    async def start(self):
        await self.peer.listing.add()
        await self.guard.tokens.load()
        for loop in (self._heartbeat.run, self.ledger.keep_saving):
            self.background.keep_running(loop)
        self.peer.start()
        self.serves = True

    async def kill(self):
        self.serves, self.redis.records.cut_until = False, now() + 1e9
        self.process.kill()
        await self.background.cancel()
        await self.peer.stop()
