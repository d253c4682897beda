"""`Scheduler`: the package's API, which wires the parts in `leader` together and passes calls to them."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from random import Random, SystemRandom
from typing import Any, TypeVar

from scheduler import lifecycle, listing
from scheduler.actor import Actor, NewActor, State
from scheduler.errors import AlreadyExists, Invalid, NotFound, SchedulerError, SuspendFailed, Unavailable
from scheduler.fleet import ActivationId, Fleet, Report, Usage, WorkerInfo
from scheduler.leader import describe
from scheduler.leader.activations import Activations
from scheduler.leader.actor_table import ActorTable
from scheduler.leader.background_saves import BackgroundSaves
from scheduler.leader.leadership import Leadership
from scheduler.leader.operations import Operations, grant_of
from scheduler.leader.placer import Placer
from scheduler.leader.snapshot_commit import Saver
from scheduler.leader.state import Activation, Entry, WakeReason, Worker
from scheduler.leader.timers import DueTimes, Timers
from scheduler.leader.wake import Waker
from scheduler.leader.worker_calls import WorkerCalls
from scheduler.leader.worker_monitor import WorkerMonitor
from scheduler.policy import Policy, Quota
from scheduler.records.protocol import Change, Records
from scheduler.validation import expiry, new_record, require_storable
from scheduler.views import Event, Grant, Observer, ResidentView, Stats, WorkerView

T = TypeVar("T")
MAX_FORKS = 10_000
_DEFAULT_POLICY = Policy()


def _update(
    spec: bytes | None = None,
    labels: Mapping[str, str] | None = None,
    annotations: Mapping[str, str] | None = None,
    priority: int | None = None,
) -> lifecycle.Update:
    step = lifecycle.Update(spec, None if labels is None else dict(labels), dict(annotations or {}), priority)
    require_storable(step, lifecycle.Update)
    return step


def _in_saving_order(workers: Iterable[Worker]) -> list[Activation]:
    """Clean residents, which need no save, and then the oldest unsaved work, so that it keeps its bound."""

    def unsaved_since(activation: Activation) -> float:
        if not activation.clean:
            return activation.unsaved_since
        return -math.inf if activation.frozen else activation.wanted_at  # It was touched since its report.

    return sorted((each for worker in workers for each in worker.activations), key=unsaved_since)


class Scheduler:
    """Places actors on workers for one term. To lead again after `stop` or `deposed`, make a new one."""

    def __init__(
        self,
        records: Records,
        fleet: Fleet,
        policy: Policy = _DEFAULT_POLICY,
        observer: Observer | None = None,
        *,
        wall_clock: Callable[[], float] = time.time,
        random: Random | None = None,
        on_write: Callable[[Actor], None] = lambda _: None,
    ) -> None:
        self.policy = policy
        self._records = records
        lead = self._lead = Leadership(records, policy, observer, wall_clock, random or SystemRandom())
        due = DueTimes()
        # The placer and `BackgroundSaves` need each other, so the latter is looked up at each eviction.
        placer = self._placer = Placer(
            lead, lambda victim, why: self._saves.evict(victim, why), due.on_vacancy
        )
        self._occupancy = placer.occupancy

        def written(actor: Actor) -> None:
            due.on_write(actor)
            on_write(actor)

        actors = self._actors = ActorTable(lead, written, placer.replan)
        calls = WorkerCalls(lead, fleet)
        activations = Activations(lead, actors, placer, calls)
        saver = Saver(lead, actors, calls, activations)
        self._waker = Waker(lead, actors, placer, calls, activations)
        self._operations = Operations(lead, actors, placer, calls, activations, saver, self._waker)
        self._saves: BackgroundSaves = BackgroundSaves(lead, actors, placer, saver)
        self._timers = Timers(lead, actors, placer, self._waker, self._operations, due)
        self._monitor = WorkerMonitor(lead, actors, placer, calls, activations, self._operations)
        self.quota_refusals: Counter[str] = lead.quota_refusals
        self._loading_to_wake: set[tuple[str, WakeReason]] = set()

    # Leading

    async def start(
        self,
        address: str = "",
        quotas: Callable[[], Awaitable[Mapping[str, Quota]]] | None = None,
        hold: Callable[[], Awaitable[str]] | None = None,
    ) -> None:
        """Wait to lead, publish `address`, read the `quotas`, and take over what the last leader left.

        If `hold` gives a reason, no actor starts or expires until `end_hold`.
        """
        try:
            await self._lead.acquire(address)
            self._waker.held = await hold() if hold else ""
            for atespace, quota in (await quotas() if quotas else {}).items():
                self.set_quota(atespace, quota)
            await self._lead.result(self._lead.spawn(self._monitor.take_over()))
        except BaseException:
            await self.stop()
            raise
        self._lead.keep_running(self._saves.run())
        if not self._waker.held:
            self._lead.keep_running(self._timers.run())

    def end_hold(self) -> None:
        if self._waker.held:
            self._waker.held = ""
            self._lead.keep_running(self._timers.run())

    async def stop(self) -> None:
        """Give up the lease, and leave the actors as they are."""
        self._lead.end("this server is shutting down")
        await self._lead.join()
        if self._lead.term.number:
            with contextlib.suppress(Unavailable):
                await self._records.resign(self._lead.term)

    async def deposed(self) -> None:
        """Return when this scheduler has stopped leading."""
        await self._lead.ended.wait()

    @property
    def available(self) -> bool:
        """Whether it leads, and Redis has not been away for long."""
        return self._lead.available

    @property
    def term(self) -> int:
        """This leader's term number, which only rises. A worker should refuse earlier terms."""
        return self._lead.term.number

    async def park_all(self) -> builtins.list[tuple[Actor, str]]:
        """Suspend every resident actor until the next start, and return the failures.

        Wakes wait until `reopen` or `stay_closed`.
        """
        self._lead.require_records()
        self._waker.close()
        entries = [each.entry for each in _in_saving_order(self._placer.workers.values())]
        wakes = [entry.waking for entry in self._actors.entries.values() if entry.waking]
        work = {entry: self._operations.park(entry, "shutdown", resume=True) for entry in entries}
        failures = await self._park_each(work)
        if wakes:  # Those for which data waits are recording a scheduled wake.
            await asyncio.wait(wakes, timeout=self.policy.outage_timeout)
        return failures

    def reopen(self) -> None:
        """Undo `park_all`."""
        self._waker.reopen()

    def stay_closed(self) -> None:
        """Make `park_all` final: fail the wakes that are waiting, and all later ones."""
        self._waker.stay_closed()

    async def drain(self, worker_name: str, *, lasting: bool = True) -> None:
        """Empty a worker, and keep it so until its process restarts. Unless `lasting`, only in this term."""
        self._lead.require_records()
        workers = self._placer.named(worker_name)
        for worker in workers:
            if lasting:
                await self._records.mark_draining(self._lead.term, worker.info.id)
            worker.draining = True
            worker.changed()
        work = {each.entry: self._operations.drain(each) for each in _in_saving_order(workers)}
        if failures := await self._park_each(work):
            raise SuspendFailed(f"worker {worker_name} is not empty: {'; '.join(why for _, why in failures)}")

    async def _park_each(
        self, work: dict[Entry, Coroutine[Any, Any, None]]
    ) -> builtins.list[tuple[Actor, str]]:
        tasks = {entry: self._actors.operate(entry, park) for entry, park in work.items()}
        failures = []
        for entry, task in tasks.items():
            try:
                await self._lead.result(task)
            except SchedulerError as error:
                failures.append((entry.actor, str(error)))
        return failures

    # Records

    async def create(self, new: NewActor) -> Actor:
        """Write the record of a new actor. Nothing starts."""
        actor = new_record(new, self._lead.new_id(), self._lead.wall())
        await self._run(lambda: self._actors.insert([actor]))
        return actor

    async def lookup(self, atespace: str, name: str) -> str:
        """The actor's id. Does no I/O for one that is resident or was recently used."""
        self._lead.require_leading()
        return await self._actors.lookup(atespace, name)

    async def get(self, atespace: str, name: str) -> Actor:
        id = await self.lookup(atespace, name)
        try:
            return await self.get_by_id(id)
        except NotFound:
            raise NotFound(f"actor {atespace}/{name} does not exist") from None

    async def get_by_id(self, id: str) -> Actor:
        return (await self._actors.entry(id)).actor

    async def list(
        self,
        atespace: str | None = None,
        labels: Mapping[str, str] | None = None,
        after: str = "",
        limit: int = 100,
    ) -> tuple[builtins.list[Actor], str]:
        """A page in order of atespace and name, and the next page's token. Only an empty token is the end."""
        return await listing.page(self._records, atespace, labels or {}, after, limit)

    async def update(
        self,
        id: str,
        *,
        spec: bytes | None = None,
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
        priority: int | None = None,
    ) -> Actor:
        """Replace what is given, but merge annotations (an empty one goes). Restarts nothing."""
        actor = await self._step(id, _update(spec, labels, annotations, priority))
        if (
            (entry := self._actors.entries.get(id))
            and entry.ticket
            and entry.ticket.priority != actor.priority
        ):
            self._placer.withdraw(entry)  # It queues again at its new priority.
        return actor

    async def set_ttl(self, id: str, ttl: float | None, *, suspend: bool = False) -> None:
        """Delete or `suspend` the actor this long from now, or with None never, whatever was set before."""
        await self._step(id, lifecycle.SetExpiry(expiry(ttl, self._lead.wall()), suspend))

    async def set_alarm(self, id: str, at: float | None) -> None:
        """Add a wake at a wall-clock time. None calls off all that are pending."""
        if at is not None and not math.isfinite(at):
            raise Invalid(f"an alarm needs a finite time, not {at}")
        await self._step(id, lifecycle.SetAlarm(at))

    # Quotas

    def set_quota(self, atespace: str, quota: Quota | None) -> None:
        """Apply a quota for the rest of this term. Calls in progress and stored state are never touched."""
        self._placer.set_quota(atespace, quota)
        self._actors.quotas.set(atespace, quota)

    async def require_storage(self, atespace: str) -> None:
        """Raise QuotaExceeded if the atespace may store nothing more."""
        await self._actors.quotas.require_storage(atespace)

    async def quota_use(self, atespace: str) -> tuple[Quota, int]:
        """What an atespace that has a quota uses of it, and how many of its actors wait for it."""
        tally = await self._actors.quotas.tally(atespace)
        self._occupancy.refresh()
        if not tally or not (allowance := self._placer.quotas.allowances.get(atespace)):
            return Quota(), 0
        return Quota(allowance.residents, allowance.memory, tally.actors, tally.storage), len(allowance.held)

    # Running

    @contextlib.asynccontextmanager
    async def acquire(self, id: str, *, timeout: float | None = None) -> AsyncIterator[Grant]:
        """Wake the actor if need be, and keep it from being evicted meanwhile."""
        activation, tier = await self._waker.acquire(await self._actors.entry(id), self._timeout(timeout))
        try:
            yield grant_of(activation, tier)
        finally:
            self._waker.release(activation)

    async def resume(
        self, id: str, *, worker: str | None = None, boot: bool = False, timeout: float | None = None
    ) -> Grant:
        """Wake the actor, or move it to the named worker. `boot` ignores a parked actor's RAM image."""
        return await self._operate(
            id, lambda e: self._operations.resume(e, worker, boot, self._timeout(timeout))
        )

    def touch(self, id: str, calls: int = 0) -> None:
        """Record traffic, which restarts the actor's idle time. `calls` began with no `acquire`."""
        if (entry := self._actors.entries.get(id)) and entry.activation:
            entry.activation.calls += calls
            self._waker.touch(entry.activation, continued=entry.activation.open_calls > 0)

    def expect_idle(self, id: str, seconds: float) -> None:
        """Hint that a resident actor waits this long for a model. 0 takes the hint back."""
        if (entry := self._actors.entries.get(id)) and entry.activation:
            entry.activation.idle_until = self._lead.now() + seconds if seconds > 0 else None
            entry.activation.changed()

    def wake_for_data(self, id: str, *, request: bool = False) -> None:
        """Data waits for the actor: wake it. Only a caller's `request` ends an explicit suspend."""
        if not self._lead.leading:
            return
        entry = self._actors.entries.get(id)
        wake_reason = WakeReason.REQUEST if request else WakeReason.DATA
        if entry is None:
            if (id, wake_reason) not in self._loading_to_wake:
                self._loading_to_wake.add((id, wake_reason))
                self._lead.spawn(self._load_and_wake(id, wake_reason))
        elif entry.activation and entry.activation.open and not entry.activation.leaving:
            self._waker.touch(entry.activation)
        else:
            self._waker.wake_in_background(entry, wake_reason)

    async def _load_and_wake(self, id: str, wake_reason: WakeReason) -> None:
        try:
            entry = await self._lead.retry(lambda: self._actors.entry(id))
            self._waker.wake_in_background(entry, wake_reason)
        finally:
            self._loading_to_wake.discard((id, wake_reason))

    async def suspend(self, id: str, *, explicit: bool = True) -> None:
        """Return once the actor is durable. Unless `explicit`, timers and data still wake it."""
        await self._operate(id, lambda entry: self._operations.suspend(entry, explicit))

    async def checkpoint(self, id: str, *, keep: bool = True, annotations: tuple[str, ...] = ()) -> str:
        """Make the present state durable, and with `keep`, a `rollback` target with those annotations."""
        return await self._operate(id, lambda entry: self._operations.checkpoint(entry, keep, annotations))

    async def drop_checkpoint(self, id: str, snapshot: str) -> None:
        await self._operate(id, lambda entry: self._operations.drop_checkpoint(entry, snapshot))

    async def rollback(
        self,
        id: str,
        snapshot: str,
        *,
        annotations: Mapping[str, str] | None = None,
        needs_timer_wakes: bool = False,
    ) -> None:
        """Leave the actor parked at one of its checkpoints, as a new incarnation, and merge `annotations`.

        With `needs_timer_wakes` it gets a timer wake, even if the checkpoint needed none.
        """
        step, then = lifecycle.Rollback(snapshot, needs_timer_wakes), [_update(annotations=annotations)]
        await self._operate(id, lambda entry: self._operations.rollback(entry, step, then))

    async def went_back(self, id: str, epoch: int, reason: str) -> bool:
        """Count a rollback if the record lacks an `epoch` that the actor reached. False while resident."""
        step = lifecycle.WentBack(epoch, reason)
        return await self._operate(id, lambda entry: self._operations.went_back(entry, step))

    async def fork(
        self,
        id: str,
        names: Sequence[str],
        *,
        labels: Mapping[str, str] | None = None,
        ttl: float | None = None,
        annotations: Sequence[dict[str, str]] = (),
        suspend_at_expiry: bool = False,
    ) -> builtins.list[Actor]:
        """Make all of the children or none. Without `labels` they have the parent's.

        Each has the parent's annotations, and over those its own from `annotations`.
        """
        if not 0 < len(names) <= MAX_FORKS:
            raise Invalid(f"a fork makes from 1 to {MAX_FORKS} children, not {len(names)}")
        if len(set(names)) < len(names):
            raise AlreadyExists("the children of a fork need different names")
        parent = await self.get_by_id(id)
        labels, now = dict(parent.labels if labels is None else labels), self._lead.wall()
        blanks = [
            new_record(
                NewActor(
                    parent.atespace,
                    n,
                    b"",
                    0,
                    labels,
                    ttl,
                    annotations=own,
                    suspend_at_expiry=suspend_at_expiry,
                ),
                self._lead.new_id(),
                now,
            )
            for n, own in zip(names, annotations or [{}] * len(names), strict=True)
        ]
        return await self._operate(id, lambda entry: self._operations.fork(entry, blanks))

    async def reboot(
        self,
        id: str,
        spec: bytes,
        *,
        memory: int | None = None,
        pins: Iterable[str] | None = None,
        annotations: Mapping[str, str] | None = None,
        pause: bool = False,
        priority: int | None = None,
    ) -> None:
        """End the actor's processes and save its files. Its next start is a boot of `spec`.

        The same write merges `annotations`, and with `pause`, leaves it explicitly suspended.
        """
        then = [_update(annotations=annotations, priority=priority), *[lifecycle.Pause()] * pause]
        kept = None if pins is None else tuple(pins)
        require_storable(lifecycle.Reboot(spec, memory or 0, kept or (), False), lifecycle.Reboot)
        await self._operate(id, lambda entry: self._operations.reboot(entry, spec, memory, kept, then))

    async def delete(self, id: str) -> None:
        await self._operate(id, lambda entry: self._operations.delete(entry, "requested"))

    # Snapshot references

    async def pin(self, holder: str, snapshot: str) -> None:
        """Make `holder` refer to a snapshot that is still referenced, in place of any that it held."""
        require_storable((holder, snapshot), tuple[str, str])
        await self._run(lambda: self._lead.write(Change(pin=(holder, snapshot))))

    async def unpin(self, holder: str) -> None:
        require_storable(holder, str)
        await self._run(lambda: self._lead.write(Change(pin=(holder, None))))

    async def pins(self) -> dict[str, str]:
        return await self._records.pins()

    async def released(self, limit: int) -> builtins.list[str]:
        """Snapshots that nothing will ever refer to again. Some were never written."""
        return await self._records.released(limit)

    async def acknowledge_released(self, ids: Iterable[str]) -> None:
        await self._records.acknowledge_released(tuple(ids))

    async def referenced(self, ids: Iterable[str]) -> set[str]:
        return await self._records.referenced(tuple(ids))

    async def snapshots_in_use(
        self, after: str = "", limit: int = 1000
    ) -> tuple[dict[str, builtins.list[str]], str]:
        """The committed snapshots of a page of actors, each with its users, and the next page's token."""
        return await listing.snapshots_in_use(self._records, after, limit)

    # Reports from workers

    def is_current(self, activation_id: ActivationId) -> bool:
        """Whether this activation may reply and reach the network."""
        activation = self._activation(activation_id)
        return activation is not None and activation.crash is None and not activation.worker.lost

    def sandbox_lost(self, activation_id: ActivationId, reason: str) -> None:
        if activation := self._activation(activation_id):
            activation.crash = activation.crash or reason or "its sandbox died"
            self._monitor.mark_dead(activation)

    def worker_lost(self, worker_id: str) -> None:
        """The worker is known to be dead, so there is no need to wait for its lease."""
        if not self._lead.ended.is_set():
            self._monitor.lose_worker(worker_id)

    def report_memory(self, activation_id: ActivationId, size: int) -> None:
        if activation := self._activation(activation_id):
            self._placer.resize(activation, size)

    def report(self, worker_id: str, report: Report) -> None:
        if not self._lead.leading or (worker := self._placer.workers.get(worker_id)) is None:
            return
        self._placer.replan(even_if_nobody_waits=report.memory < worker.report.memory)
        worker.report = report
        worker.changed()
        for usage in report.usage:
            if activation := self._activation(usage.activation_id):
                if usage.frozen and not activation.frozen:
                    self._lead.emit(Event("frozen", activation.entry.actor))
                if activation.clean:
                    activation.unsaved_since = self._lead.now()
                counted = activation.memory, activation.frozen, activation.clean
                activation.usage, activation.frozen = usage, usage.frozen
                if counted != (usage.memory, usage.frozen, usage.clean):
                    self._placer.resize(activation, usage.memory)

    def save_due(self, activation_id: ActivationId) -> None:
        """Checkpoint the actor for its worker, which asks again if no snapshot comes of it."""
        if activation := self._activation(activation_id):
            self._saves.checkpoint(activation)

    # Views

    def worker_infos(self) -> builtins.list[WorkerInfo]:
        return [worker.info for worker in self._placer.workers.values()]

    def worker_info(self, worker_id: str) -> WorkerInfo | None:
        worker = self._placer.workers.get(worker_id)
        return worker.info if worker else None

    def workers(self, *, residents: bool = True) -> builtins.list[WorkerView]:
        """The workers by name. Listing their `residents` takes time for each one."""
        self._occupancy.refresh()
        workers = sorted(self._placer.workers.values(), key=lambda worker: worker.info.name)
        return [describe.worker(worker, with_residents=residents) for worker in workers]

    def residents(self, worker_id: str) -> builtins.list[ResidentView]:
        worker = self._placer.workers.get(worker_id)
        return describe.residents(worker) if worker else []

    def usage(self, id: str) -> Usage | None:
        """What a resident actor uses, once its worker has reported that."""
        entry = self._actors.entries.get(id)
        return entry.activation.usage if entry and entry.activation else None

    def why_waiting(self, id: str) -> str:
        """Why an actor that is wanted does not run yet. Empty if nothing waits for it."""
        entry = self._actors.entries.get(id)
        return self._waker.why_waiting(entry) if entry else ""

    def stats(self) -> Stats:
        oldest, totals = self._placer.queue.oldest(), self._occupancy.totals()
        return Stats(
            queue_depth=len(self._placer.queue),
            oldest_wait=self._lead.now() - oldest.since if oldest else 0.0,
            states={state: self._actors.states[state] for state in State},
            slots=self._occupancy.slots,
            slots_used=totals.slots_used,
            late_timer_wakes=self._timers.late_timer_wakes,
            timer_wake_delay=self._timers.timer_wake_delay,
            actors_in_memory=len(self._actors.entries),
            residents=totals.residents,
            frozen=totals.frozen,
            clean=totals.clean,
            memory=totals.memory,
            memory_used=totals.memory_used,
            oldest_unsaved=self._occupancy.oldest_unsaved(),
            waiting_for_slot=totals.waiting_for_slot,
            waiting_for_save=totals.waiting_for_save,
            waiting_for_quota=sum(len(each.held) for each in self._placer.quotas.waiting),
        )

    def _activation(self, activation_id: ActivationId) -> Activation | None:
        return self._actors.activation_of(activation_id) if self._lead.leading else None

    def _timeout(self, timeout: float | None) -> float:
        return self.policy.wake_timeout if timeout is None else timeout

    async def _run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        self._lead.require_records()
        return await self._lead.result(self._lead.spawn(work()))

    async def _operate(self, id: str, work: Callable[[Entry], Coroutine[Any, Any, T]]) -> T:
        self._lead.require_records()
        entry = await self._actors.entry(id)
        return await self._lead.result(self._actors.operate(entry, work(entry)))

    async def _step(self, id: str, step: lifecycle.Step) -> Actor:
        async def apply(entry: Entry) -> Actor:
            await self._actors.apply(entry, step)
            return entry.actor

        return await self._operate(id, apply)
