"""One end of a stream: its buffer, credit and closing. No I/O, so the guest and the server share it."""

from __future__ import annotations

from collections.abc import Callable

from . import frames
from .frames import ProtocolError


class Reset(Exception):
    """The stream was reset. `kind` names an error class of the host's, if one applies."""

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


class Flow:
    def __init__(self, stream: int, send: Callable[[bytes], None], window: int = frames.WINDOW) -> None:
        """`window` is how much the other end may send before it gets credit."""
        self.id = stream
        self.error: Reset | None = None
        self.peer_ended = self.ended = False
        # Set by a reader that waits. It is offered data as they arrive, and returns how much it took.
        self.outlet: Callable[[bytes | memoryview], int] | None = None
        self._send, self._window = send, window
        self._inbox = bytearray()
        self._credit = frames.WINDOW
        self._uncredited = 0  # Taken from the inbox, and not yet credited.

    @property
    def closed(self) -> bool:
        return self.error is not None or (self.ended and self.peer_ended)

    @property
    def is_overdrawn(self) -> bool:
        return self._credit < 0 and not self.closed

    def can_take(self) -> bool:
        return bool(self._inbox) or self.peer_ended or self.error is not None

    def can_put(self, overdraft: int = 0) -> bool:
        return self._credit + overdraft > 0 or self.error is not None

    def receive(self, kind: int, payload: bytes | memoryview) -> None:
        if kind == frames.DATA:
            if self.peer_ended or len(self._inbox) + self._uncredited + len(payload) > self._window:
                raise ProtocolError("data beyond the stream's credit or end")
            taken = self.outlet(payload) if self.outlet and not self._inbox else 0
            self._inbox += payload[taken:]
            if taken:
                self._give_credit(taken)
        elif kind == frames.END:
            self.peer_ended = True
        elif kind == frames.RESET:
            error_kind, _, message = bytes(payload[:4096]).decode(errors="replace").partition("\n")
            self.error = Reset(message, error_kind)
        elif kind == frames.CREDIT and len(payload) == frames.COUNT.size:
            self._credit += frames.COUNT.unpack(payload)[0]
            if self._credit > frames.WINDOW:
                raise ProtocolError("credit for data that was never sent")
        else:
            raise ProtocolError(f"a malformed stream frame of kind {kind}")

    def take(self) -> bytes:
        """Take the bytes. Requires `can_take`. What arrived before a reset comes before the error."""
        if not self._inbox and not self.peer_ended and self.error:
            raise self.error
        data = bytes(self._inbox)
        self._inbox.clear()
        self._give_credit(len(data))
        return data

    def put(self, data: memoryview, overdraft: int = 0) -> memoryview:
        """Send as much as the credit and `overdraft` allow, and return the rest. Requires `can_put`."""
        if self.error:
            raise self.error
        if self.ended:
            raise Reset("the stream was written to after its end")
        count = min(len(data), self._credit + overdraft)
        self._credit -= count
        self._send(frames.encode(frames.DATA, self.id, data[:count]))
        return data[count:]

    def end(self) -> None:
        if not self.ended and not self.error:
            self.ended = True
            self._send(frames.encode(frames.END, self.id))

    def reset(self, error: Reset) -> None:
        if not self.closed:
            self.error = error
            payload = f"{error.kind}\n{error}".encode(errors="replace")
            self._send(frames.encode(frames.RESET, self.id, payload))

    def _give_credit(self, taken: int) -> None:
        self._uncredited += taken
        if self._uncredited >= frames.WINDOW // 4 and not self.peer_ended and not self.error:
            self._send(frames.encode(frames.CREDIT, self.id, frames.COUNT.pack(self._uncredited)))
            self._uncredited = 0
