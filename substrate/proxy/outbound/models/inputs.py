"""An upper bound on a request's input tokens, and the request that has the provider count them. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from substrate.model.providers import Api, Json
from substrate.proxy.outbound.models.requests import as_object, snake_case

LARGEST_CONTEXT = 2_000_000
IMAGE_TOKENS = 50_000  # A few bytes of PNG can be a large picture, and gpt-4o-mini charges most for one.
TOOLS_PROMPT_TOKENS = 1024  # Providers add instructions on how to call tools.
BUILT_IN_TOOL_TOKENS = 10_000  # And the definition of a tool that the request only names.

# Tools that the caller runs. Any other runs at the provider, which feeds its results to the model.
_OWN_TOOLS = re.compile(r"|function|custom|namespace|function_declarations")
_BUILT_IN_TOOLS = re.compile(
    r"(bash|text_editor|computer|browser|memory|wait)(_\w+)?|local_shell|apply_patch"
)
_TOOL_FIELDS = ("mcp_servers", "web_search_options", "container", "thread", "resumption", "prompt")
_REFERENCE_FIELDS = ("previous_response_id", "conversation", "cached_content")
_CONTENT_FIELDS = ("messages", "input", "contents", "system", "system_instruction", "instructions")
_EMBEDDED_FIELDS = ("content", "requests")  # Google's.
_IMAGES = ("image", "image_url", "input_image", "computer_screenshot")
_FILES = ("document", "file", "input_file", "container_upload", "video_url", "audio_url", "input_video")
_COUNTED_FIELDS = {
    Api.MESSAGES: "model messages system tools tool_choice thinking output_config context_management",
    Api.RESPONSES: "model input instructions tools tool_choice parallel_tool_calls reasoning text "
    "truncation previous_response_id conversation",
}


@dataclass(frozen=True)
class Input:
    most: int
    why_large: str = ""  # What the request's size does not show.
    open_ended: bool = False  # More is added while the call runs, and no request can bound it.


def bound(api: Api, body: Json, size: int) -> Input:
    """The most input tokens that a body of `size` bytes can cost. No token is shorter than a byte."""
    fields = {snake_case(name): value for name, value in body.items() if value not in (None, "", [])}
    tools = list(_tool_kinds(api, fields))
    built_in = [kind for kind in tools if not _OWN_TOOLS.fullmatch(kind)]
    remote = [kind for kind in built_in if not _BUILT_IN_TOOLS.fullmatch(kind)]
    if remote := remote + [name for name in _TOOL_FIELDS if name in fields]:
        why = f"`{remote[0][:80]}` lets the provider add any amount of input"
        return Input(max(size, LARGEST_CONTEXT), why, open_ended=True)
    parts = list(_parts([fields.get(name) for name in (*_CONTENT_FIELDS, *_EMBEDDED_FIELDS)]))
    if any(name in fields for name in _REFERENCE_FIELDS) or any(map(_is_reference, parts)):
        return Input(max(size, LARGEST_CONTEXT), "it holds a file or refers to stored content")
    images = sum(map(_is_image, parts))
    added = images * IMAGE_TOKENS + len(built_in) * BUILT_IN_TOOL_TOKENS
    added += TOOLS_PROMPT_TOKENS * bool(tools or "functions" in fields)
    return Input(size + added, "it holds an image" if images else "")


def count_request(api: Api, path: str, body: Json) -> tuple[str, Json]:
    """The path and body of the provider's free call that counts this one's input."""
    if api is Api.GENERATE:
        model = path.rpartition(":")[0]
        name = "/".join(model.split("/")[-2:])
        return f"{model}:countTokens", {"generateContentRequest": body | {"model": name}}
    if api is Api.CHAT:
        return "/v1/responses/input_tokens", _chat_as_one_message(body)
    if api is Api.COMPACT:
        api, path = Api.RESPONSES, path.removesuffix("/compact")
    counted = {name: body[name] for name in _COUNTED_FIELDS[api].split() if name in body}
    return f"{path}/{'count_tokens' if api is Api.MESSAGES else 'input_tokens'}", counted


def read_count(reply: Json) -> int | None:
    """The provider's count plus 2%, since providers call their counts estimates."""
    count = reply.get("input_tokens", reply.get("totalTokens"))
    return count + count // 50 if isinstance(count, int) and count > 0 else None


def _chat_as_one_message(body: Json) -> Json:
    """A chat request as text for the Responses counting call, since chat has none. It counts high."""
    text, attached = msgspec.json.encode(body).decode(), []
    for part in _parts(body.get("messages")):
        if part.get("type") == "image_url":
            image = as_object(part.get("image_url"))
            detail = image.get("detail") or "auto"
            attached.append({"type": "input_image", "image_url": image.get("url"), "detail": detail})
        elif _is_reference(part):
            attached.append({"type": "input_file", **as_object(part.get("file"))})
        else:
            continue
        text = text.replace(msgspec.json.encode(part).decode(), "{}", 1)
    content = [{"type": "input_text", "text": text}, *attached]
    return {"model": body.get("model"), "input": [{"role": "user", "content": content}]}


def _tool_kinds(api: Api, fields: Json) -> Iterator[str]:
    tools = fields.get("tools", [])
    for tool in map(as_object, tools if isinstance(tools, list) else [tools]):
        if api is Api.GENERATE:
            yield from (snake_case(name) for name, value in tool.items() if value is not None)
        elif tool.get("execution") == "client" or as_object(tool.get("environment")).get("type") == "local":
            yield "local_shell"
        else:
            yield str(tool.get("type") or "")


def _parts(content: object) -> Iterator[Json]:
    """Every object in the messages, but for tools' arguments and results, whose keys are the user's."""
    stack = [content]
    while stack:
        if isinstance(value := stack.pop(), list):
            stack += value
        elif isinstance(value, dict):
            yield value
            stack += (
                each for name, each in value.items() if name not in ("input", "args", "response", "tools")
            )


def _inline_type(part: Json) -> str | None:
    data = as_object(part.get("inlineData") or part.get("inline_data"))
    return str(data.get("mimeType") or data.get("mime_type")) if data else None


def _is_image(part: Json) -> bool:
    return part.get("type") in _IMAGES or (_inline_type(part) or "").startswith("image/")


def _is_reference(part: Json) -> bool:
    """Whether it is a file, which may be compressed, or stands for something that the provider holds."""
    kind = part.get("type")
    if kind in _FILES:
        is_source = "file_id" in part and kind == "file"  # Of a document or an image, which is judged itself.
        return not is_source and as_object(part.get("source")).get("type") not in ("text", "content")
    if kind in ("reasoning", "item_reference", None) and "id" in part:
        return not part.keys() & {"encrypted_content", "role", "name", "function"}
    inline = _inline_type(part)
    return bool(part.get("fileData") or part.get("file_data") or (inline and not inline.startswith("image/")))
