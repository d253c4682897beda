"""One process's end of its streams to one actor's guest. They stay open while it is suspended or moves.

Nothing is ever sent twice. We stop sending before a worker saves, and the link keeps order, so a snapshot
holds exactly the frames that were sent before it. What comes later waits in the backlog, which the streams'
credit bounds. We and the worker count bytes, and compare the counts at each handshake.
"""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any, Protocol

import msgspec

from scheduler import ActivationId
from substrate import errors
from substrate.guest import frames
from substrate.guest.flow import Flow, Reset
from substrate.guest.frames import ProtocolError
from substrate.protocol.messages import Streams

# A guest may not claim that the platform failed in any other way.
_GUEST_ERRORS = {
    kind.__name__: kind
    for kind in (
        *(errors.AlreadyExists, errors.Incompatible, errors.InvalidArgument, errors.IsAFolder),
        *(errors.PermissionDenied, errors.StartFailed, errors.Timeout, errors.UnknownUser),
    )
} | {"NotFound": errors.Missing, "NoCapacity": errors.NoCapacityByLimit}


def guest_error(reset: Reset) -> errors.Error:
    return _GUEST_ERRORS.get(reset.kind, errors.ConnectionLost)(str(reset) or "the connection was closed")


class FlowState(msgspec.Struct):
    credit: int
    owed: int
    inbox: bytes
    ended: bool
    peer_ended: bool


class SessionState(msgspec.Struct):
    """What another server needs to go on with some of a session's streams."""

    name: str
    incarnation: int
    sent: int
    received: int
    backlog: list[bytes]
    flows: dict[int, FlowState]


class StorableFlow(Flow):
    def state(self) -> FlowState:
        return FlowState(self._credit, self._uncredited, bytes(self._inbox), self.ended, self.peer_ended)

    def restore(self, state: FlowState) -> None:
        self._credit, self._uncredited, self._inbox = state.credit, state.owed, bytearray(state.inbox)
        self.ended, self.peer_ended = state.ended, state.peer_ended


class Stream:
    def __init__(self, session: Session, stream: int) -> None:
        self.flow = StorableFlow(stream, session.send)
        self.changed = asyncio.Event()
        self.failure: errors.Error | None = None  # Set when the cause lies on our side.
        self.inbound = False  # It carries a client's connection to a port of the actor.
        self.takes_overdraft = False  # The guest accepts more on it than its credit.
        self._session = session
        self._notice = ""

    async def read(self) -> bytes:
        await self.until(self.flow.can_take)
        try:
            return self.flow.take()
        except Reset as reset:
            raise self._error_for(reset) from None

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            await self.until(lambda: self.flow.can_put(self._session.overdraft_for(self)))
            try:
                rest = self.flow.put(rest, self._session.overdraft_for(self))
            except Reset as reset:
                raise self._error_for(reset) from None

    async def drain(self, buffer: bytearray, unless: Callable[[], bool] = lambda: False) -> None:
        """Write `buffer`, removing bytes as they go. Once `unless()` is true, stop when nothing more fits."""
        while buffer:
            await self.until(lambda: self.flow.can_put() or unless())
            if not self.flow.can_put():
                return
            piece = bytes(buffer[: frames.MAX_DATA])
            try:
                del buffer[: len(piece) - len(self.flow.put(memoryview(piece)))]
            except Reset as reset:
                buffer.clear()
                raise self._error_for(reset) from None

    def notify(self, notice: str) -> None:
        """Leave a message for the stream's reader, from our side."""
        self._notice = notice
        self.changed.set()

    async def next_notice(self) -> str:
        """Wait for a message from `notify`. Returns an empty one if data arrives first."""
        await self.until(lambda: bool(self._notice) or self.flow.can_take())
        notice, self._notice = self._notice, ""
        return notice

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Callable[[], None]:
        """Call back once the actor has had `seconds` in which it could run. Returns what cancels that."""
        loop, deadline = asyncio.get_running_loop(), self._session.running_time() + seconds
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if (left := deadline - self._session.running_time()) > 0:
                timer = loop.call_later(max(left, 0.05), check)
            else:
                callback()

        timer = loop.call_later(seconds, check)
        return lambda: timer.cancel()

    @contextmanager
    def timeout(self, seconds: float, error: errors.Error) -> Iterator[None]:
        """Fail the stream with `error` if the body outlasts `seconds` in which the actor could run."""
        cancel = self.call_later(seconds, lambda: self.fail(error))
        try:
            yield
        finally:
            cancel()

    def fail(self, error: errors.Error) -> None:
        """Reset it, and have its reader and writer raise `error`."""
        if not self.flow.error:
            self.failure = error
            self.reset(str(error))

    def write_eof(self) -> None:
        self.flow.end()
        self._session.on_stream_change(self)

    def reset(self, reason: str) -> None:
        """Abort the stream. An empty reason means that it is no longer needed, not that it failed."""
        self.flow.reset(Reset(reason))
        self._session.on_stream_change(self)

    async def wait_for_reset(self) -> None:
        await self.until(lambda: self.flow.error is not None)

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.changed.clear()
            await self.changed.wait()

    def _error_for(self, reset: Reset) -> errors.Error:
        if self.failure:
            return copy(self.failure)  # Each raise gets a traceback of its own.
        return guest_error(reset)


