"""A worker and its sandboxes, which behave as the `Fleet` protocol promises, and record what is unsafe.

A sandbox's whole state is its `history`: the values that were written to it. Its lifecycle follows the real
worker's table, and the real worker's planner decides when it is saved, and when it may run again.
"""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from scheduler import Busy, Failed, Gone, Launch, Reason, Report, Resident, Saved, Started, Unsaveable, Usage
from substrate.worker import lifecycle
from substrate.worker.command_handler import START_WAIT_SECONDS
from substrate.worker.lifecycle import Effect, Phase
from substrate.worker.sandbox.admission import TINY_BYTES, Admission
from substrate.worker.unsaved_work import UnsavedWork
from tests.scheduler.fakes.clock import now
from tests.scheduler.fakes.records import MemoryLease

GVISOR_THREADS = 3  # What a save or a restore keeps runnable.
RENEWAL_CPU = 0.03  # With the iteration of the worker's event loop that it may have to wait for.
CAPTURE_SHARE = 0.6  # Of a save's work. The rest is the upload.
TICK_SECONDS = 0.25


@dataclass(eq=False)
class Sandbox:
    launch: Launch
    history: tuple
    parent: str | None  # The snapshot that the worker believes is the actor's.
    memory: int
    state: lifecycle.State = field(default_factory=lifecycle.State)
    written_at: dict = field(default_factory=dict)  # By position in the history.
    wrote: bool = False
    used_at: float = 0.0
    busy_until: float = 0.0
    unsaveable: bool = False  # Its RAM is. Its files, which hold the history too, can be saved.
    was_refused: bool = False  # So the scheduler may count it as outside `max_residents`.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def id(self):
        return self.launch.activation_id

    @property
    def needs_timer_wakes(self):
        return b"sleeper" in self.launch.spec

    @property
    def starting(self):
        return self.state.phase is Phase.STARTING

    @property
    def frozen(self):
        return self.state.frozen

    @property
    def saved_as(self):
        return self.state.snapshot

    def write(self, *values):
        self.written_at |= dict.fromkeys(range(len(self.history), len(self.history) + len(values)), now())
        self.history = (*self.history, *values)


