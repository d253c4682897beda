"""An activation's end of the channel. It acts only between calls, and the server saves only between them."""

from __future__ import annotations

import json
import os
import select
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from substrate.guest import frames
from substrate.guest.flow import Flow, Reset
from substrate.worker.sandbox.python.guest.actor import Actor

BEGUN = b"\0"  # Precedes the reply to a call with a timeout, which the server counts from then.
IDLE = b'{"turns":false}'
KEPT, NOT_KEPT = b'{"kept":true}', b'{"kept":false}'


@dataclass
class _Call:
    flow: Flow
    request: dict[str, Any]
    arguments: bytearray = field(default_factory=bytearray)
    unsent: memoryview | None = None


@dataclass
class Channel:
    _descriptor: int
    _actor: Actor
    _state_file: int
    _on_save: Callable[[], None]
    _calls: dict[int, _Call] = field(default_factory=dict)
    _decoder: frames.Decoder = field(default_factory=frames.Decoder)
    _incoming: deque[tuple[int, int, bytes]] = field(default_factory=deque)
    _outgoing: list[bytes] = field(default_factory=list)

    def run(self) -> None:
        """Serve frames until the worker closes the channel."""
        while self._read():
            while self._incoming:
                self._on_frame(*self._incoming.popleft())
                while call := self._next_call():
                    self._begin(call)
            self._flush()

    def _read(self) -> bool:
        data = os.read(self._descriptor, frames.MAX_DATA)
        self._incoming += self._decoder.feed(data)
        return bool(data)

    def _seconds_frozen(self) -> float:
        """How long the worker has kept this call from running, since this was last asked."""
        poller, known = select.poll(), len(self._incoming)
        poller.register(self._descriptor, select.POLLIN)
        while poller.poll(0) and self._read():
            pass
        return sum(number for kind, number, _ in list(self._incoming)[known:] if kind == frames.FROZEN) / 1e6

    def _flush(self) -> None:
        rest = memoryview(b"".join(self._outgoing))
        self._outgoing.clear()
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]

    def _on_frame(self, kind: int, number: int, payload: bytes) -> None:
        send = self._outgoing.append
        if kind == frames.OPEN:
            call = _Call(Flow(number, send), json.loads(payload.decode()))
            if call.request["op"] == "call":
                self._calls[number] = call
            else:
                call.flow.reset(Reset(f"a Python actor cannot {call.request['op']}", "InvalidArgument"))
        elif frames.is_stream_frame(kind) and number in self._calls:
            call = self._calls[number]
            call.flow.receive(kind, payload)
            self._advance(call)
            self._drop_if_closed(call)
        elif kind == frames.ATTACH:
            # No snapshot holds a call, so any that we have are from a server that has lost its link.
            send(frames.encode(frames.ATTACHED, number, NOT_KEPT if self._calls else KEPT))
            self._calls.clear()
        elif kind == frames.PROBE:
            send(frames.encode(frames.STATUS, number, IDLE))
        elif kind == frames.BARRIER:
            self._actor.save(self._state_file)
            self._on_save()
            send(frames.encode(frames.STATUS, number, IDLE))

    def _next_call(self) -> _Call | None:
        """Several servers may have sent one each. None begins until the last one's reply has left."""
        if any(call.unsent for call in self._calls.values()):
            return None
        return next((call for call in self._calls.values() if call.flow.peer_ended), None)

    def _begin(self, call: _Call) -> None:
        self._flush()
        try:
            call.unsent = memoryview(self._call(call))
        except Reset as refusal:
            call.flow.reset(refusal)
        self._advance(call)
        self._drop_if_closed(call)

    def _drop_if_closed(self, call: _Call) -> None:
        if call.flow.closed:
            del self._calls[call.flow.id]

    def _advance(self, call: _Call) -> None:
        flow = call.flow
        if flow.error:
            return
        if call.unsent is None:
            call.arguments += flow.take()
            return
        while call.unsent and flow.can_put():
            call.unsent = flow.put(call.unsent)
        if not call.unsent:
            flow.end()

    def _call(self, call: _Call) -> bytes:
        if call.request["timeout"]:
            call.flow.put(memoryview(BEGUN))
            self._flush()
        process = os.getpid()
        try:
            return self._actor.call(call.request, call.arguments, self._seconds_frozen)
        finally:
            if os.getpid() != process:  # The method forked, and this is its child.
                os._exit(0)