# Serves a stream that a guest opened. The request comes from the guest, so it may hold anything.
Service = Callable[["Session", Stream, dict[str, Any]], Awaitable[None]]


class Listener(Protocol):
    def opened(self, session: Session, stream: Stream, request: dict[str, Any]) -> None:
        """The guest opened a stream."""

    def noticed(self, session: Session, notice: dict[str, Any]) -> None: ...

    def wanted(self, session: Session) -> None:
        """Called when frames are waiting for an actor that is parked."""


class Session:
    def __init__(self, actor: str, incarnation: int, listener: Listener) -> None:
        self.actor, self.incarnation = actor, incarnation
        self.activation_id: ActivationId | None = None
        self.streams: dict[int, Stream] = {}
        self._listener = listener
        self._name = secrets.token_hex(8)
        self._transmit: Callable[[bytes], None] | None = None
        self._calls: set[int] = set()  # The streams that we opened, other than connections.
        self._paused = False
        self.stalled = False  # Its worker keeps the actor from running while a call is open.
        self._clock_stopped_at: float | None = None
        self._clock_lag = 0.0
        self.has_request = False  # The backlog holds data from a client's connection.
        self._backlog: list[bytes] = []
        self._unsent: set[int] = set()  # The streams that were opened into the backlog.
        self._borrower: Stream | None = None  # The last stream that was allowed an overdraft.
        self._unpause_on_answer = False
        self._sent = self._received = 0
        self._handshake_id = 0  # The ATTACH that awaits its answer. Frames before that are not for us.
        self._inherited: list[Stream] = []
        self.diverged = False  # The guest was found to have another history, so its streams were reset.

    def state(self, kept: Collection[int]) -> SessionState:
        """The session's state, with only the streams in `kept`. The guest is told that others were reset."""
        resets = [
            frames.encode(frames.RESET, number, b"\nthe server was stopped")
            for number in self.streams
            if number not in kept
        ]
        flows = {number: stream.flow.state() for number, stream in self.streams.items() if number in kept}
        backlog = self._backlog + resets
        return SessionState(self._name, self.incarnation, self._sent, self._received, backlog, flows)

    @classmethod
    def restore(cls, actor: str, state: SessionState, listener: Listener) -> Session:
        session = cls(actor, state.incarnation, listener)
        session._name, session._backlog = state.name, state.backlog
        session._sent, session._received = state.sent, state.received
        for number, flow in state.flows.items():
            session.streams[number] = Stream(session, number)
            session.streams[number].flow.restore(flow)
        return session

    @property
    def has_news(self) -> bool:
        """Whether the backlog has anything worth a wake: more than resets of finished streams."""
        return any(
            frame[0] != frames.RESET or frame[frames.HEADER.size :] != b"\n" for frame in self._backlog
        )

    @property
    def is_ready(self) -> bool:
        """Whether what is sent now goes straight to the actor's worker."""
        return self._transmit is not None and not self._paused

    @property
    def open_streams(self) -> Streams:
        return Streams.CALL if self._calls else Streams.CONNECTION if self.streams else Streams.NONE

    def running_time(self) -> float:
        """A clock that stands still while the actor is suspended, being saved, or kept from running."""
        return (self._clock_stopped_at or time.monotonic()) - self._clock_lag

    def set_stalled(self, stalled: bool) -> None:
        self.stalled = stalled
        self._update_clock()

    def open(self, request: Mapping[str, Any]) -> Stream:
        if len(self.streams) >= frames.MAX_STREAMS:
            raise errors.NoCapacityByLimit(f"the actor already has {frames.MAX_STREAMS} streams open")
        payload = msgspec.json.encode(request)
        if len(payload) > frames.MAX_PAYLOAD:
            raise errors.InvalidArgument("the command and its environment are over the limit of 4 MiB")
        number = secrets.randbits(63) << 1
        stream = self.streams[number] = Stream(self, number)
        stream.inbound = request.get("op") == "connect"
        if not stream.inbound:
            self._calls.add(number)
        self.send(frames.encode(frames.OPEN, number, payload))
        return stream

    def overdraft_for(self, stream: Stream) -> int:
        """What a stream may now send beyond its credit. Only one may at a time, and none into the backlog."""
        is_taken = self._borrower and self._borrower is not stream and self._borrower.flow.is_overdrawn
        if is_taken or not stream.takes_overdraft or not self.is_ready:
            return 0
        self._borrower = stream
        return frames.OVERDRAFT

    def send(self, frame: bytes) -> None:
        if self._transmit and not self._paused:
            self._sent += len(frame)
            self._transmit(frame)
            return
        self._backlog.append(frame)
        kind, number, _ = frames.HEADER.unpack_from(frame)
        if kind == frames.OPEN:
            self._unsent.add(number)
        self.has_request |= kind == frames.DATA and number in self.streams and self.streams[number].inbound
        if not self._transmit:
            self._listener.wanted(self)

    def on_stream_change(self, stream: Stream) -> None:
        stream.changed.set()
        if stream.flow.closed:
            before = self.open_streams
            self.streams.pop(stream.flow.id, None)
            self._calls.discard(stream.flow.id)
            # The worker sees any other change for itself.
            if self._transmit and (before, self.open_streams) == (Streams.CALL, Streams.CONNECTION):
                self._transmit(b"")

    def attach(
        self, activation_id: ActivationId, transmit: Callable[[bytes], None], *, pipelined: bool = True
    ) -> None:
        """`transmit` passes on `open_streams` too. It gets no bytes when only connections are left.

        Only the leader knows that the actor is there, and so may send before the handshake is answered.
        """
        self.activation_id, self._transmit, self.stalled = activation_id, transmit, False
        self._handshake_id, self._unpause_on_answer = secrets.randbits(63) + 1, not pipelined
        self._inherited = [stream for number, stream in self.streams.items() if number not in self._unsent]
        history = {"actor": self.actor, "session": self._name, "sent": self._sent, "received": self._received}
        transmit(frames.encode(frames.ATTACH, self._handshake_id, msgspec.json.encode(history)))
        self.unpause() if pipelined else self.pause()

    def pause(self) -> None:
        self._paused = True
        self._update_clock()

    def unpause(self) -> None:
        self._paused = False
        self._update_clock()
        backlog, self._backlog, self.has_request = self._backlog, [], False
        self._unsent.clear()
        for frame in backlog:
            self.send(frame)

    def detach(self) -> None:
        self.activation_id = self._transmit = None

    def end(self, failure: errors.Error) -> None:
        self.detach()
        self._backlog.clear()
        for stream in list(self.streams.values()):
            stream.failure, stream.flow.error = failure, Reset(str(failure))
            self.on_stream_change(stream)

    def receive(self, data: bytes) -> None:
        """Handle frames from the guest. Raises ProtocolError for any that break the protocol."""
        for kind, number, payload in frames.Decoder().feed(data):
            if kind == frames.ATTACHED and number == self._handshake_id:
                self._attached(bool(_decode(payload).get("kept")))
            elif self._handshake_id:
                continue
            elif kind == frames.NOTICE:
                self._listener.noticed(self, _decode(payload))
            elif frames.is_stream_frame(kind):
                self._received += frames.HEADER.size + len(payload)
                self._on_stream_frame(kind, number, payload)
            else:
                raise ProtocolError(f"a frame of the unknown kind {kind}")

    def _update_clock(self) -> None:
        if self._paused or self.stalled:
            self._clock_stopped_at = self._clock_stopped_at or time.monotonic()
        elif self._clock_stopped_at:
            self._clock_lag += time.monotonic() - self._clock_stopped_at
            self._clock_stopped_at = None

    def _attached(self, kept: bool) -> None:
        inherited, self._inherited, self._handshake_id = self._inherited, [], 0
        self.diverged |= bool(inherited) and not kept
        for stream in () if kept else inherited:
            stream.reset("the actor went back to a state from before this connection")
        if self._unpause_on_answer:
            self.unpause()

    def _on_stream_frame(self, kind: int, number: int, payload: bytes) -> None:
        if kind == frames.OPEN:
            # Both ends may be at their limit at once, and closings cross.
            if number % 2 == 0 or number in self.streams or len(self.streams) >= 2 * frames.MAX_STREAMS:
                raise ProtocolError("a stream with a wrong id, or too many streams")
            request = _decode(payload)
            self.streams[number] = Stream(self, number)
            self.streams[number].takes_overdraft = request.get("overdraft") is True
            self._listener.opened(self, self.streams[number], request)
        elif stream := self.streams.get(number):
            stream.flow.receive(kind, payload)
            self.on_stream_change(stream)


def _decode(payload: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(payload, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ProtocolError(f"a malformed message: {error}") from None
