"""The channel's wire format, shared by the guest and the host. See docs/internals/guest-protocol.md."""

from __future__ import annotations

import struct

VERSION = 1

HEADER = struct.Struct("!BQI")  # kind, stream, payload length
MAX_PAYLOAD = 4 << 20
MAX_DATA = 64 << 10
WINDOW = 256 << 10  # What each side of a stream may send before it gets credit.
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


def encode(kind: int, stream: int = 0, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, stream, len(payload)) + payload


def is_stream_frame(kind: int) -> bool:
    return OPEN <= kind <= CREDIT


class Decoder:
    """Splits bytes into (kind, number, payload). Frames and process records have the same shape."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[tuple[int, int, bytes]]:
        pending = self._pending
        pending += data
        frames = []
        start = 0
        while len(pending) - start >= HEADER.size:
            kind, number, length = HEADER.unpack_from(pending, start)
            if length > MAX_PAYLOAD:
                raise ProtocolError(f"a frame of {length} bytes is over the limit of {MAX_PAYLOAD}")
            end = start + HEADER.size + length
            if end > len(pending):
                break
            frames.append((kind, number, bytes(pending[start + HEADER.size : end])))
            start = end
        del pending[:start]
        return frames
