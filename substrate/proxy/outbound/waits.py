"""Guests' streams that wait for a long time, as for a person. A server that stops hands them to the next."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec

from substrate.errors import ConnectionLost
from substrate.net.session import Service, Session, Stream
from substrate.system.background import until_one_ends
from substrate.system.tally import Tally

T = TypeVar("T")

EXPECTED_SECONDS = 3600  # So that such an actor leaves memory before one that waits for a model.


class KeptWait(msgspec.Struct):
    request: dict[str, Any]  # That opened the stream.
    received: bytes = b""  # What has been read from it and not yet answered.


class Waits:
    def __init__(self, expect_idle: Callable[[str, float], None]) -> None:
        self._expect_idle = expect_idle
        self._counts: Tally[str] = Tally()
        self.open: dict[Stream, tuple[str, KeptWait]] = {}  # With the actor's id.
        # What goes on with a kept stream, by the `op` that opened it.
        self.resumers: dict[str, Callable[[Session, Stream, KeptWait], Awaitable[None]]] = {}

    async def wait(self, actor: str, stream: Stream, kept: KeptWait, work: Coroutine[Any, Any, T]) -> T:
        """Await `work`. If the program closes its end first, cancel that and raise ConnectionLost."""
        results: list[T] = []

        async def finish() -> None:
            results.append(await work)

        def has_left() -> bool:
            return stream.flow.peer_ended or stream.flow.error is not None

        self._expect_idle(actor, EXPECTED_SECONDS)
        try:
            with self._counts.counting(actor), self.keeping(actor, stream, kept):
                await until_one_ends(finish(), stream.until(has_left))
        finally:
            if actor not in self._counts:
                self._expect_idle(actor, 0)
        if has_left():
            raise ConnectionLost("the program stopped waiting")
        return results[0]

    @contextmanager
    def keeping(self, actor: str, stream: Stream, kept: KeptWait) -> Iterator[None]:
        """If the server stops during the block, the next one goes on with this stream."""
        self.open[stream] = actor, kept
        try:
            yield
        finally:
            del self.open[stream]

    def resumer(self, kept: KeptWait) -> Service:
        return lambda session, stream, _: self.resumers[kept.request["op"]](session, stream, kept)
