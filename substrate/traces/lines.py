"""Numbers the lines that wait to be stored, and packs them into a segment. No I/O."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec

from substrate.traces.segments import Head, Segment, TraceId

log = logging.getLogger(__name__)

FRAME_BYTES = 1 << 20
_OVERHEAD = 200  # Of a `Line` in memory.

Fields = dict[str, Any]


@dataclass(slots=True)
class Line:
    time: float
    kind: str  # Empty for a position: it is not stored, and gets the number of the line before it.
    fields: bytes | Callable[[], Fields] = b"{}"  # A function runs in a thread, once lines have numbers.
    bulk: int = 0  # The bytes of recorded requests and replies that the function holds.
    ends: bool | None = None  # Whether the trace's owner has ended, if this line tells.
    seq: int = 0

    @property
    def size(self) -> int:
        return _OVERHEAD + (len(self.fields) if isinstance(self.fields, bytes) else 4 * _OVERHEAD)


def encode(fields: Mapping[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(fields)
    except UnicodeEncodeError:  # A lone surrogate, which no JSON reader need accept.
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def render(line: Line) -> bytes:
    try:
        kind, fields = line.kind, line.fields if isinstance(line.fields, bytes) else encode(line.fields())
    except Exception:  # One line must not hold up every trace.
        log.exception("a line of a trace could not be written")
        kind, fields = "gap", encode({"lines": 1, "reason": f"a {line.kind} line could not be written"})
    time = datetime.fromtimestamp(line.time, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    start = encode({"seq": line.seq, "time": time, "kind": kind})
    return b"%s%s%s\n" % (start[:-1], b"," * (fields != b"{}"), fields[1:])


def pack(segment: Segment, batch: Mapping[TraceId, list[Line]], heads: Mapping[TraceId, Head]) -> None:
    """Append each trace's lines to the segment, and update its head."""
    for trace, lines in batch.items():  # First, because a fork's line names a number in another trace.
        seq = heads[trace].last_seq
        for line in lines:
            line.seq = seq = seq + bool(line.kind)
    for trace, lines in batch.items():
        head, text = heads[trace], bytearray()
        for line in lines:
            head.ended = head.ended if line.ends is None else line.ends
            text += render(line) if line.kind else b""
            if text and (len(text) >= FRAME_BYTES or line is lines[-1]):
                segment.append(trace, head, bytes(text), line.seq)
                text.clear()
