"""Turns a trace's lines into OpenTelemetry spans, in OTLP's JSON encoding. No I/O.

The trace is a root span with a child for each line. A line with `seconds` is a span that ends at the line's
time, and the others have no length. Ids are derived, so exporting twice gives the same spans.
"""

from __future__ import annotations

import hashlib
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from substrate.traces.lines import Fields
from substrate.traces.segments import TraceId

_INTERNAL, _CLIENT = 1, 3  # Kinds of span.
_ERROR = 2
_EPOCH = datetime.fromtimestamp(0, UTC)
_LEFT_OUT = ("time", "seconds", "request", "response", "events")
_FAILURES = ("wake-failed", "suspend-failed", "refused", "failed")
# OpenTelemetry's own names for our fields, by kind of line.
_NAMES = {
    "model-call": {
        "model_id": "gen_ai.request.model",
        "provider": "gen_ai.provider.name",
        "prompt_tokens": "gen_ai.usage.input_tokens",
        "completion_tokens": "gen_ai.usage.output_tokens",
        "status": "http.response.status_code",
    },
    "connection": {"host": "server.address", "port": "server.port"},
    "command": {"command": "process.command_args", "exit_code": "process.exit.code"},
}


class Spans:
    """Each method returns one `ExportTraceServiceRequest`, as a line of JSON."""

    def __init__(self, trace: TraceId) -> None:
        self._trace = trace
        self._start = self._end = 0
        self._failed = False

    def of(self, lines: bytes) -> bytes:
        return self._request([self._span(msgspec.json.decode(line)) for line in lines.splitlines()])

    def root(self) -> bytes:
        """The span that covers all the others, so it comes last."""
        span = _ids(self._trace, 0) | _period(self._start, self._end) | {"name": self._trace.name}
        status = {"status": {"code": _ERROR}} if self._failed else {}
        return self._request([span | {"kind": _INTERNAL} | status]) if self._end else b""

    def _span(self, line: Fields) -> Fields:
        end = (datetime.fromisoformat(line["time"]) - _EPOCH) // timedelta(microseconds=1) * 1000
        start = end - int(line.get("seconds", 0) * 1e9)
        self._start, self._end = min(self._start or start, start), max(self._end, end)
        kind, names = line["kind"], _NAMES.get(line["kind"], {})
        if "phase" in line:
            self._failed = line["phase"] == "Failed"
        fields = {names.get(name, f"ax.{name}"): line[name] for name in line if name not in _LEFT_OUT}
        name = f"{kind} {line.get('phase') or line.get('event') or ''}".strip()
        if kind == "model-call":
            fields["gen_ai.operation.name"] = "chat"
            name = f"chat {line.get('model_id') or line.get('model')}"
        span = _ids(self._trace, line["seq"]) | _period(start, end)
        span |= {
            "parentSpanId": _ids(self._trace, 0)["spanId"],
            "name": name,
            "kind": _CLIENT if kind in ("model-call", "connection") else _INTERNAL,
            "attributes": _attributes(fields),
        }
        if _has_failed(line):
            span["status"] = {"code": _ERROR, "message": str(line.get("error") or line.get("reason") or "")}
        if kind == "fork" and "parent" in line:
            parent = TraceId(self._trace.atespace, line["parent"], line["parent_id"])
            span["links"] = [_ids(parent, line["parent_seq"])]
        return span

    def _request(self, spans: list[Fields]) -> bytes:
        atespace, name, owner = self._trace
        source = {"service.name": name, "service.namespace": atespace, "service.instance.id": owner}
        scoped = [{"scope": {"name": "ax-substrate"}, "spans": spans}]
        resource = {"resource": {"attributes": _attributes(source)}, "scopeSpans": scoped}
        return msgspec.json.encode({"resourceSpans": [resource]}) + b"\n"


def _has_failed(line: Fields) -> bool:
    refused = line["kind"] == "model-call" and line.get("status", 0) >= 400
    failed = line.get("event") in _FAILURES or line.get("phase") == "Failed"
    return bool(line.get("error") or line.get("exit_code") or refused or failed)


def _ids(trace: TraceId, seq: int) -> Fields:
    return {
        "traceId": hashlib.sha256(str(trace).encode()).hexdigest()[:32],
        "spanId": hashlib.sha256(f"{trace}/{seq}".encode()).hexdigest()[:16],
    }


def _period(start: int, end: int) -> Fields:
    return {"startTimeUnixNano": str(start), "endTimeUnixNano": str(end)}


def _attributes(fields: Fields) -> list[Fields]:
    return [{"key": key, "value": _value(value)} for key, value in fields.items() if value is not None]


def _value(value: Any) -> Fields:
    match value:
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():
            return {"doubleValue": value}
        case list():
            return {"arrayValue": {"values": [_value(each) for each in value]}}
        case dict():
            return {"kvlistValue": {"values": _attributes(value)}}
    return {"stringValue": str(value)}
