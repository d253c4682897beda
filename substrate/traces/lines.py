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
RECENT_SENDERS = 8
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
    sender: str = ""  # The peer that sent it, and its number there. A peer may send a line again.
    number: int = 0

    @property
    def size(self) -> int:
        if isinstance(self.fields, bytes) and not self.bulk:
            return _OVERHEAD + len(self.fields)
        return 5 * _OVERHEAD


def encode(fields: Mapping[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(fields)
    except UnicodeEncodeError:  # A lone surrogate, which no JSON reader need accept.
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def content_of(line: Line) -> tuple[str, bytes]:
    """Its kind, and its fields as JSON."""
    try:
        return line.kind, line.fields if isinstance(line.fields, bytes) else encode(line.fields())
    except Exception:  # One line must not hold up every trace.
        log.exception("a line of a trace could not be written")
        return "gap", encode({"lines": 1, "reason": f"a {line.kind} line could not be written"})


def render(line: Line) -> bytes:
    kind, fields = content_of(line)
    time = datetime.fromtimestamp(line.time, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    start = encode({"seq": line.seq, "time": time, "kind": kind})
    return b"%s%s%s\n" % (start[:-1], b"," * (fields != b"{}"), fields[1:])


def pack(segment: Segment, batch: Mapping[TraceId, list[Line]], heads: Mapping[TraceId, Head]) -> None:
    """Append each trace's lines to the segment, and update its head."""
    batch = {trace: [line for line in lines if _admit(line, heads[trace])] for trace, lines in batch.items()}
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


def _admit(line: Line, head: Head) -> bool:
    """Whether the trace lacks this line. If so, the head takes its number."""
    if line.sender:
        if line.number <= head.senders.get(line.sender, 0):
            return False
        head.senders.pop(line.sender, None)
        head.senders[line.sender] = line.number
        if len(head.senders) > RECENT_SENDERS:
            del head.senders[next(iter(head.senders))]
    return True
