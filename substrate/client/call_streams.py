"""Sends a blocking client's calls to Python actors on open gRPC streams, while they follow closely.

A message on a stream costs the server about half of what a unary call does. To open one costs more than that.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

import grpc

CLOSELY_SECONDS = 0.05
# A stream takes calls for this long, so that none holds up a server that is stopping.
USE_SECONDS = 0.25


class _Stream:
    def __init__(self, start: Callable[[Iterator[Any]], Any]) -> None:
        self.requests = requests = SimpleQueue[Any]()
        self.call, self.use_until = start(iter(requests.get, None)), time.monotonic() + USE_SECONDS
        self.call.add_done_callback(lambda _: requests.put(None))  # Ends gRPC's thread that reads them.


class CallStreams:
    """Each stream carries one call at a time. `start` opens one, given its requests. Thread-safe."""

    def __init__(self, start: Callable[[Iterator[Any]], Any]) -> None:
        self._start = start
        self._idle: deque[_Stream] = deque()
        self._previous_began = -math.inf

    def call(self, request: Any, alone: Callable[[], Any]) -> Any:
        """The reply to a request. `alone` sends it as a unary call."""
        began = time.monotonic()
        reply = self._on_stream(request, began) if began - self._previous_began < CLOSELY_SECONDS else None
        reply = alone() if reply is None else reply
        self._previous_began = began
        return reply

    def _on_stream(self, request: Any, now: float) -> Any:
        """None if the call has not run: the server ends a stream without an error only between calls."""
        stream = self._take(now)
        try:
            stream.requests.put(request)
            reply = next(stream.call, None)
        except BaseException as error:
            stream.call.cancel()
            if isinstance(error, grpc.RpcError) and error.code() is grpc.StatusCode.UNIMPLEMENTED:
                return None  # Release 0.1.0 leads, as during an upgrade.
            raise
        self._idle.append(stream)
        return reply

    def _take(self, now: float) -> _Stream:
        while True:
            try:
                stream = self._idle.popleft()
            except IndexError:
                return _Stream(self._start)
            if now < stream.use_until and not stream.call.done():
                return stream
            stream.requests.put(None)
