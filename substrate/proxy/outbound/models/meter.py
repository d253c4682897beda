"""Reads token counts out of a reply as it passes. No I/O."""

from __future__ import annotations

import re
from contextlib import suppress

import msgspec

from substrate.errors import ConnectionLost
from substrate.model.providers import Api, Json
from substrate.proxy.outbound.models.requests import as_object

MAX_BUFFER_BYTES = 128 << 20
BYTES_PER_TOKEN = 4

_EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_TEXT = re.compile(
    rb'"(?:text|content|delta|thinking|reasoning(?:_content)?|arguments|partial_json)": ?"((?:[^"\\]|\\.)*+)"'
)
# What is billed and yet not shown in full: reasoning, and the provider's own work.
_HIDDEN = re.compile(rb'"type": ?"(?:thinking|redacted_thinking|reasoning|compaction)"')
_ENDED = re.compile(rb'"(?:finishReason|blockReason)": ?"')
_EMBEDDED = re.compile(rb'"(prompt_tokens|promptTokenCount)":\s*(\d{1,10})')
_END_BYTES = 4096
# The fields that add up to the prompt, and to the completion.
_FIELDS = {
    Api.MESSAGES: (
        ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"),
        ("output_tokens",),
    ),
    Api.CHAT: (("prompt_tokens",), ("completion_tokens",)),
    Api.RESPONSES: (("input_tokens",), ("output_tokens",)),
    Api.COMPACT: (("input_tokens",), ("output_tokens",)),
    Api.EMBED: (("prompt_tokens", "promptTokenCount"), ()),
    Api.GENERATE: (
        ("promptTokenCount", "toolUsePromptTokenCount"),
        ("candidatesTokenCount", "thoughtsTokenCount"),
    ),
}


