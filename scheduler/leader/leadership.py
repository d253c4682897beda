"""One term as leader: its lease, its tasks, and its batched writes to Redis."""

from __future__ import annotations

import asyncio
import base64
import functools
import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from random import Random
from typing import Any, TypeVar

from scheduler.errors import AlreadyExists, Deposed, NotFound, SchedulerError, Timeout, Unavailable
from scheduler.policy import Policy, backoff
from scheduler.records.protocol import Change, Outcome, Records, Refusal, Term
from scheduler.views import Event, Observer

log = logging.getLogger("scheduler")
T = TypeVar("T")

_BATCH_ACTORS = 2000  # Redis serves nobody else while it runs a batch.
# With this many callers waiting, a batch's own cost matters more than a moment's delay.
_MANY_CALLERS, _BATCH_DELAY_SECONDS = 12, 0.004


def _time_out(answer: asyncio.Future[Any], message: str) -> None:
    if not answer.done():
        answer.set_exception(Timeout(message))


class Leadership:
    def __init__(
        self,
        records: Records,
        policy: Policy,
        observer: Observer | None,
        wall: Callable[[], float],
        random: Random,
    ) -> None:
        self.records = records
        self.policy = policy
        self.wall = wall
        self.now: Callable[[], float] = asyncio.get_running_loop().time
        self.term = Term(0, "")
        self.ended = asyncio.Event()
        self.quota_refusals: Counter[str] = Counter()  # By quota.
        self._observer = observer
        self.random = random
        self._refusal: str | None = "this server does not lead the cluster"
        self._valid_until = -math.inf
        self._extended = asyncio.Event()
        self._outage: str | None = None
        self._tasks: dict[asyncio.Task[Any], str] = {}  # Each with the id of its actor, if it has one.
        self._callers: dict[asyncio.Future[Any], None] = {}
        self._unwritten: list[tuple[Change, asyncio.Future[Outcome]]] = []
        self._writable = asyncio.Event()
        self._gathered: asyncio.Event | None = None

    def new_id(self) -> str:
        return base64.b32encode(self.random.randbytes(10)).decode().lower()

    def emit(self, event: Event) -> None:
        if self._observer is not None:
            try:
                self._observer.event(event)
            except Exception:
                log.exception("the observer failed", extra={"actor": event.actor.id, "operation": event.kind})

    # The lease

    @property
    def leading(self) -> bool:
        return self._refusal is None

    @property
    def available(self) -> bool:
        return self.leading and self.now() < self._valid_until

    def require_leading(self) -> None:
        if self._refusal is not None:
            raise Unavailable(self._refusal)

    def require_records(self) -> None:
        self.require_leading()
        if self._outage is not None:
            raise Unavailable(self._outage)

    async def acquire(self, address: str) -> None:
        token = self.new_id()
        while not self.ended.is_set():
            sent = self.now()
            try:
                term = await self.records.acquire(token, address, self.policy.leader_lease)
            except Unavailable as error:
                log.warning("waiting to lead: %s", error)
                await asyncio.sleep(1.0)
                continue
            if term is not None and not self.ended.is_set():
                self.term = term
                self._valid_until = sent + self.policy.leader_lease
                self.keep_running(self._extend(address))
                self.keep_running(self._write_batches())
                return
            await asyncio.sleep(self.policy.poll_every)
        self.require_leading()

    def open(self) -> None:
        """Begin to take calls."""
        if not self.ended.is_set():
            self._refusal = None

    async def _extend(self, address: str) -> None:
        lease = self.policy.leader_lease
        while True:
            await asyncio.sleep(min(lease / 5, self.policy.poll_every) if self._outage else lease / 5)
            sent = self.now()
            try:
                await self.records.extend(self.term, address, lease)
            except Deposed:
                raise
            except Unavailable as error:
                if self.now() - (self._valid_until - lease) >= self.policy.outage_timeout:
                    self._outage = str(error)
                    self._refuse_callers(f"{error}; an operation that had begun goes on when it is back")
            else:
                self._valid_until, self._outage = sent + lease, None
                self._extended.set()

    async def confirm(self) -> None:
        """Wait until no other scheduler can be leading. Every call to a worker does."""
        while self.now() >= self._valid_until:
            self._extended.clear()
            await self._extended.wait()

    def end(self, reason: str) -> None:
        """Stop leading, and cancel every task. The next leader reconciles what was half done."""
        if not self.ended.is_set():
            self._refusal = reason
            self._refuse_callers(reason)
            for task in self._tasks:
                task.cancel()
            self.ended.set()

    async def join(self) -> None:
        await asyncio.gather(*self._tasks, return_exceptions=True)

    # Tasks, and those who wait for them

    def spawn(self, work: Coroutine[Any, Any, T], actor: str = "") -> asyncio.Task[T]:
        """Run `work` until it is done or the term ends, whatever becomes of the caller."""
        task = asyncio.create_task(work)
        self._tasks[task] = actor
        task.add_done_callback(self._reap)
        if self.ended.is_set():
            task.cancel()
        return task

    def keep_running(self, loop: Coroutine[Any, Any, None]) -> None:
        """Spawn a loop without which this scheduler must not lead."""
        self.spawn(loop).add_done_callback(lambda _: self.end("this server no longer leads the cluster"))

    def _reap(self, task: asyncio.Task[Any]) -> None:
        actor = self._tasks.pop(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Deposed):
            self.end(str(error))
        elif error is not None and not isinstance(error, SchedulerError):
            operation = getattr(task.get_coro(), "__qualname__", "")
            log.error("an operation failed", exc_info=error, extra={"actor": actor, "operation": operation})

    async def result(self, task: asyncio.Task[T]) -> T:
        """Wait for a spawned task without being able to cancel it."""
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        def relay(_: object) -> None:
            if answer.done():
                return
            if task.cancelled():
                answer.set_exception(Unavailable(self._refusal or "the operation was cancelled"))
            elif (error := task.exception()) is not None:
                answer.set_exception(error)
            else:
                answer.set_result(task.result())

        task.add_done_callback(relay)
        return await self.wait(answer)

    async def wait(self, answer: asyncio.Future[T], timeout: float | None = None, late: str = "") -> T:
        """Wait for `answer`, until the caller's timeout, the end of the term or a long Redis outage."""
        self._callers[answer] = None
        timer = None if timeout is None else answer.get_loop().call_later(timeout, _time_out, answer, late)
        try:
            return await answer
        finally:
            del self._callers[answer]
            if timer:
                timer.cancel()

    def _refuse_callers(self, reason: str) -> None:
        for answer in self._callers:
            if not answer.done():
                answer.set_exception(Unavailable(reason))

    # Batches

    @property
    def batch_delay(self) -> float:
        """How long work should gather before a batch of it is done. 0 unless many callers wait."""
        return _BATCH_DELAY_SECONDS if len(self._callers) >= _MANY_CALLERS else 0.0

    async def gather(self) -> None:
        """Wait for at most `batch_delay`. All who wait go on together, so that they share round trips."""
        if not (delay := self.batch_delay):
            return
        if self._gathered is None or self._gathered.is_set():
            self._gathered = asyncio.Event()
            asyncio.get_running_loop().call_later(delay, self._gathered.set)
        await self._gathered.wait()

    # Writes

    async def retry(self, call: Callable[[], Awaitable[T]]) -> T:
        """Repeat a call to the records until it is answered."""
        attempt = 0
        while True:
            try:
                return await call()
            except Deposed as error:
                raise self._step_down(error) from None
            except Unavailable as error:
                if attempt == 0:
                    log.warning("%s; retrying", error)
                await asyncio.sleep(backoff(attempt, 0.02, 0.5))
                attempt += 1

    async def write(self, change: Change) -> Outcome:
        """Apply `change` exactly once, however long Redis is away."""
        written: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._unwritten.append((change, written))
        self._writable.set()
        outcome = await written
        match outcome.refusal:
            case None:
                pass
            case Refusal.NAME_TAKEN:
                raise AlreadyExists(f"actor {outcome.subject} already exists")
            case Refusal.UNREFERENCED:
                raise NotFound(
                    f"snapshot {outcome.subject!r} does not exist, or nothing refers to it any more"
                )
            case Refusal.STALE:
                # Only the leader writes, so Redis has lost writes. A new term starts from what it holds.
                cause = f"the record of actor {outcome.subject} changed behind this server's back"
                raise self._step_down(Deposed(cause))
        return outcome

    def _step_down(self, error: Deposed) -> Deposed:
        """End the term before the error frees an actor's lock, which would expose a half-done operation."""
        self.end(str(error))
        return error

    async def _write_batches(self) -> None:
        sequence = 0
        while True:
            await self._writable.wait()
            if delay := self.batch_delay:
                await asyncio.sleep(delay)
            size = count = 0
            while count < len(self._unwritten) and size < _BATCH_ACTORS:
                size += max(1, len(self._unwritten[count][0].actors))
                count += 1
            batch, self._unwritten = self._unwritten[:count], self._unwritten[count:]
            if not self._unwritten:
                self._writable.clear()
            sequence += 1
            send = functools.partial(self.records.write, self.term, sequence, [change for change, _ in batch])
            for (_, written), outcome in zip(batch, await self.retry(send), strict=True):
                if not written.done():
                    written.set_result(outcome)
