"""What differs between providers: addresses, variables, permitted calls and the shape of errors. No I/O."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from substrate.errors import InvalidArgument
from substrate.proto import control_pb2 as pb

PLACEHOLDER_KEY = "ax-placeholder-key"
OWN_USER_AGENT = "ax-substrate"  # Of the token counts that we ask for ourselves.

Json = dict[str, Any]


class Api(enum.Enum):
    MESSAGES = enum.auto()
    CHAT = enum.auto()
    RESPONSES = enum.auto()
    GENERATE = enum.auto()
    COMPACT = enum.auto()  # OpenAI's summary of a conversation, which takes no output limit.
    EMBED = enum.auto()  # Any provider's embeddings.
    COUNT = enum.auto()  # Any provider's token count.
    LIST = enum.auto()  # Any provider's list of models, or one entry of it.

    @property
    def is_free(self) -> bool:
        return self in (Api.COUNT, Api.LIST)

    @property
    def method(self) -> bytes:
        return b"GET" if self is Api.LIST else b"POST"


@dataclass(frozen=True)
class Provider:
    base_url: str
    version: str  # What the official client expects at the end of a base address.
    variables: tuple[str, str, str]  # Base address, key and model.
    key_header: tuple[str, str]  # Its name, and what comes before the key.
    calls: Mapping[str, Api]  # By a pattern for the path.
    headers: tuple[str, ...]  # The beginnings of those that pass, beside the usual ones.
    error: Callable[[int, str], Json]

    def api_of(self, path: str) -> Api | None:
        return next((api for pattern, api in self.calls.items() if re.fullmatch(pattern, path)), None)


def _anthropic_error(status: int, message: str) -> Json:
    kinds = {400: "invalid_request", 403: "permission", 404: "not_found"}
    kind = "request_too_large" if status == 413 else f"{kinds.get(status, 'api')}_error"
    return {"type": "error", "error": {"type": kind, "message": message}}


def _openai_error(status: int, message: str) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def _google_error(status: int, message: str) -> Json:
    kinds = {400: "INVALID_ARGUMENT", 403: "PERMISSION_DENIED", 404: "NOT_FOUND", 413: "INVALID_ARGUMENT"}
    return {"error": {"code": status, "message": message, "status": kinds.get(status, "UNAVAILABLE")}}


# Some clients expect the version in the base address, and so send none.
_GOOGLE_VERSION = "(/v1|/v1alpha|/v1beta)?"
_GOOGLE_MODEL = rf"{_GOOGLE_VERSION}/(models|tunedModels)/\w[\w.-]*"
# A self-hosted model's name often has a slash. No part may begin with a dot.
_MODELS = r"/v1/models((/|%2F)\w[\w.:@-]*)*"
# Other names that frameworks read: LiteLLM, LangChain, Aider and OpenAI's Agents SDK.
_OTHER_NAMES = {
    "GEMINI_API_BASE": "GOOGLE_GEMINI_BASE_URL",
    "OPENAI_API_BASE": "OPENAI_BASE_URL",
    "OPENAI_DEFAULT_MODEL": "OPENAI_MODEL",
}

PROVIDERS = {
    "anthropic": Provider(
        "https://api.anthropic.com",
        "",
        ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "ANTHROPIC_MODEL"),
        ("x-api-key", ""),
        {"/v1/messages": Api.MESSAGES, "/v1/messages/count_tokens": Api.COUNT, _MODELS: Api.LIST},
        ("anthropic-", "x-stainless-", "x-app"),
        _anthropic_error,
    ),
    "openai": Provider(
        "https://api.openai.com/v1",
        "/v1",
        ("OPENAI_BASE_URL", "OPENAI_API_KEY", "OPENAI_MODEL"),
        ("authorization", "Bearer "),
        {
            "/v1/chat/completions": Api.CHAT,
            "/v1/responses": Api.RESPONSES,
            "/v1/responses/compact": Api.COMPACT,
            "/v1/responses/input_tokens": Api.COUNT,
            "/v1/embeddings": Api.EMBED,
            _MODELS: Api.LIST,
        },
        ("openai-beta", "x-stainless-", "x-client-request-id"),
        _openai_error,
    ),
    "google": Provider(
        "https://generativelanguage.googleapis.com",
        "",
        ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY", "GEMINI_MODEL"),
        ("x-goog-api-key", ""),
        {
            f"{_GOOGLE_MODEL}:(generateContent|streamGenerateContent)": Api.GENERATE,
            f"{_GOOGLE_MODEL}:countTokens": Api.COUNT,
            f"{_GOOGLE_MODEL}:(embedContent|batchEmbedContents)": Api.EMBED,
            f"{_GOOGLE_VERSION}/models|{_GOOGLE_MODEL}": Api.LIST,
        },
        ("x-goog-api-client", "x-server-timeout"),
        _google_error,
    ),
}


def decode_object(body: bytes | str, what: str) -> Json:
    try:
        return msgspec.json.decode(body, type=Json)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidArgument(f"{what} must be a JSON object: {error}") from None


def upstream_path(provider: Provider, base_path: str, path: str) -> str:
    """The path to send to the provider. `base_path` may or may not end in the API's version."""
    version, rest = re.fullmatch(r"(/v1\w*)?(.*)", path).groups()  # type: ignore[union-attr]
    if re.search(r"/v\d\w*$", base_path) or (base_path and provider.version):
        return base_path + rest
    return base_path + (version or "/v1beta") + rest


def variables(routes: Iterable[pb.ModelRoute], base: str) -> dict[str, str]:
    """The environment variables that point clients at our proxy. Each provider gets its first Model."""
    found: dict[str, str] = {}
    for route in routes:
        provider = PROVIDERS[route.provider]
        values = (f"{base}/{route.provider}{provider.version}", PLACEHOLDER_KEY, route.model)
        if provider.variables[0] not in found:
            found |= dict(zip(provider.variables, values, strict=True))
        found = {
            "AX_MODEL": route.model,
            "AX_MODEL_NAME": route.name,
            "AX_MODELS_URL": f"{base}/models",
        } | found
    found |= {other: found.get(name, "") for other, name in _OTHER_NAMES.items()}
    return {name: value for name, value in found.items() if value}


def find_route(routes: Iterable[pb.ModelRoute], path: str) -> tuple[pb.ModelRoute | None, str]:
    """From `/PROVIDER/REST` or `/models/NAME/REST`: the Model, and the rest."""
    for route in routes:
        for prefix in (f"/{route.provider}/", f"/models/{route.name}/"):
            if path.startswith(prefix):
                return route, path[len(prefix) - 1 :]
    return None, path