class Meter:
    def __init__(self, api: Api, request_bytes: int, *, events: bool, hide_usage: bool) -> None:
        self._api, self._request_bytes = api, request_bytes
        self._events, self._hide_usage = events, hide_usage
        self._buffer = bytearray()
        self._counts: dict[str, int] = {}
        self._text_bytes = 0
        self._iterations: list[Json] = []
        self._counts_each_choice = False  # vLLM can put a choice's own count in each event, and the sum last.
        self.is_final = False  # The counts are those of the whole reply.
        self._hidden = not events or api in (Api.CHAT, Api.GENERATE)  # These two give no sign of reasoning.

    @property
    def hides_tokens(self) -> bool:
        """Whether a reply that broke off here may have cost more than its text shows."""
        return self._hidden and not self.is_final

    def feed(self, piece: bytes) -> bytes:
        """Read a piece of the reply, and return the bytes to pass on now. An empty piece ends the reply."""
        searched = max(len(self._buffer) - 3, 0)
        self._buffer += piece
        if len(self._buffer) > MAX_BUFFER_BYTES:
            raise ConnectionLost(f"the model's reply is over the limit of {MAX_BUFFER_BYTES >> 20} MiB")
        if not self._events:
            if not piece:
                self._read(bytes(self._buffer))
                self._buffer.clear()
                self.is_final = bool(self._counts)
            return piece
        ends = [found.end() for found in _EVENT_END.finditer(self._buffer, searched)]
        if not piece:
            ends = [len(self._buffer)]
        events = [bytes(self._buffer[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
        del self._buffer[: ends[-1] if ends else 0]
        # Only whole events, so that an error of ours can follow any of them.
        shown = [event for event in events if not (self._read(_data(event)) and self._hide_usage)]
        return b"".join(shown)

    def tokens(self) -> tuple[int, int]:
        """Prompt and completion tokens. Any that the provider did not report are estimated from sizes."""
        prompt, completion = self._reported()
        if not self.is_final:
            prompt = prompt or self._request_bytes // BYTES_PER_TOKEN
            completion = max(completion, -(-(self._text_bytes + len(self._buffer)) // BYTES_PER_TOKEN))
        return prompt, completion

    def most(self, most_input: int, most_output: int) -> int:
        """The most that a call with no final count can have used, given the bounds that it was sent with."""
        prompt, completion = self._reported()
        shown = max(completion, self._text_bytes + len(self._buffer))
        return (prompt or most_input) + (most_output if self._hidden else min(shown, most_output))

    def _reported(self) -> tuple[int, int]:
        prompt, completion = map(self._sum, _FIELDS[self._api])
        # Some servers leave reasoning out of the completion, though not out of the total.
        total = max(self._counts.get(name, 0) for name in ("total_tokens", "totalTokenCount"))
        return prompt, max(completion, total - prompt)

    def _sum(self, names: tuple[str, ...]) -> int:
        """Add up these counts, with the compactions, advisors and retries that Anthropic's totals omit."""
        main, listed = sum(self._counts.get(name, 0) for name in names), 0
        for iteration in self._iterations:
            used = sum(_counts(iteration).get(name, 0) for name in names)
            listed += used
            if iteration.get("type") not in ("message", "fallback_message"):
                main += used
        return max(main, listed)

    def _read(self, data: bytes) -> bool:
        """Take the counts from one event or whole reply. Returns whether it has usage and nothing else."""
        self._text_bytes += sum(map(len, _TEXT.findall(data)))
        self._hidden = self._hidden or bool(_HIDDEN.search(data))
        only_usage = False
        if b'"usage' in data:
            with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                decoded = msgspec.json.decode(data, type=Json | list[Json])
                for message in decoded if isinstance(decoded, list) else [decoded]:
                    only_usage = self._take_usage(message) and not message.get("choices")
        is_last = data.strip() == b"[DONE]" or (self._api is Api.GENERATE and _ENDED.search(data))
        self.is_final |= bool(self._counts and is_last)
        return only_usage

    def _take_usage(self, message: Json) -> bool:
        inner = message.get("message") or message.get("response")
        carrier = inner if isinstance(inner, dict) else message
        usage = carrier.get("usage") or carrier.get("usageMetadata")
        if not isinstance(usage, dict):
            return False
        # In every API a later count includes the earlier ones.
        self._counts |= _counts(usage)
        if isinstance(iterations := usage.get("iterations"), list) and iterations:
            self._iterations = [each for each in iterations if isinstance(each, dict)]
        choices = message.get("choices")
        ends_choice = isinstance(choices, list) and choices and as_object(choices[0]).get("finish_reason")
        self._counts_each_choice |= bool(choices and not ends_choice)
        unfinished = carrier.get("status") in ("queued", "in_progress")
        is_last = {
            Api.MESSAGES: carrier is message,  # The count that opens a stream is inside its message.
            Api.CHAT: not choices or (ends_choice and not self._counts_each_choice),
            Api.GENERATE: False,  # Each event has a count.
        }
        self.is_final = bool(self._counts and is_last.get(self._api, not unfinished))
        return True


class EmbeddingMeter(Meter):
    """Keeps only the reply's two ends, where the count is: the vectors can take hundreds of megabytes."""

    def __init__(self, request_bytes: int) -> None:
        super().__init__(Api.EMBED, request_bytes, events=False, hide_usage=False)
        self._ends = bytearray()

    def feed(self, piece: bytes) -> bytes:
        self._ends += piece
        del self._ends[_END_BYTES:-_END_BYTES]
        if not piece:
            self._counts = _counts({name.decode(): int(n) for name, n in _EMBEDDED.findall(self._ends)})
            self.is_final = bool(self._counts)
        return piece


def _counts(usage: Json) -> dict[str, int]:
    return {name: count for name, count in usage.items() if isinstance(count, int) and 0 < count < 1 << 32}


def events_data(stream: bytes) -> list[bytes]:
    """The data of each event in a stream of server-sent events."""
    return [data for event in _EVENT_END.split(stream) if (data := _data(event).strip())]


def _data(event: bytes) -> bytes:
    return b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:"))