class FakeWorker:
    def __init__(self, world, info):
        self.world, self.info = world, info
        self.sandboxes = {}
        self.released = Counter()  # The last epoch of each actor that may no longer start here.
        self.dead = self.fenced = False
        self.stalled_until = self.deaf_until = self.valid_until = 0.0
        self.memory = info.memory  # What its node leaves it.
        self.most_starting = 0
        self.inbox = asyncio.Lock()
        self.sandbox_jobs, self.transfers = Admission(1), Admission(1)
        self.unsaved = UnsavedWork(world.policy.checkpoint_every, info.background_limit)
        self.lease = MemoryLease(world.records, info, world.policy.worker_lease)
        self._fencing = self._reported_to = None
        self._reported = {}

    # The lease

    @property
    def may_run(self):
        return not self.dead and self.stalled_until <= now() < self.valid_until

    async def unstalled(self):
        while now() < self.stalled_until:
            await asyncio.sleep(self.stalled_until - now())

    async def keep_lease(self):
        await self.lease.register()
        self._extend()
        while not self.dead:
            if self.world.machine:
                await self.world.machine.run(RENEWAL_CPU)
            if now() >= self.world.redis_down_until and not self.dead:
                if await self.lease.renew():
                    self._extend()
                else:
                    self.die()
            await asyncio.sleep(self.lease.period)
            await self.unstalled()

    def _extend(self):
        self.valid_until = now() + self.lease.duration
        if self._fencing:
            self._fencing.cancel()
        self._fencing = asyncio.get_running_loop().call_at(self.valid_until, self._set_fenced, True)
        self._set_fenced(False)

    def _set_fenced(self, fenced):
        if fenced != self.fenced:
            self.fenced = fenced
            for box in self.sandboxes.values():
                self.apply(box, lifecycle.Fence() if fenced else lifecycle.Unfence())

    def die(self):
        self.dead = True
        self.sandboxes.clear()

    # What it does by itself

    def apply(self, box, event):
        snapshot = box.state.snapshot
        box.state, effects = lifecycle.step(box.state, event)
        self.world.steps[type(event).__name__] += 1
        if Effect.ADOPT_SNAPSHOT in effects and box.wrote:
            box.parent = snapshot
        if Effect.REPORT_LOSS in effects:
            self._tell("sandbox_lost", box.id, box.state.lost)
        if Effect.RESUME in effects:
            self.apply(box, lifecycle.FinishResume())

    def _tell(self, message, *args):
        """Send the leader a message, and say whether it arrived."""
        cut_off = self.dead or now() < max(self.deaf_until, self.stalled_until) or self.world.loses_message()
        if not cut_off and self.world.scheduler:
            getattr(self.world.scheduler, message)(*args)
        return not cut_off

    def _wake(self, box, urgent=True):
        may_thaw = box.frozen and box.state.is_usable and not box.state.held
        if may_thaw and self.unsaved.admit(box, box.memory, now(), urgent=urgent):
            self.apply(box, lifecycle.Thaw())

    async def deliver(self, activation_id):
        """Wait as a frame for the actor would. Returns its sandbox, or None if that has ended."""
        while (box := self.sandboxes.get(activation_id)) and not box.state.lost:
            box.used_at = now()
            self._wake(box)
            if box.state.takes_frames:
                return box
            await asyncio.sleep(0.01)
        return None

    async def keep_ticking(self):
        while not self.dead:
            await asyncio.sleep(TICK_SECONDS)
            await self.unstalled()
            for box in self.sandboxes.values():
                if box.needs_timer_wakes or now() < box.busy_until:
                    self._wake(box, urgent=False)
                elif box.state.takes_frames and now() - box.used_at >= self.world.policy.freeze_after:
                    self.apply(box, lifecycle.Freeze())
            self.unsaved.review(now())
            self._request_saves()
            self.report()

    def _request_saves(self):
        for box in self.unsaved.admit_waiting(now()):
            self._wake(box)
        for box in self.unsaved.saves_to_request(now()):
            self._tell("save_due", box.id)

    def report(self):
        known = self._reported if self._reported_to is self.world.scheduler else {}
        figures = {
            id: (box.memory, 0.0, 0.0, box.frozen, box.state.clean)
            for id, box in self.sandboxes.items()
            if box.state.is_usable
        }
        changed = [Usage(id, *each) for id, each in figures.items() if known.get(id) != each]
        report = Report(self.memory, self.unsaved.oldest(now()), 0, self.unsaved.waiting, changed)
        if self._tell("report", self.info.id, report):
            self._reported, self._reported_to = figures, self.world.scheduler

    async def work(self, seconds, box, admission):
        """Without a machine, the CPU is unlimited."""
        seconds *= self.world.random.uniform(0.5, 1.5)
        if not self.world.machine:
            await asyncio.sleep(seconds)
            return
        async with admission.permit(TINY_BYTES + box.memory, lambda: True):
            if not self.dead:
                await self.world.machine.run(seconds, GVISOR_THREADS)

    def remove(self, activation_id):
        if box := self.sandboxes.pop(activation_id, None):
            self.unsaved.remove(box, now())
        return box

    # The leader's commands

    def sandbox(self, activation_id, *, even_if_lost=False):
        if (box := self.sandboxes.get(activation_id)) is None:
            raise Gone("no such sandbox")
        if box.state.lost and not even_if_lost:
            raise Gone(box.state.lost)
        return box

    async def start(self, launch):
        world, activation_id = self.world, launch.activation_id
        if activation_id.epoch <= self.released[activation_id.actor]:
            raise Failed("this activation is over")
        if self.info.id in world.records.revoked:
            raise Failed("this worker's lease was revoked")
        used = sum(not box.was_refused for box in self.sandboxes.values())
        world.require(used < self.info.resident_limit, f"{self.info.id} was given too many residents")
        world.require(
            launch.snapshot in (None, *world.store), f"{launch.name}'s snapshot is not in the store"
        )
        history = world.store.get(launch.snapshot, ())
        box = self.sandboxes[activation_id] = Sandbox(launch, history, launch.snapshot, world.sandbox_memory)
        self.most_starting = max(self.most_starting, sum(box.starting for box in self.sandboxes.values()))
        world.launches.append((now(), launch))
        await self.work(world.start_seconds, box, self.sandbox_jobs)
        if b"broken" in launch.spec or (launch.snapshot and now() < world.store_down_until):
            self.remove(activation_id)
            raise Failed("no such command" if b"broken" in launch.spec else "the store is down", "code-7")
        self.apply(self.sandbox(activation_id), lifecycle.Start())
        self.apply(box, lifecycle.Fence() if self.fenced else lifecycle.Unfence())
        self.apply(box, lifecycle.Freeze())
        box.used_at = now()
        self._wake(box)
        return Started("cached" if launch.snapshot else "new", box.memory)

    async def await_start(self, activation_id):
        deadline = now() + START_WAIT_SECONDS
        while (box := self.sandboxes.get(activation_id)) and box.starting and now() < deadline:
            await asyncio.sleep(0.01)
        if box and box.starting:
            return None
        return bool(box) or any(launch.activation_id == activation_id for _, launch in self.world.launches)

    async def save(self, activation_id, snapshot, reason):
        world, box = self.world, self.sandbox(activation_id)
        self.unsaved.begin(box, now())
        async with box.lock:
            self._proceed(activation_id, committed=False)
            if reason in (Reason.EVICT, Reason.IDLE) and now() < box.busy_until:
                raise Busy("using CPU")
            if reason is Reason.IDLE and box.needs_timer_wakes:
                raise Busy("needs timer wakes")
            if box.unsaveable and reason is not Reason.FILES:
                box.was_refused = True
                self.unsaved.fail(box, now())
                raise Unsaveable("it holds something", has_files=True)
            if box.state.clean and not box.was_refused:
                box.wrote = False
                self.apply(box, lifecycle.SkipSave(snapshot, hold=reason is not Reason.CHECKPOINT))
            else:
                await self._capture_and_store(box, snapshot, reason)
            return Saved(box.wrote, world.ram_needs, box.needs_timer_wakes, box.memory, 1000, 100 * box.wrote)

    async def _capture_and_store(self, box, snapshot, reason):
        world = self.world
        self.apply(box, lifecycle.BeginCapture())
        world.saves.append((now(), box.launch.name))
        await self.work(world.save_seconds * CAPTURE_SHARE, box, self.sandbox_jobs)
        if self.sandbox(box.id, even_if_lost=True).state.lost:
            self._abort(box)
        history = box.history
        if reason is not Reason.FILES:
            self.unsaved.capture(box)
        self.apply(box, lifecycle.FinishCapture(reason is not Reason.CHECKPOINT, reason is Reason.FILES))
        await self.work(world.save_seconds * (1 - CAPTURE_SHARE), box, self.transfers)
        self.sandbox(box.id, even_if_lost=True)
        if now() < world.store_down_until or b"unsavable" in box.launch.spec:
            self._abort(box)
        # A deleted parent is not noticed here, as it would not be by a real worker.
        box.wrote = box.parent is None or box.launch.boot or history != world.ever_stored[box.parent]
        box.wrote |= box.was_refused  # One of the two snapshots may have no RAM.
        if box.wrote:
            world.store[snapshot] = world.ever_stored[snapshot] = history
        self.apply(box, lifecycle.FinishSave(snapshot))

    def _abort(self, box):
        self.apply(box, lifecycle.AbortSave())
        self.unsaved.fail(box, now())
        raise Gone(box.state.lost) if box.state.lost else Failed("the store is down")

    def _proceed(self, activation_id, committed):
        box = self.sandbox(activation_id, even_if_lost=True)
        if box.saved_as and not box.state.files_only:
            (self.unsaved.commit if committed else self.unsaved.fail)(box, now())
        self.apply(box, lifecycle.Proceed(committed))
        self.sandbox(activation_id)

    async def proceed(self, activation_id, committed):
        async with self.sandbox(activation_id, even_if_lost=True).lock:
            self._proceed(activation_id, committed)
        self._request_saves()

    async def release(self, activation_id, committed):
        self.released[activation_id.actor] = max(self.released[activation_id.actor], activation_id.epoch)
        if box := self.remove(activation_id):
            self.world.on_release(self, box)
            self.apply(box, lifecycle.Release(committed))

    async def terminate(self, activation_id):
        self.sandbox(activation_id)

    async def thaw(self, activation_id):
        box = self.sandbox(activation_id)
        box.used_at = now()
        self._wake(box)

    async def residents(self, _):
        return [
            Resident(activation_id, bool(box.saved_as), box.memory, box.saved_as)
            for activation_id, box in self.sandboxes.items()
            if box.state.is_usable
        ]
