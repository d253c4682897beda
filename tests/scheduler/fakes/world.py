"""A cluster's surroundings: simulated workers, the links to them, the records and a store."""

import asyncio
from collections import Counter
from random import Random

from scheduler import Busy, Failed, Gone, NewActor, Policy, Scheduler, State, Unreachable, WorkerInfo
from tests.scheduler.fakes.clock import now, wall
from tests.scheduler.fakes.records import Connection, MemoryRecords
from tests.scheduler.fakes.worker import FakeWorker

MIB = 1 << 20
SLOTS = 4


class FakeFleet:
    """Calls reach a worker in order, and go on there whatever becomes of the caller."""

    def __init__(self, world):
        self.world = world

    def __getattr__(self, name):
        async def call(subject, *args):
            world = self.world
            activation_id = getattr(subject, "activation_id", subject)
            worker = world.workers[getattr(activation_id, "worker", activation_id)]
            world.calls[name] += 1
            if worker.dead or now() < worker.deaf_until or world.loses_message():
                await asyncio.sleep(0.001)
                raise Unreachable("connection refused")
            delivery = world.spawn(self._deliver(worker, name, subject, *args))
            if world.loses_message():
                await asyncio.sleep(world.random.uniform(0.002, 0.1))
                raise Unreachable("connection lost")
            answer = await asyncio.shield(delivery)
            if isinstance(answer, Exception):
                raise answer
            return answer

        return call

    async def _deliver(self, worker, name, *args):
        async with worker.inbox:
            await asyncio.sleep(0.0005)
            await worker.unstalled()
        try:
            answer = None if worker.dead else await getattr(worker, name)(*args)
        except (Busy, Failed, Gone) as error:
            answer = error
        await worker.unstalled()
        return Unreachable("the worker died") if worker.dead else answer


class World:
    worker_class = FakeWorker

    def __init__(self, seed=0, **policy):
        self.random = Random(seed)
        self.policy = Policy(**policy)
        self.records = MemoryRecords()
        self.workers = {}
        self.store, self.ever_stored = {}, {}
        self.redis_down_until = self.store_down_until = self.message_loss = 0.0
        self.start_seconds = self.save_seconds = 0.05
        self.machine = None  # With one, those are seconds of its CPU.
        self.saves = []
        self.steps = Counter()  # Those that the workers' table took.
        self.sandbox_memory = 10 * MIB
        self.ram_needs = frozenset()
        self.calls, self.launches, self.events, self.violations = Counter(), [], [], []
        self.on_release = lambda worker, box: None
        self.scheduler = self.connection = None
        self._tasks = set()

    def require(self, condition, message):
        if not condition:
            self.violations.append(f"at {now():.3f}: {message}")

    def loses_message(self):
        return self.message_loss > 0 and self.random.random() < self.message_loss

    def spawn(self, work):
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def event(self, event):
        self.events.append(event)

    def happened(self, kind):
        return [event for event in self.events if event.kind == kind]

    def add_worker(self, name, max_residents=2, memory=1024 * MIB, node=None, offers=(), slots=None):
        id, slots = f"{name}.{len(self.workers)}", slots or min(max_residents, SLOTS)
        info = WorkerInfo(
            id, name, node or name, 1, "", slots, memory, frozenset(offers), max_residents=max_residents
        )
        worker = self.workers[info.id] = self.worker_class(self, info)
        self.spawn(worker.keep_lease())
        self.spawn(worker.keep_ticking())
        return worker

    def new_scheduler(self, connection):
        random = Random(self.random.random())
        return Scheduler(connection, FakeFleet(self), self.policy, self, wall_clock=wall, random=random)

    async def lead(self):
        self.connection = Connection(self)
        self.scheduler = self.new_scheduler(self.connection)
        await self.scheduler.start("here")
        return self.scheduler

    async def create(self, name, spec=b"server", atespace="default", memory=10 * MIB, **more):
        return (await self.scheduler.create(NewActor(atespace, name, spec, memory, **more))).id

    def sandbox(self, id):
        boxes = [b for w in self.workers.values() for a, b in w.sandboxes.items() if a.actor == id]
        return max(boxes, key=lambda box: box.launch.activation_id.epoch, default=None)

    def state(self, id):
        return self.records.actors[id].state

    async def write(self, id, *values, timeout=60):
        """Append to the actor's history as a request would, and return all of it."""
        async with self.scheduler.acquire(id, timeout=timeout) as grant:
            if (box := await self.workers[grant.activation_id.worker].deliver(grant.activation_id)) is None:
                raise Gone("its sandbox has ended")
            box.write(*values)
            return box.history

    async def until(self, id, state: State, within):
        async with asyncio.timeout(within):
            while self.state(id) is not state:
                await asyncio.sleep(0.005)


async def cluster(*max_residents, **policy):
    """A world with one worker for each limit on residents, named w0, w1 and so on, and its leader."""
    world = World(**policy)
    for number, count in enumerate(max_residents):
        world.add_worker(f"w{number}", count)
    return world, await world.lead()
