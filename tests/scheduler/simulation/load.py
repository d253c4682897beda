"""One seed of heavy load on two cores: hundreds of actors with unsaved work, a killed worker, and a shutdown.

Saves, restores and lease renewals all compete for the machine's CPU. Nothing else goes wrong, so any other
loss is the cluster's own doing.
"""

import asyncio
import contextlib

from scheduler import Gone, SchedulerError
from tests.scheduler.fakes import clock
from tests.scheduler.fakes.clock import now
from tests.scheduler.fakes.machine import Machine
from tests.scheduler.fakes.world import MIB, World

RESIDENTS, CALLERS = 200, 4
TRAFFIC_SECONDS = 100  # Before the kill, and again after it.
SLOWEST_CALL_SECONDS = 15
LATEST_SAVE_SECONDS = 5  # Past the interval, for a save that began in time to be committed.


class Load:
    def __init__(self, seed):
        self.world = world = World(seed)
        world.machine, world.start_seconds, world.save_seconds = Machine(cores=2), 0.2, 0.25
        self.written = {}
        self.story = []
        self.oldest_unsaved = 0.0

    def tell(self, text):
        self.story.append(
            f"{now():8.3f} {text}; the run queue reached {self.world.machine.longest_run_queue}, "
            f"and unsaved work {self.oldest_unsaved:.0f} s"
        )

    def add_worker(self, name):
        return self.world.add_worker(name, RESIDENTS, memory=2 * RESIDENTS * 10 * MIB, node="node")

    async def write(self, id):
        began = now()
        with contextlib.suppress(SchedulerError, Gone):  # Gone: its worker has just died.
            self.written[id] = await self.world.write(id, began)
        self.world.require(now() - began < SLOWEST_CALL_SECONDS, f"a call took {now() - began:.0f} s")

    async def call(self, ids):
        while True:
            await self.write(self.world.random.choice(ids))
            await asyncio.sleep(0.5)

    async def watch_unsaved_work(self):
        """The bound on lost work, judged by what the store holds and not by what the workers believe."""
        world = self.world
        bound = world.policy.checkpoint_every + LATEST_SAVE_SECONDS
        while True:
            await asyncio.sleep(1)
            for worker in world.workers.values():
                for id, box in worker.sandboxes.items():
                    stored = world.store.get(world.records.actors[id.actor].snapshot, ())
                    age = now() - box.written_at.get(len(stored), now())
                    world.require(age <= bound, f"{box.launch.name} has had unsaved work for {age:.0f} s")
                    self.oldest_unsaved = max(self.oldest_unsaved, age)

    def require_only_lost(self, killed, lost):
        world = self.world
        world.require(
            set(world.records.revoked) <= killed, f"leases were lost: {sorted(world.records.revoked)}"
        )
        for actor in world.records.actors.values():
            wanted = int(actor.id in lost)
            world.require(actor.rollbacks == wanted, f"{actor} was rolled back {actor.rollbacks} times")

    def run(self):
        clock.run(self.play())

    async def play(self):
        world = self.world
        workers = [self.add_worker(name) for name in ("w0", "w1")]
        scheduler = await world.lead()
        world.spawn(self.watch_unsaved_work())
        ids = [await world.create(f"n{number}") for number in range(2 * RESIDENTS)]
        for id in ids:
            await self.write(id)
        for id in ids:  # So that they all fall due together.
            await scheduler.checkpoint(id, keep=False)
        for id in ids:
            await self.write(id)
        self.tell("all have unsaved work")
        callers = [world.spawn(self.call(ids)) for _ in range(CALLERS)]
        await asyncio.sleep(TRAFFIC_SECONDS)
        self.require_only_lost(set(), set())

        victim = world.random.choice(workers)
        lost = {activation_id.actor for activation_id in victim.sandboxes}
        victim.die()
        scheduler.worker_lost(victim.info.id)
        self.tell(f"FAULT killed {victim.info.id}")
        await asyncio.sleep(2)
        self.add_worker(victim.info.name)
        await asyncio.sleep(TRAFFIC_SECONDS)
        for caller in callers:
            caller.cancel()
        self.require_only_lost({victim.info.id}, lost)
        if world.violations:
            return

        for id in ids:
            await self.write(id)
        world.require(not await scheduler.park_all(), "the shutdown left actors running")
        self.tell("shut down")
        self.require_only_lost({victim.info.id}, lost)
        for worker in world.workers.values():
            world.require(worker.most_starting <= worker.info.slots, "more starts than slots were in flight")
        for id in ids:
            stored = world.store.get(world.records.actors[id].snapshot)
            world.require(stored == self.written[id], f"{id} was not stored whole")
