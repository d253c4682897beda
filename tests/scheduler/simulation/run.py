"""One seed: two servers, three workers, some users, and faults; then calm, and an account of everything."""

import asyncio
import contextlib
import itertools
import logging
from collections import Counter
from dataclasses import dataclass

from scheduler import ActivationId, NewActor, SchedulerError, State
from substrate.worker import lifecycle
from tests.scheduler.fakes import clock
from tests.scheduler.fakes.clock import now, wall
from tests.scheduler.fakes.records import Connection
from tests.scheduler.fakes.world import MIB, World
from tests.scheduler.simulation.invariants import Invariants

STORM_SECONDS = 40


@dataclass
class Known:
    """What users have been told about an actor."""

    seen: tuple = ()
    rollbacks: int = 0
    durable: tuple = ()


class Simulation:
    world_class = World

    def __init__(self, seed):
        self.seed = seed
        self.world = self.world_class(
            seed,
            idle_timeout=6,
            checkpoint_every=4,
            timer_wake_interval=3,
            queue_limit=4,
            recent_actors=3,
            call_deadline=3,
            start_deadline=6,
            save_deadline=6,
            terminate_deadline=3,
            silence_limit=15,
        )
        self.random = self.world.random
        self.invariants = Invariants(self.world)
        self.servers = {}  # Schedulers, with their connections.
        self.schedulers = []  # Also those that are still starting.
        self.quotas = {}
        self.known = {}
        self.numbers = itertools.count()
        self.story = []
        self.outcomes = Counter()

    def tell(self, text):
        self.story.append(f"{now():8.3f} {text}")

    async def serve(self):
        while True:
            connection = Connection(self.world)
            scheduler = self.world.new_scheduler(connection)
            with contextlib.suppress(SchedulerError):
                self.schedulers.append(scheduler)
                await scheduler.start("somewhere", self.stored_quotas)
                self.servers[scheduler] = connection
                self.world.scheduler = scheduler
                self.tell(f"term {scheduler.term} leads")
                await self.lead(scheduler)
                del self.servers[scheduler]
            self.schedulers.remove(scheduler)
            await asyncio.sleep(self.random.uniform(0, 2))

    async def lead(self, scheduler):
        await scheduler.deposed()

    async def stored_quotas(self):
        return self.quotas

    async def supervise(self, name, max_residents):
        while True:
            worker = self.world.add_worker(name, max_residents, memory=35 * MIB)
            while not worker.dead:
                await asyncio.sleep(1)

    async def collect(self):
        while True:
            await asyncio.sleep(0.5)
            for snapshot in await self.world.records.released(100):
                self.invariants.dead_snapshots.add(snapshot)
                self.world.store.pop(snapshot, None)
                await self.world.records.acknowledge_released([snapshot])

    async def check_sums(self):
        while True:
            await asyncio.sleep(self.random.expovariate(5))
            for scheduler in self.servers:
                self.invariants.check_sums(scheduler)

    # Users

    async def use(self):
        actions = {
            self.request: 30, self.suspend: 6, self.checkpoint: 3, self.create: 4, self.fork: 1,
            self.delete: 1, self.rollback: 1, self.reboot: 1, self.move: 2, self.alarm: 2,
            self.wake_for_data: 2, self.impatient: 2, self.prioritize: 1, self.expect_idle: 1,
        }  # fmt: skip
        while True:
            await asyncio.sleep(self.random.expovariate(4))
            if not self.servers:
                continue
            ids = list(self.world.records.actors)
            action = self.random.choices(list(actions), list(actions.values()))[0] if ids else self.create
            id = self.random.choice(ids or [""])
            try:
                await action(self.random.choice(list(self.servers)), id)
                outcome = "ok"
            except SchedulerError as error:
                outcome = type(error).__name__
            self.outcomes[action.__name__, outcome] += 1
            self.tell(f"{action.__name__} {id}: {outcome}")

    async def create(self, scheduler, _):
        if len(self.world.records.actors) < 12:
            spec = self.random.choices([b"server", b"sleeper", b"broken"], [10, 3, 1])[0]
            ttl = self.random.choice([None, None, None, 15])
            await scheduler.create(
                NewActor(self.random.choice("ab"), f"n{next(self.numbers)}", spec, MIB, ttl=ttl)
            )

    async def request(self, scheduler, id):
        async with scheduler.acquire(id, timeout=5) as grant:
            await asyncio.sleep(self.random.choice([0, 0, 0.01, 0.3]))
            worker = self.world.workers[grant.activation_id.worker]
            try:
                async with asyncio.timeout(1):
                    box = await worker.deliver(grant.activation_id)
            except TimeoutError:
                return False
            if box is None or not worker.may_run:
                return False
            self.compare(id, box.history, grant.rollbacks)
            box.write(next(self.numbers))
            box.busy_until = now() + self.random.choice([0, 0, 0.2])
            self.known[id].seen = box.history
            return True

    def compare(self, id, history, rollbacks):
        known = self.known.setdefault(id, Known(history, rollbacks))
        if id not in self.invariants.discarding:
            self.world.require(
                history[: len(known.durable)] == known.durable, f"{id} lost an acknowledged save"
            )
            self.world.require(
                history == known.seen or rollbacks > known.rollbacks, f"{id} went back silently"
            )
        known.rollbacks = rollbacks

    async def acknowledged(self, id, save):
        """What was seen before a save that succeeds is durable, unless a rollback was reported."""
        known = self.known.get(id, Known())
        seen, rollbacks = known.seen, known.rollbacks
        await save
        actor = self.world.records.actors.get(id)
        if actor and actor.rollbacks == rollbacks and len(seen) > len(known.durable):
            known.durable = seen

    async def suspend(self, scheduler, id):
        await self.acknowledged(id, scheduler.suspend(id, explicit=self.random.random() < 0.5))

    async def checkpoint(self, scheduler, id):
        await self.acknowledged(id, scheduler.checkpoint(id, keep=self.random.random() < 0.7))

    async def fork(self, scheduler, id):
        if len(self.world.records.actors) < 14:
            await self.acknowledged(id, scheduler.fork(id, [f"n{next(self.numbers)}" for _ in range(2)]))

    def takes_option(self):
        """Half of the seeds use the plain calls alone."""
        return self.seed % 2 == 1 and self.random.random() < 0.5

    async def reboot(self, scheduler, id):
        await self.acknowledged(id, scheduler.reboot(id, b"server", pause=self.takes_option()))

    async def rollback(self, scheduler, id):
        if kept := self.world.records.actors[id].checkpoints:
            self.invariants.discarding.add(id)
            mark = self.random.choice(kept).snapshot
            await scheduler.rollback(id, mark, needs_timer_wakes=self.takes_option())

    async def delete(self, scheduler, id):
        await scheduler.delete(id)
        self.world.require(id not in self.world.records.actors, f"{id} outlived its deletion")

    async def move(self, scheduler, id):
        name = f"w{self.random.randrange(3)}"
        grant = await scheduler.resume(id, worker=name, timeout=5)
        self.world.require(grant.worker.name == name, f"{id} was resumed on the wrong worker")

    async def alarm(self, scheduler, id):
        await scheduler.set_alarm(id, wall() + self.random.uniform(0, 5))

    async def wake_for_data(self, scheduler, id):
        scheduler.wake_for_data(id)

    async def prioritize(self, scheduler, id):
        await scheduler.update(id, priority=self.random.randint(-1, 1))

    async def expect_idle(self, scheduler, id):
        scheduler.expect_idle(id, self.random.choice([0, 10]))

    async def impatient(self, scheduler, id):
        action = self.random.choice([self.request, self.suspend, self.move, self.fork])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.random.uniform(0, 0.1)):
                await action(scheduler, id)

    # Faults

    def choose_faults(self):
        faults = [
            self.kill_worker, self.stall_worker, self.deafen_worker, self.crash_sandbox,
            self.report_old_crash, self.grow_sandbox, self.lose_messages, self.stop_redis, self.fail_store,
            self.cut_off_leader, self.stop_leader, self.shut_down_and_relent, self.block_saves,
            self.lose_sandbox, self.squeeze_memory,
        ]  # fmt: skip
        return self.random.sample(faults, self.random.randint(2, len(faults)))

    async def misbehave(self):
        faults = self.choose_faults()
        while True:
            await asyncio.sleep(self.random.expovariate(0.5))
            # Most faults wait for a moment at which some actor is in between.
            for _ in range(self.random.choice([0, 50, 50])):
                if any(a.pending or a.state is State.RESUMING for a in self.world.records.actors.values()):
                    break
                await asyncio.sleep(0.01)
            fault = self.random.choice(faults)
            worker = self.random.choice([w for w in self.world.workers.values() if not w.dead] or [None])
            if worker is not None:
                self.tell(f"FAULT {fault.__name__} ({worker.info.id})")
                fault(worker, now() + self.random.choice([0.3, 2, 12]))

    def kill_worker(self, worker, _):
        worker.die()
        for scheduler in self.servers if self.random.random() < 0.5 else ():
            scheduler.worker_lost(worker.info.id)

    def stall_worker(self, worker, until):
        worker.stalled_until = until

    def deafen_worker(self, worker, until):
        worker.deaf_until = until + self.random.choice([0, 10])

    def crash_sandbox(self, worker, _):
        for activation_id in list(worker.sandboxes)[:1]:
            worker.remove(activation_id)
            for scheduler in self.servers if self.random.random() < 0.7 else ():
                scheduler.sandbox_lost(activation_id, "it crashed")

    def lose_sandbox(self, worker, _):
        """Unlike a crash, it goes through the worker's table, which keeps the sandbox until its release."""
        kind = self.random.choice([lifecycle.Lose, lifecycle.Kill, lifecycle.InterruptSave])
        boxes = sorted(worker.sandboxes.values(), key=lambda box: box.state.phase is lifecycle.Phase.RUNNING)
        for box in boxes[:1]:
            worker.apply(box, kind("it broke a limit"))

    def squeeze_memory(self, worker, until):
        worker.memory = self.random.choice([0, 15, 25]) * MIB
        asyncio.get_running_loop().call_at(until, setattr, worker, "memory", worker.info.memory)

    def report_old_crash(self, worker, _):
        for activation_id, scheduler in itertools.product(worker.sandboxes, self.servers):
            scheduler.sandbox_lost(
                ActivationId(activation_id.worker, activation_id.actor, activation_id.epoch - 1), "old"
            )

    def grow_sandbox(self, worker, _):
        for (activation_id, box), scheduler in zip(worker.sandboxes.items(), self.servers, strict=False):
            box.memory = 30 * MIB
            scheduler.report_memory(activation_id, box.memory)

    def block_saves(self, worker, until):
        for box in list(worker.sandboxes.values())[:1]:
            box.unsaveable = True
            asyncio.get_running_loop().call_at(until, setattr, box, "unsaveable", False)

    def lose_messages(self, *_):
        self.world.message_loss = self.random.choice([0, 0.02, 0.1])

    def stop_redis(self, _, until):
        self.world.redis_down_until = until

    def fail_store(self, _, until):
        self.world.store_down_until = until

    def cut_off_leader(self, _, until):
        for connection in self.servers.values():
            connection.cut_until = until

    def stop_leader(self, _, until):
        for scheduler, connection in self.servers.items():
            if self.random.random() < 0.5:
                connection.cut_until = until  # As if killed: the lease has to run out.
            self.world.spawn(scheduler.stop())

    def shut_down_and_relent(self, *_):
        async def relent(scheduler):
            with contextlib.suppress(SchedulerError):
                await scheduler.park_all()
            scheduler.reopen()

        for scheduler in self.servers:
            self.world.spawn(relent(scheduler))

    # The whole

    def run(self):
        clock.run(self.play())

    def storm(self):
        return [self.misbehave(), self.check_sums(), *(self.use() for _ in range(4))]

    async def play(self):
        world = self.world
        asyncio.get_running_loop().after_step = self.invariants.after_step
        for name, max_residents in (("w0", 1), ("w1", 2), ("w2", 8)):  # The last is limited by its memory.
            world.spawn(self.supervise(name, max_residents))
        for work in (self.serve(), self.serve(), self.collect()):
            world.spawn(work)
        storm = [world.spawn(work) for work in self.storm()]
        done, _ = await asyncio.wait(storm, timeout=STORM_SECONDS)
        for task in done:
            task.result()
        for task in storm:
            task.cancel()
        world.message_loss = 0
        await asyncio.sleep(35)  # The longest fault, then a lease.
        self.tell("calm")
        try:
            async with asyncio.timeout(600):
                await self.account()
        except (SchedulerError, TimeoutError) as error:
            world.require(False, f"service did not return: {error!r}")

    async def account(self):
        world, scheduler, began = self.world, self.world.scheduler, now()
        await self.require_quiet_moment(scheduler)
        await asyncio.sleep(20)
        ran = {launch.activation_id.actor for at, launch in world.launches if at > began}
        for actor in world.records.actors.values():
            waits = (
                actor.state is State.SUSPENDED and not actor.explicitly_suspended and actor.spec != b"broken"
            )
            if waits and actor.id not in ran and (actor.retry_at or 0) < wall() - 10:
                waited = wall() - (actor.timer_wake_from or wall())  # It may have been resident until now.
                world.require(not actor.needs_timer_wakes or waited < 10, f"{actor} gets no timer wakes")
                world.require(not actor.alarms and not actor.wake_at, f"{actor} was not woken")
            world.require(actor.expires_at is None, f"{actor} outlived its time to live")
        for actor in list(world.records.actors.values()):
            while actor.spec != b"broken" and not await self.request(scheduler, actor.id):
                await asyncio.sleep(0.1)
            await scheduler.delete(actor.id)
        await self.require_quiet_moment(scheduler)
        world.require(not world.records.references, "snapshots are referenced after everything was deleted")
        world.require(not scheduler.stats().actors_in_memory, "deleted actors stay in memory")

    async def require_quiet_moment(self, scheduler):
        """Timer wakes and checkpoints never stop, so look for one moment at which nothing is under way."""
        self.invariants.check_sums(scheduler)
        for _ in range(1000):
            if not (problems := self.invariants.discrepancies(scheduler)):
                return
            await asyncio.sleep(0.02)
        self.world.require(False, "; ".join(problems))


class _Crashes(logging.Handler):
    def __init__(self, world):
        super().__init__(logging.ERROR)
        self.world = world

    def emit(self, record):
        if record.exc_info:
            self.world.violations.append(self.format(record))


def simulate(seed, scenario=Simulation):
    """The finished simulation. Its `world.violations` should be empty."""
    simulation = scenario(seed)
    crashes, loggers = (
        _Crashes(simulation.world),
        [logging.getLogger(name) for name in ("scheduler", "substrate", "asyncio")],
    )
    for logger in loggers:
        logger.addHandler(crashes)
    try:
        simulation.run()
    finally:
        for logger in loggers:
            logger.removeHandler(crashes)
    return simulation
