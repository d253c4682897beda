"""Assembles a streamed reply's events into the message that the provider gives without streaming. No I/O."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import msgspec

from substrate.model.providers import Api, Json

_WHOLE = ("role", "id", "type", "format")  # Some servers repeat these in each delta.


def assemble(api: Api, events: list[Any]) -> Json | None:
    """The message so far, if the stream was cut. None if the events are not this API's."""
    try:
        return _ASSEMBLERS[api](copy.deepcopy([event for event in events if isinstance(event, dict)])) or None
    except (LookupError, TypeError, AttributeError):
        return None


def _present(fields: Json | None, *but: str) -> Json:
    return {name: value for name, value in (fields or {}).items() if value is not None and name not in but}


def _append(whole: Json, delta: Json) -> None:
    """Add a delta: text and lists grow, and a list's item with an `index` adds to the one with the same."""
    for name, value in delta.items():
        old = whole.get(name)
        if isinstance(value, str) and isinstance(old, str):
            whole[name] = (old or value) if name in _WHOLE else old + value
        elif isinstance(value, dict) and isinstance(old, dict):
            _append(old, value)
        elif isinstance(value, list):
            items = whole[name] = old or []
            for item in value:
                index = item.get("index") if isinstance(item, dict) else None
                same = index is not None and next((e for e in items if e.get("index") == index), None)
                _append(same, item) if same else items.append(item)
        elif value is not None or name not in whole:
            whole[name] = value


def _messages(events: list[Json]) -> Json:
    message: Json = {}
    blocks: dict[int, Json] = {}
    for event in events:
        match event.get("type"):
            case "message_start":
                message = event["message"]
            case "content_block_start":
                blocks[event["index"]] = event["content_block"]
            case "content_block_delta":
                delta = _present(event["delta"], "type")
                if "citation" in delta:
                    delta["citations"] = [delta.pop("citation")]
                _append(blocks[event["index"]], delta)
            case "message_delta":
                message |= event["delta"] | _present(event, "type", "delta", "usage")
                message["usage"] = _present(message.get("usage")) | _present(event.get("usage"))
    for block in blocks.values():
        if text := block.pop("partial_json", ""):
            try:
                block["input"] = msgspec.json.decode(text)
            except msgspec.DecodeError:  # The reply ended in the middle of it.
                block["partial_json"] = text
    return message and message | {"content": [*(message.get("content") or ()), *blocks.values()]}


def _chat(events: list[Json]) -> Json:
    completion: Json = {}
    choices: dict[int, Json] = {}
    for event in events:
        completion |= {name: value for name, value in _present(event, "obfuscation").items() if value != ""}
        for part in event.get("choices") or ():
            blank = {"index": part.get("index", 0), "message": {"role": "assistant", "content": None}}
            choice = choices.setdefault(blank["index"], blank | {"finish_reason": None})
            _append(choice, {"message": part.get("delta")} | {"logprobs": part.get("logprobs")})
            _append(choice, _present({"token_ids": part.get("token_ids")}))
            choice |= _present(part, "delta", "logprobs", "token_ids")
    for choice in choices.values():
        for call in choice["message"].get("tool_calls") or ():
            call.pop("index", None)
    return completion and completion | {
        "object": "chat.completion",
        "choices": [choices[index] for index in sorted(choices)],
    }


def _responses(events: list[Json]) -> Json:
    response: Json = {}
    items: dict[int, Json] = {}
    for event in events:
        response = event.get("response") or response
        if event.get("type") == "response.output_item.done":
            items[event.get("output_index", len(items))] = event["item"]
    return response and response | {"output": response.get("output") or [items[i] for i in sorted(items)]}


def _generate(events: list[Json]) -> Json:
    response: Json = {}
    candidates: dict[int, Json] = {}
    for event in events:
        response |= event
        for part in event.get("candidates") or ():
            candidate = candidates.setdefault(part.get("index", 0), {"content": {"parts": []}})
            candidate |= _present(part, "content")
            candidate["content"] |= _present(part.get("content"), "parts")
            for piece in _present(part.get("content")).get("parts", ()):
                _add_part(candidate["content"]["parts"], piece)
    return response | ({"candidates": [candidates[i] for i in sorted(candidates)]} if candidates else {})


def _add_part(parts: list[Json], part: Json) -> None:
    """Join plain text to the text before it. A part with a signature must be sent back as it came."""
    last = parts[-1] if parts else {}
    is_plain = all("text" in each and each.keys() <= {"text", "thought"} for each in (last, part))
    if is_plain and last.get("thought") == part.get("thought"):
        last["text"] += part["text"]
    else:
        parts.append(part)


_ASSEMBLERS: dict[Api, Callable[[list[Json]], Json]] = {
    Api.MESSAGES: _messages,
    Api.CHAT: _chat,
    Api.RESPONSES: _responses,
    Api.GENERATE: _generate,
}
