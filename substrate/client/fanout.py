"""Running a function over forks of one actor, and leaving none of them behind."""

from __future__ import annotations

import asyncio
import atexit
import queue
import secrets
import threading
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic

from substrate.client import arguments, calls
from substrate.client.link import Link
from substrate.client.results import Item, Outcome, Value
from substrate.client.transport import BlockingTransport, finish
from substrate.errors import ConnectionLost, Error, InvalidArgument, RolledBackByLimit
from substrate.model import limits
from substrate.proto import control_pb2 as pb

DEFAULT_CONCURRENCY = 8
LOSS_SECONDS = 5

Report = Callable[[Outcome[Any, Any] | BaseException], None]


class Forks:
    """The forks that one `map` makes, identified by a label.

    Forking and sweeping block, on a transport of their own, so that they can finish when the caller is
    interrupted or its event loop is gone.
    """

    def __init__(
        self,
        parent: Link,
        items: Iterable[Any],
        concurrency: int,
        ttl: arguments.Duration | None,
        seeds: Iterable[int] | None,
    ) -> None:
        if isinstance(items, str | bytes):
            raise InvalidArgument("items must be a list, not a string")
        self.items = list(items)
        self.lanes = min(arguments.whole_number(concurrency, "concurrency"), len(self.items))
        self._ttl = arguments.seconds(ttl, "ttl")
        self._seeds = calls.seeds(seeds, len(self.items))
        self._parent = parent
        self._labels = {f"map-{secrets.token_hex(8)}": "child"}
        self._waiting: deque[tuple[int, Link]] = deque()
        self._forked: Future[None] = Future()
        self._swept = False

    def start(self) -> Future[None]:
        self._transport = BlockingTransport.acquire(self._parent.transport.endpoint)
        self._forked.set_running_or_notify_cancel()
        threading.Thread(target=self._fork, name="substrate-fork", daemon=True).start()
        atexit.register(self._sweep_at_exit)
        return self._forked

    async def work(self, function: Callable[[Link, Any], Awaitable[Any]], report: Report) -> None:
        """Run `function` on one waiting child after another. Reports each outcome, or what ended the work."""
        while True:
            try:
                index, child = self._waiting.popleft()
            except IndexError:
                return
            try:
                report(await _outcome(function, child, index, self.items[index]))
            except BaseException as error:
                report(error)
                return

    def sweep(self) -> None:
        if self._swept:
            return
        self._forked.exception()  # A fork outlives its caller, and would otherwise land after the sweep.
        self._waiting.clear()
        request = pb.ListRequest(atespace=self._parent.atespace, labels=self._labels)
        finish(self._transport.call("DeleteActors", request))
        self._swept = True
        atexit.unregister(self._sweep_at_exit)
        finish(self._transport.release())

    def _sweep_at_exit(self) -> None:
        with suppress(Error):  # A throwaway cluster has gone already, and its actors with it.
            self.sweep()
        self._swept = True  # gRPC cannot be used by a generator that is collected later than this.

    def _fork(self) -> None:
        parent = self._parent
        request = pb.ForkRequest(
            actor=parent.ref, count=len(self.items), labels=self._labels, ttl=self._ttl, seeds=self._seeds
        )
        try:
            children = finish(parent.call("Fork", request, self._transport)).actors
            self._waiting.extend(enumerate(Link.to(parent.transport, child) for child in children))
        except BaseException as error:
            self._forked.set_exception(error)
        else:
            self._forked.set_result(None)


async def _outcome(
    function: Callable[[Link, Item], Awaitable[Value]], child: Link, index: int, item: Item
) -> Outcome[Item, Value]:
    try:
        outcome = Outcome(index, item, None, await function(child, item))
    except ConnectionLost as error:
        outcome = Outcome(index, item, await _explained(error, child))
    except Exception as error:
        outcome = Outcome(index, item, error)
    with suppress(Error):  # The sweep tries again, and reports.
        await child.transport.call("DeleteActor", child.record)
    return outcome


async def _explained(error: ConnectionLost, child: Link) -> Error:
    """Find the cause of a lost connection, which may be a limit that the child broke."""
    with suppress(Error):  # A wake waits until a lost sandbox is on record.
        await child.transport.call("ResumeActor", pb.ResumeRequest(actor=child.record), timeout=LOSS_SECONDS)
    with suppress(Error):
        actor: pb.Actor = await child.transport.call("GetActor", child.record)
        if actor.rollbacks > child.rollbacks and limits.is_own(actor.last_error):
            explained = RolledBackByLimit(f"{error}: {actor.last_error}", rollbacks=actor.rollbacks)
            explained.__cause__ = error
            return explained
    return error


class Outcomes(Generic[Item, Value]):
    """An iterator that ends with the first loop over it, even while a variable still holds it."""

    def __init__(self, forks: Forks, function: Callable[[Link, Item], Value]) -> None:
        self._generator = _in_threads(forks, function)

    def __next__(self) -> Outcome[Item, Value]:
        return next(self._generator)

    def __iter__(self) -> Generator[Outcome[Item, Value]]:
        yield from self._generator

    def close(self) -> None:
        self._generator.close()


def _in_threads(forks: Forks, function: Callable[[Link, Item], Value]) -> Generator[Outcome[Item, Value]]:
    if not forks.items:
        return
    outcomes: queue.Queue[Outcome[Item, Value] | BaseException] = queue.Queue()

    async def apply(child: Link, item: Item) -> Value:
        return function(child, item)

    forked = forks.start()
    try:
        forked.result()
        # Daemons, so that Python does not wait for a function before it sweeps at exit.
        for _ in range(forks.lanes):
            lane = forks.work(apply, outcomes.put)
            threading.Thread(target=finish, args=(lane,), name="substrate-map", daemon=True).start()
        for _ in forks.items:
            if isinstance(outcome := outcomes.get(), BaseException):
                raise outcome
            yield outcome
    finally:
        forks.sweep()


async def in_tasks(
    forks: Forks, function: Callable[[Link, Item], Awaitable[Value]]
) -> AsyncGenerator[Outcome[Item, Value], None]:
    if not forks.items:
        return
    outcomes: asyncio.Queue[Outcome[Item, Value] | BaseException] = asyncio.Queue()
    lanes: list[asyncio.Task[None]] = []

    forked = forks.start()
    try:
        await asyncio.wrap_future(forked)
        lanes += [asyncio.create_task(forks.work(function, outcomes.put_nowait)) for _ in range(forks.lanes)]
        for _ in forks.items:
            if isinstance(outcome := await outcomes.get(), BaseException):
                raise outcome
            yield outcome
    finally:
        for task in lanes:
            task.cancel()
        await asyncio.to_thread(forks.sweep)
