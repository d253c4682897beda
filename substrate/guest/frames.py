"""The channel's wire format, shared by the guest and the host. See docs/internals/guest-protocol.md."""

from __future__ import annotations

import struct

VERSION = 1

HEADER = struct.Struct("!BQI")  # kind, stream, payload length
MAX_PAYLOAD = 4 << 20
MAX_DATA = 64 << 10
WINDOW = 256 << 10  # What each side of a stream may send before it gets credit.
OVERDRAFT = 1792 << 10  # What the host may send beyond that, on one of an actor's outward connections.
MAX_STREAMS = 1024

# Stream frames. The host's streams have even ids, and the guest's odd ones.
OPEN, DATA, END, RESET, CREDIT = range(1, 6)
# Between the server and the guest.
ATTACH, ATTACHED, NOTICE = range(16, 19)
# Between the worker and the guest.
PROBE, BARRIER, STATUS, PROCEED, LOG, KILL, FROZEN = range(32, 39)

COUNT = struct.Struct("!I")  # CREDIT's payload.
# A process stream's DATA holds records, laid out like frames with an offset in place of the stream.
STDIN, STDOUT, STDERR, CONTROL, EXIT, STARTED = range(6)


class ProtocolError(Exception):
    pass


def encode(kind: int, stream: int = 0, payload: bytes | memoryview = b"") -> bytes:
    return HEADER.pack(kind, stream, len(payload)) + payload


def is_stream_frame(kind: int) -> bool:
    return OPEN <= kind <= CREDIT


def split(data: memoryview) -> tuple[list[tuple[int, int, memoryview]], int]:
    """The whole frames in `data` as (kind, number, payload), with nothing copied, and their total size."""
    frames = []
    start = 0
    while len(data) - start >= HEADER.size:
        kind, number, length = HEADER.unpack_from(data, start)
        if length > MAX_PAYLOAD:
            raise ProtocolError(f"a frame of {length} bytes is over the limit of {MAX_PAYLOAD}")
        end = start + HEADER.size + length
        if end > len(data):
            break
        frames.append((kind, number, data[start + HEADER.size : end]))
        start = end
    return frames, start


class Decoder:
    """Splits bytes into (kind, number, payload). Frames and process records have the same shape."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[tuple[int, int, bytes]]:
        self._pending += data
        views, size = split(memoryview(self._pending))
        frames = [(kind, number, bytes(payload)) for kind, number, payload in views]
        views.clear()  # A bytearray cannot shrink under a view.
        del self._pending[:size]
        return frames
