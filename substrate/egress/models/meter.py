"""Reads token counts out of a reply as it passes. No I/O."""

from __future__ import annotations

import re
from contextlib import suppress

import msgspec

from substrate.egress.models.providers import Api, Json
from substrate.errors import ConnectionLost

MAX_HELD_BYTES = 128 << 20
BYTES_PER_TOKEN = 4

_EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_TEXT = re.compile(
    rb'"(?:text|content|delta|thinking|reasoning_content|arguments|partial_json)": ?"((?:[^"\\]|\\.)*+)"'
)
# The fields that add up to the prompt, and to the completion.
_FIELDS = {
    Api.MESSAGES: (
        ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"),
        ("output_tokens",),
    ),
    Api.CHAT: (("prompt_tokens",), ("completion_tokens",)),
    Api.RESPONSES: (("input_tokens",), ("output_tokens",)),
    Api.GENERATE: (
        ("promptTokenCount", "toolUsePromptTokenCount"),
        ("candidatesTokenCount", "thoughtsTokenCount"),
    ),
}


class Meter:
    def __init__(self, api: Api, request_bytes: int, *, events: bool, hide_usage: bool) -> None:
        self._api, self._request_bytes, self._events, self._hide_usage = (
            api,
            request_bytes,
            events,
            hide_usage,
        )
        self._held = bytearray()
        self._counts: dict[str, int] = {}
        self._text_bytes = 0
        self._finished = False
        self._provisional = False  # The counts are those that opened the stream.

    def feed(self, piece: bytes) -> bytes:
        """What to pass on now. An empty piece ends the reply."""
        searched = max(len(self._held) - 3, 0)
        self._held += piece
        if len(self._held) > MAX_HELD_BYTES:
            raise ConnectionLost(f"the model's reply is over the limit of {MAX_HELD_BYTES >> 20} MiB")
        self._finished = not piece
        if not self._events:
            if not piece:
                self._read(bytes(self._held))
                self._held.clear()
            return piece
        ends = (
            [found.end() for found in _EVENT_END.finditer(self._held, searched)]
            if piece
            else [len(self._held)]
        )
        events = [bytes(self._held[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
        del self._held[: ends[-1] if ends else 0]
        shown = [event for event in events if not self._read(_data(event))]
        return b"".join(shown) if self._hide_usage else piece

    def tokens(self) -> tuple[int, int]:
        """Prompt and completion. What the provider did not get to report is estimated from its size."""
        prompt, completion = (
            sum(self._counts.get(name, 0) for name in names) for names in _FIELDS[self._api]
        )
        if self._provisional or not (self._finished and self._counts):
            prompt = prompt or self._request_bytes // BYTES_PER_TOKEN
            completion = max(completion, -(-(self._text_bytes + len(self._held)) // BYTES_PER_TOKEN))
        return prompt, completion

    def _read(self, data: bytes) -> bool:
        """Returns whether it holds usage and nothing else."""
        self._text_bytes += sum(map(len, _TEXT.findall(data)))
        only_usage = False
        if b'"usage' in data:
            with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                decoded = msgspec.json.decode(data, type=Json | list[Json])
                for message in decoded if isinstance(decoded, list) else [decoded]:
                    only_usage = self._note(message) and not message.get("choices")
        return only_usage

    def _note(self, message: Json) -> bool:
        inner = message.get("message") or message.get("response")
        holder = inner if isinstance(inner, dict) else message
        usage = holder.get("usage") or holder.get("usageMetadata")
        if not isinstance(usage, dict):
            return False
        self._provisional = self._api is Api.MESSAGES and holder is not message
        # In every API a later count includes the earlier ones.
        self._counts |= {
            name: count for name, count in usage.items() if isinstance(count, int) and 0 < count < 1 << 32
        }
        return True


def _data(event: bytes) -> bytes:
    return b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:"))
