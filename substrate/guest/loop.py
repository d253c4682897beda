"""A tiny coroutine loop on poll(2). asyncio would add megabytes to every snapshot."""

from __future__ import annotations

import select
import sys
import time
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator


class Cancelled(BaseException):
    pass


_ready: deque[Task] = deque()
_polling: dict[Task, tuple[int, int]] = {}
_deadlines: dict[Task, float] = {}
_skipped = 0.0
_current: Task


def now() -> float:
    """A clock that stands still while the sandbox is suspended, or kept from running."""
    return time.monotonic() - _skipped


def current() -> Task:
    return _current


def skip(seconds: float) -> None:
    global _skipped
    _skipped += seconds


class Task:
    def __init__(self, coroutine: Coroutine[None, None, object]) -> None:
        self._coroutine = coroutine
        self._waiting = self._cancelled = self._timed_out = self.done = False
        self._finished = Signal()
        _ready.append(self)

    def wake(self, timed_out: bool = False) -> None:
        if self._waiting:
            self._waiting, self._timed_out = False, timed_out
            _polling.pop(self, None)
            _deadlines.pop(self, None)
            _ready.append(self)

    def cancel(self) -> None:
        self._cancelled = True
        self.wake()

    async def join(self) -> None:
        await self._finished.until(lambda: self.done)

    def _step(self) -> None:
        global _current
        _current = self
        cancelled, self._cancelled = self._cancelled, False
        try:
            self._coroutine.throw(Cancelled()) if cancelled else self._coroutine.send(None)
        except (StopIteration, Cancelled):
            pass
        except Exception as error:
            print(f"guest task failed: {error!r}", file=sys.stderr)
        else:
            if self._cancelled:
                self.wake()
            return
        self.done = True
        self._finished.notify()


@types.coroutine
def _wait(timeout: float | None) -> Generator[None, None, bool]:
    task = _current
    task._waiting = True
    if timeout is not None:
        _deadlines[task] = now() + timeout
    yield
    return not task._timed_out


class Signal:
    """A condition variable: wakes its waiters, so that they check their condition again."""

    def __init__(self) -> None:
        self._waiters: set[Task] = set()

    def notify(self) -> None:
        for task in self._waiters:
            task.wake()

    async def until(self, holds: Callable[[], object], timeout: float | None = None) -> bool:
        task = _current
        deadline = None if timeout is None else now() + timeout
        self._waiters.add(task)
        try:
            while not holds():
                if not await _wait(None if deadline is None else deadline - now()):
                    return bool(holds())
            return True
        finally:
            self._waiters.discard(task)


async def sleep(seconds: float) -> None:
    await _wait(seconds)


async def readable(descriptor: int, timeout: float | None = None) -> bool:
    _polling[_current] = descriptor, select.POLLIN
    return await _wait(timeout)


async def writable(descriptor: int, timeout: float | None = None) -> bool:
    _polling[_current] = descriptor, select.POLLOUT
    return await _wait(timeout)


def run(main: Task) -> None:
    while True:
        _run_ready()
        if main.done:
            return
        _poll(min(max(0.0, min(_deadlines.values()) - now()), 3600) if _deadlines else None)
        if _deadlines and min(_deadlines.values()) <= (moment := time.monotonic()) - _skipped:
            # The host may have written that the sandbox was frozen, which puts the deadlines off.
            _poll(0)
            _run_ready()
            for task in [task for task, deadline in _deadlines.items() if deadline <= moment - _skipped]:
                task.wake(timed_out=True)


def _run_ready() -> None:
    while _ready:
        _ready.popleft()._step()


def _poll(seconds: float | None) -> None:
    wanted: dict[int, int] = {}
    for descriptor, events in _polling.values():
        wanted[descriptor] = wanted.get(descriptor, 0) | events
    poller = select.poll()
    for descriptor, events in wanted.items():
        poller.register(descriptor, events)
    happened = dict(poller.poll(None if seconds is None else seconds * 1000))
    broken = select.POLLERR | select.POLLHUP | select.POLLNVAL
    for task, (descriptor, events) in list(_polling.items()):
        if happened.get(descriptor, 0) & (events | broken):
            task.wake()
