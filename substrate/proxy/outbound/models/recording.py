"""A model call's line in its actor's trace and, with `record`, its request and reply. No I/O."""

from __future__ import annotations

import re
import time
from http.client import responses
from typing import Any

import msgspec

from scheduler import Actor
from substrate.model.providers import Api, Json
from substrate.proxy.outbound.connection import spec_of
from substrate.proxy.outbound.models.assembly import assemble
from substrate.proxy.outbound.models.meter import MAX_BUFFER_BYTES, events_data
from substrate.traces.recorder import Traces

REDACTED = "[redacted]"
MAX_ERROR_BYTES = 16 << 10
SHORTEST_KEY = 6  # A shorter one, such as "none", is a stand-in, and removing it would damage the text.
_ERROR = re.compile(rb'"error"(?!: ?null)')


class Recording:
    """Collects what is known of one call. Bodies are only kept here: a thread parses them later."""

    def __init__(self, traces: Traces, actor: Actor, fields: Json) -> None:
        self.fields = fields
        self.keeps_bodies = spec_of(actor.spec).access.record
        self.key = ""
        self.is_sent = False
        self._traces, self._actor, self._began = traces, actor, time.monotonic()
        self._api: Api | None = None
        self._request, self._reply = b"", bytearray()
        self._tail = bytearray()  # The end of the reply, where an error is.
        self._finished = False

    def set_request(self, api: Api, body: bytes) -> None:
        self._api, self._request = api, body if self.keeps_bodies else b""

    def add_reply(self, piece: bytes) -> None:
        if self.keeps_bodies and len(self._reply) <= MAX_BUFFER_BYTES:
            self._reply += piece
        self._tail += piece[-MAX_ERROR_BYTES:]
        del self._tail[:-MAX_ERROR_BYTES]

    def provider_error(self) -> str:
        """The status of a reply that was no success and, if it has the usual JSON form, its message."""
        status, body = self.fields["status"], _parse(bytes(self._tail))
        summary = f"{status} {responses.get(status, '')}".strip()
        match body[0] if isinstance(body, list) and body else body:
            case {"error": {"message": str(message)}} | {"error": str(message)} | {"message": str(message)}:
                return f"{summary}: {self._clean(message)}"
        return summary

    def error_in_reply(self) -> str:
        """The message of an error that ended a reply whose status was a success. Empty if none did."""
        if not _ERROR.search(tail := bytes(self._tail)):
            return ""
        for data in events_data(tail) if self.fields.get("streamed") else [tail]:
            match _parse(data):
                case (
                    {"error": {"message": str(message)}}
                    | {"error": str(message)}
                    | {"type": "error", "message": str(message)}
                    | {"response": {"error": {"message": str(message)}}}
                    | [*_, {"error": {"message": str(message)}}]
                ):
                    return str(self._clean(message))
        return ""

    def finish(self, error: str = "") -> None:
        """Add the line, unless that has been done."""
        if not self._finished:
            self._finished = True
            self.fields["seconds"] = round(time.monotonic() - self._began, 6)
            if error:
                self.fields["error"] = error
            self._traces.add_later(
                self._actor, "model-call", self._line, len(self._request) + len(self._reply)
            )

    def _line(self) -> Json:
        line, reply = dict(self.fields), self._reply.decode(errors="replace")
        if self._request:
            has_key = self._has_key(self._request)
            line["request"] = self._clean(_parse(self._request)) if has_key else msgspec.Raw(self._request)
        if not self._api or not reply:
            return line
        if len(self._reply) > MAX_BUFFER_BYTES:
            line["truncated"] = True
        events = (
            [*map(_parse, events_data(reply.encode()))] if line.get("streamed") else _parse(reply.encode())
        )
        if not isinstance(events, list):  # Google also streams as one JSON array.
            return line | {"response": self._clean(events)}
        events = self._clean([event for event in events if event != "[DONE]"])
        response = assemble(self._api, events)
        if self._has_key(msgspec.json.encode(response)):  # It is spread over several events.
            return line | {"response": self._clean(response)}
        return line | {"response": response, "events": events}

    def _has_key(self, encoded: bytes) -> bool:
        return len(self.key) >= SHORTEST_KEY and msgspec.json.encode(self.key)[1:-1] in encoded

    def _clean(self, value: Any) -> Any:
        """Without the key, which a provider may quote in an error."""
        return _replaced(value, self.key) if self._has_key(msgspec.json.encode(value)) else value


def _parse(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return data.decode(errors="replace")


def _replaced(value: Any, key: str) -> Any:
    match value:
        case str():
            return value.replace(key, REDACTED)
        case list():
            return [_replaced(each, key) for each in value]
        case dict():
            return {_replaced(name, key): _replaced(each, key) for name, each in value.items()}
    return value
