"""Prepares a request's body: a Model's parameters, and what metering needs. No I/O."""

from __future__ import annotations

import re
from http import HTTPStatus
from urllib.parse import parse_qsl, urlencode

from substrate.errors import PermissionDenied
from substrate.model.providers import Api, Json
from substrate.proxy.http.messages import Request, tokens

# Our name for a setting, by the other names that it goes by.
_ALIASES = {
    "max_output_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "stop_sequences": "stop",
    "system_instruction": "system",
    "instructions": "system",
}
# Each API's name for the settings that they do not all share. None: it has no such setting.
_PENALTIES: dict[str, str | None] = dict.fromkeys(("frequency_penalty", "presence_penalty", "seed"))
_SPELLINGS: dict[Api, dict[str, str | None]] = {
    Api.MESSAGES: {"stop": "stop_sequences", **_PENALTIES},
    Api.CHAT: {"max_tokens": "max_completion_tokens", "top_k": None, "reasoning": None, "text": None},
    Api.RESPONSES: {
        "max_tokens": "max_output_tokens",
        "system": "instructions",
        **dict.fromkeys(("top_k", "stop", "response_format", "n", "logit_bias")),
        **_PENALTIES,
    },
    Api.GENERATE: {
        "max_tokens": "max_output_tokens",
        "stop": "stop_sequences",
        "system": "system_instruction",
    },
}
_GOOGLE_TOP_LEVEL = ("system_instruction", "safety_settings", "tools", "tool_config", "cached_content")
_NEVER_FILLED = ("model", "stream", "stream_options", "background", "messages", "input", "contents")
_SAMPLING = ("temperature", "top_p", "top_k")
_NESTED = ("thinking", "tool_choice", "reasoning")  # Their keys are settings too, and not the user's names.
# Other parts of a query could hold a key, or leave the usage out of the reply.
_QUERY = (("alt", "sse"), ("alt", "json"), ("beta", "true"))
_PAGING = ("limit", "after_id", "before_id", "pageSize", "pageToken")


def probe_status(request: Request) -> HTTPStatus | None:
    """The answer to a request that only tries the address out, and so is no failed call."""
    if b"websocket" in tokens(request.headers, b"upgrade"):
        return HTTPStatus.UPGRADE_REQUIRED  # At this status, Codex goes on with plain HTTP at once.
    return HTTPStatus.NOT_FOUND if request.method == b"HEAD" else None


def passed_query(api: Api, target: str) -> str:
    """What the provider gets of the caller's query."""
    pairs = parse_qsl(target.partition("?")[2])
    return urlencode([pair for pair in pairs if pair in _QUERY or (api is Api.LIST and pair[0] in _PAGING)])


def fill(api: Api, body: Json, parameters: Json, *, compatible: bool = False) -> None:
    """Add the parameters that the caller left out and that fit. `compatible` is for others' servers."""
    if api not in _SPELLINGS:
        return
    settings = {snake_case(name): value for name, value in parameters.items()}
    settings |= {
        snake_case(name): value for name, value in as_object(settings.pop("generation_config", None)).items()
    }
    given = {_canonical(name) for name, value in (body | google_config(body)).items() if value is not None}
    # Thinking depends on the output limit, and sampling on thinking.
    for name in sorted(settings, key=lambda name: (_canonical(name) in _SAMPLING, name == "thinking")):
        setting, value = _canonical(name), _floats_to_ints(settings[name])
        if api is not Api.GENERATE and setting in _NESTED and isinstance(value, dict):
            value = {snake_case(inner): each for inner, each in value.items()}
        spelling = _SPELLINGS[api].get(setting, setting)
        as_given = compatible and api is Api.CHAT and name != "max_completion_tokens"
        if as_given and setting in ("max_tokens", "top_k"):
            spelling = setting
        is_wanted = setting not in given and setting not in _NEVER_FILLED
        if spelling and is_wanted and _fits(api, body, setting, value):
            _put(api, body, spelling, [value] if setting == "stop" and isinstance(value, str) else value)


def require_meterable(api: Api, body: Json) -> bool:
    """Make the reply report usage, or refuse. Returns whether that adds an event the caller must not see."""
    if api is Api.RESPONSES and body.get("background"):
        raise PermissionDenied("a background response cannot be metered: leave `background` out")
    if api is not Api.CHAT or not body.get("stream"):
        return False
    options = as_object(body.get("stream_options"))
    body["stream_options"] = options | {"include_usage": True}
    return not options.get("include_usage")


def _fits(api: Api, body: Json, setting: str, value: object) -> bool:
    if api is Api.MESSAGES:
        thinks = as_object(body.get("thinking")).get("type", "disabled") != "disabled"
        if setting in _SAMPLING:  # Recent models take a temperature or top_p, not both.
            return not thinks and (setting == "top_k" or not {"temperature", "top_p"} & body.keys())
        if setting == "thinking":
            budget, limit = as_object(value).get("budget_tokens", 0), body.get("max_tokens")
            has_room = isinstance(budget, int) and isinstance(limit, int) and budget < limit
            return has_room and not _forces_tool(body.get("tool_choice")) and not body.keys() & set(_SAMPLING)
        if setting == "tool_choice" and thinks and _forces_tool(value):
            return False
    if api in (Api.CHAT, Api.RESPONSES) and setting in _SAMPLING:
        return not _reasons(body.get("reasoning_effort") or as_object(body.get("reasoning")).get("effort"))
    if api in (Api.CHAT, Api.RESPONSES) and setting in ("reasoning_effort", "reasoning"):
        reasons = _reasons(as_object(value).get("effort") if setting == "reasoning" else value)
        return body.get("reasoning") is None and not (reasons and body.keys() & set(_SAMPLING))
    if api is Api.GENERATE and setting in ("system", "tools", "tool_config"):
        return not (body.get("cachedContent") or body.get("cached_content"))
    if setting in ("tool_choice", "parallel_tool_calls"):
        return bool(body.get("tools"))
    return True


def _reasons(effort: object) -> bool:
    return effort not in (None, "none")


def _forces_tool(choice: object) -> bool:
    return as_object(choice).get("type") in ("any", "tool")


def _put(api: Api, body: Json, name: str, value: object) -> None:
    if api is Api.GENERATE and name in _GOOGLE_TOP_LEVEL:
        body[_camel(name)] = (
            {"parts": [{"text": value}]} if name == "system_instruction" and isinstance(value, str) else value
        )
    elif api is Api.GENERATE:
        config = google_config(body) | {_camel(name): value}
        body["generation_config" if "generation_config" in body else "generationConfig"] = config
    elif api is Api.CHAT and name == "system":
        messages = body.get("messages")
        if isinstance(messages, list) and not any(
            as_object(each).get("role") in ("system", "developer") for each in messages
        ):
            messages.insert(0, {"role": "system", "content": value})
    elif api is Api.RESPONSES and name == "reasoning_effort":
        body["reasoning"] = {"effort": value}
    else:
        body[name] = value


def google_config(body: Json) -> Json:
    return as_object(body.get("generationConfig")) | as_object(body.get("generation_config"))


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _floats_to_ints(value: object) -> object:
    """Turn 1024.0 into 1024: protobuf makes every number a float, which APIs refuse."""
    if isinstance(value, dict):
        return {name: _floats_to_ints(each) for name, each in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _canonical(name: str) -> str:
    return _ALIASES.get(snake_case(name), snake_case(name))


def snake_case(name: str) -> str:
    return re.sub("(?<=[a-z])([A-Z])", r"_\1", name).lower()


def _camel(name: str) -> str:
    return re.sub("_([a-z])", lambda found: found[1].upper(), name)
