"""Stops a server: waits for model calls, suspends every actor, and says what was cut or lost.

On a joined cluster the workers and proxies go on, so there is little to do.
Nothing is cut until the stop is certain, so a shutdown that fails leaves the cluster as it was.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from redis.exceptions import RedisError

from scheduler import Event, SchedulerError, State
from substrate.cluster.leader import Leader
from substrate.cluster.proxy.embedded import EmbeddedProxy
from substrate.errors import Error, SuspendFailed, Unavailable
from substrate.proto import control_pb2 as pb
from substrate.system.background import Background

log = logging.getLogger(__name__)

GRACE_SECONDS = 120  # For model calls.
STORE_SECONDS = 20
POLL_SECONDS = 0.05
MAX_NAMED_FAILURES = 10
PATIENCE, FORCED_PATIENCE = 300, 20  # Seconds in which no actor leaves its worker.
SLOWEST_SAVE = 10 << 20  # Bytes a second. A large actor gets the time that this takes, too.


class Stall:
    """Tells a shutdown that is slow from one that is stuck."""

    def __init__(self, now: float) -> None:
        self.seconds = 0.0  # Since an actor last left.
        self._since, self._fewest, self._save_seconds = now, math.inf, 0.0

    def observe(self, now: float, residents: int, memory: int) -> None:
        if residents < self._fewest:
            self._since, self._fewest = now, residents
        self.seconds, self._save_seconds = now - self._since, memory / max(residents, 1) / SLOWEST_SAVE

    def exceeds(self, patience: float) -> bool:
        return self.seconds > patience + self._save_seconds


@dataclass
class Attempt:
    force: bool = False
    calls_deadline: float = math.inf
    lost: dict[str, str] = field(default_factory=dict)  # Why, by the actor's name.
    causes: dict[str, str] = field(default_factory=dict)  # Of the saves that failed.


class Shutdown:
    def __init__(self, latest_leader: Callable[[], Leader | None], proxy: EmbeddedProxy | None) -> None:
        self.decided = asyncio.Event()  # The server must now stop.
        self.parking = asyncio.Lock()  # For whoever suspends every actor.
        self.progress = ""
        self._latest_leader = latest_leader  # Of the last term in which this server led.
        self._proxy, self._embedded = proxy, proxy is not None  # If so, the workers end with the server.
        self._attempt, self._background = Attempt(), Background()
        self._task: asyncio.Task[pb.ShutdownReport] | None = None

    @property
    def under_way(self) -> bool:
        return self.decided.is_set() or (self._task is not None and not self._task.done())

    @property
    def has_records(self) -> bool:
        return (leader := self._latest_leader()) is not None and leader.scheduler.available

    def on_event(self, event: Event) -> None:
        """Record the rollbacks and failed saves that happen during a shutdown, for its report."""
        if not (self._embedded and self.under_way):
            return
        if event.lost_work:
            self._attempt.lost[str(event.actor)] = event.detail
        elif event.kind == "suspend-failed":
            self._attempt.causes[str(event.actor)] = event.detail

    async def stop(self, request: pb.ShutdownRequest) -> pb.ShutdownReport:
        """Shut down, or raise an `Error` and stay up. A second request joins the first, and can hurry it."""
        if not self._task or not self.under_way:
            self._attempt = Attempt()
            self._task = self._background.start(self._run(self._attempt), awaited=True)
        grace = request.grace if request.HasField("grace") else 0 if request.force else GRACE_SECONDS
        self._attempt.force |= request.force
        self._attempt.calls_deadline = min(self._attempt.calls_deadline, time.monotonic() + grace)
        return await asyncio.shield(self._task)

    async def stop_with_progress(
        self, request: pb.ShutdownRequest, tell: Callable[[str], None], every: float
    ) -> pb.ShutdownReport:
        stopping = self._background.start(self.stop(request), awaited=True)
        await asyncio.wait([stopping], timeout=POLL_SECONDS)
        while not stopping.done():
            tell(self.progress)
            await asyncio.wait([stopping], timeout=every)
        return stopping.result()

    async def _run(self, attempt: Attempt) -> pb.ShutdownReport:
        log.info("shutting down")
        try:
            await self._empty_workers(attempt)
        except Exception as error:
            if not attempt.force:
                self.progress = ""
                if self._proxy:
                    self._proxy.set_calls_open(True)
                if leader := self._latest_leader():
                    leader.scheduler.reopen()
                log.error("%s", error)
                raise
            log.exception("the forced shutdown could not suspend the actors")
        report = pb.ShutdownReport(embedded=self._embedded)
        if leader := self._latest_leader():
            leader.scheduler.stay_closed()
            self.progress = "Storing model calls"
            report.cut_calls.extend(await self._cut_and_keep_calls(leader))
            report.lost.extend(f"{actor}: {why}" for actor, why in sorted(attempt.lost.items()))
        for line in (*report.cut_calls, *report.lost):
            log.warning("cut or lost in the shutdown: %s", line)
        self.progress = "Stopping"
        self.decided.set()
        return report

    async def _empty_workers(self, attempt: Attempt) -> None:
        """Wait for model calls and suspend the actors. A forced shutdown retries when Redis is back."""
        redis_deadline = math.inf
        while self._proxy and (leader := self._latest_leader()):
            try:
                await self._wait_for_calls(self._proxy, attempt)
                if not (failures := await self._suspend_all(leader, attempt)):
                    return
                if not attempt.force:
                    raise SuspendFailed(f"the cluster stays up, because {_summary(failures)}")
                # The scheduler's own messages say that the actor runs on.
                log.warning("%s", _summary(failures))
                for actor in failures:
                    cause = attempt.causes.get(actor, "it was busy, or its save did not end")
                    attempt.lost.setdefault(actor, f"it could not be saved: {cause}")
                return
            except SchedulerError as error:
                if not attempt.force:
                    raise Unavailable(
                        f"the cluster stays up, because it cannot suspend its actors now: {error}"
                    ) from None
                redis_deadline = min(redis_deadline, time.monotonic() + FORCED_PATIENCE)
                if not await self._leads_again(redis_deadline):
                    attempt.lost |= dict.fromkeys(_residents(leader), "it could not be saved without Redis")
                    return

    async def _wait_for_calls(self, proxy: EmbeddedProxy, attempt: Attempt) -> None:
        proxy.set_calls_open(False)
        while count := await proxy.calls_in_flight():
            if (left := attempt.calls_deadline - time.monotonic()) <= 0:
                return
            self.progress = f"Waiting up to {math.ceil(left)} s for model calls: {count} left"
            await asyncio.sleep(POLL_SECONDS)

    async def _suspend_all(self, leader: Leader, attempt: Attempt) -> dict[str, str]:
        """Suspend every actor, for as long as that makes progress. Returns the failures, by actor."""

        async def park() -> dict[str, str]:
            async with self.parking:
                while not (failures := await leader.scheduler.park_all()) and _residents(leader):
                    await asyncio.sleep(POLL_SECONDS)
            if failures and not leader.scheduler.available:
                raise SchedulerError(failures[0][1])
            return {str(actor): why for actor, why in failures}

        parking, stall = self._background.start(park(), awaited=True), Stall(time.monotonic())
        total = len(_residents(leader))
        try:
            while not parking.done():
                left = len(_residents(leader))
                self.progress = f"Suspending actors: {max(total - left, 0)} of {total}"
                memory = leader.scheduler.stats().memory_used
                stall.observe(time.monotonic(), left, memory)
                if stall.exceeds(FORCED_PATIENCE if attempt.force else PATIENCE):
                    why = f"it was not saved, and no other actor was for {stall.seconds:.0f} s"
                    return dict.fromkeys(_residents(leader), why)
                await asyncio.wait([parking], timeout=5 * POLL_SECONDS)
            return parking.result()
        finally:
            parking.cancel()

    async def _leads_again(self, deadline: float) -> bool:
        self.progress = "Waiting for Redis"
        while time.monotonic() < deadline:
            await asyncio.sleep(10 * POLL_SECONDS)
            if self.has_records:
                return True
        return False

    async def _cut_and_keep_calls(self, leader: Leader) -> list[str]:
        """Cut the model calls in flight and store the rest. Returns a line for each that gets no reply."""
        # An actor that is still on a worker which ends with us goes back to before its calls.
        sessions = leader.sessions.by_actor
        unsaved = [id for id, session in sessions.items() if self._embedded and session.activation_id]
        seconds = STORE_SECONDS if leader.scheduler.available else 1
        cut, lines = [], []
        if self._proxy:
            try:
                cut += await self._proxy.cut_and_keep_calls(unsaved, seconds)
            except (Error, TimeoutError):
                lines.append("the proxy did not answer, so any model calls that it held are lost")
        with suppress(RedisError, OSError):  # The programs that wait then see a reset.
            async with asyncio.timeout(seconds):
                await leader.ledger.save()
                await leader.keeper.keep(sessions.keys() - unsaved)
        names = await asyncio.gather(*(_name(leader, actor) for actor, _ in cut))
        return lines + sorted(f"{name}: {what}" for name, (_, what) in zip(names, cut, strict=True))


def _residents(leader: Leader) -> list[str]:
    """The names of the resident actors whose state is not committed."""
    residents = (each for worker in leader.scheduler.workers() for each in worker.residents)
    committed = (State.SUSPENDED, State.DELETING)
    return [f"{each.atespace}/{each.name}" for each in residents if each.state not in committed]


async def _name(leader: Leader, actor: str) -> str:
    with suppress(SchedulerError, TimeoutError):
        async with asyncio.timeout(2):
            return str(await leader.scheduler.get_by_id(actor))
    return f"the actor with the id {actor}"


def _summary(failures: dict[str, str]) -> str:
    named = [f"{actor}: {why}" for actor, why in sorted(failures.items())[:MAX_NAMED_FAILURES]]
    more = len(failures) - len(named)
    count = f" ({len(failures)} in all)" if more else ""
    return f"not every actor could be suspended{count}. " + "; ".join(named)
