"""One conversation with a model that can run commands, in each provider's wire format."""

from __future__ import annotations

import http.client
import json
import os
import time
import urllib.error
import urllib.request
from abc import ABC, abstractmethod
from typing import Any, NamedTuple
from urllib.parse import quote

from .processes import Deadline, Failed

RETRY_DELAYS = (1, 2, 4, 8)
MAX_REPLY_TOKENS = 4096

TOOL = {"name": "run_command", "description": "Runs a shell command and returns its exit code and output."}
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}

_TRANSIENT = (408, 409, 429, 500, 502, 503, 504, 529)


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: Any


class Reply(NamedTuple):
    text: str
    calls: list[ToolCall]
    stop: str  # Empty, unless the model was cut short or refused.


class Conversation(ABC):
    def __init__(self, instructions: str, goal: str, deadline: Deadline) -> None:
        self._instructions = instructions
        self._deadline = deadline
        self._history: list[Any] = [self._user(goal)]

    @abstractmethod
    def ask(self) -> Reply: ...

    @abstractmethod
    def answer(self, results: list[tuple[ToolCall, str]]) -> None: ...

    def _user(self, text: str) -> dict[str, Any]:
        return {"role": "user", "content": text}

    def _post(self, base: str, path: str, headers: dict[str, str], body: dict[str, Any]) -> Any:
        url = _setting(base).rstrip("/") + path
        request = urllib.request.Request(
            url, json.dumps(body).encode(), {"content-type": "application/json"} | headers
        )
        for delay in (*RETRY_DELAYS, None):
            try:
                with urllib.request.urlopen(request, timeout=self._deadline.remaining("the goal")) as reply:
                    return json.load(reply)
            except urllib.error.HTTPError as error:
                problem = f"the model answered {error.code}: {error.read(1000).decode(errors='replace')}"
                if error.code not in _TRANSIENT or error.headers.get("x-should-retry") == "false":
                    break
                if delay and (asked := error.headers.get("retry-after", "")).isdecimal():
                    delay = int(asked)
            except (OSError, http.client.HTTPException) as error:
                problem = f"cannot reach the model: {error}"
            if delay is not None:
                time.sleep(min(delay, self._deadline.remaining("the goal")))
        raise Failed("GoalFailed", problem)


def _setting(name: str) -> str:
    if not os.environ.get(name):
        raise Failed("GoalFailed", f"{name} is not set: give the Model a `model`")
    return os.environ[name]


class Anthropic(Conversation):
    def ask(self) -> Reply:
        headers = {"x-api-key": _setting("ANTHROPIC_API_KEY"), "anthropic-version": "2023-06-01"}
        body = {
            "model": _setting("ANTHROPIC_MODEL"),
            "max_tokens": MAX_REPLY_TOKENS,
            "system": self._instructions,
            "tools": [TOOL | {"input_schema": SCHEMA}],
            "messages": self._history,
        }
        reply = self._post("ANTHROPIC_BASE_URL", "/v1/messages", headers, body)
        blocks = reply["content"]
        self._history.append({"role": "assistant", "content": blocks})
        return Reply(
            "".join(block["text"] for block in blocks if block["type"] == "text"),
            [
                ToolCall(each["id"], each["name"], each["input"])
                for each in blocks
                if each["type"] == "tool_use"
            ],
            reply["stop_reason"] if reply["stop_reason"] in ("max_tokens", "refusal") else "",
        )

    def answer(self, results: list[tuple[ToolCall, str]]) -> None:
        blocks = [{"type": "tool_result", "tool_use_id": call.id, "content": text} for call, text in results]
        self._history.append({"role": "user", "content": blocks})


class OpenAI(Conversation):
    def ask(self) -> Reply:
        body = {
            "model": _setting("OPENAI_MODEL"),
            "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
            "messages": [{"role": "system", "content": self._instructions}, *self._history],
        }
        headers = {"authorization": f"Bearer {_setting('OPENAI_API_KEY')}"}
        choice = self._post("OPENAI_BASE_URL", "/chat/completions", headers, body)["choices"][0]
        message = choice["message"]
        self._history.append(message)
        return Reply(
            message.get("content") or "",
            [self._call(each) for each in message.get("tool_calls") or ()],
            choice["finish_reason"] if choice["finish_reason"] in ("length", "content_filter") else "",
        )

    def answer(self, results: list[tuple[ToolCall, str]]) -> None:
        self._history += [
            {"role": "tool", "tool_call_id": call.id, "content": text} for call, text in results
        ]

    def _call(self, sent: dict[str, Any]) -> ToolCall:
        try:
            arguments = json.loads(sent["function"]["arguments"])
        except ValueError:
            arguments = None
        return ToolCall(sent["id"], sent["function"]["name"], arguments)


class Google(Conversation):
    def ask(self) -> Reply:
        model = quote(_setting("GEMINI_MODEL").removeprefix("models/"), safe="")
        body = {
            "systemInstruction": {"parts": [{"text": self._instructions}]},
            "tools": [{"functionDeclarations": [TOOL | {"parameters": SCHEMA}]}],
            "contents": self._history,
        }
        headers = {"x-goog-api-key": _setting("GEMINI_API_KEY")}
        reply = self._post("GOOGLE_GEMINI_BASE_URL", f"/v1beta/models/{model}:generateContent", headers, body)
        candidate = (reply.get("candidates") or [{"finishReason": "the prompt was blocked"}])[0]
        parts = candidate.get("content", {}).get("parts", [])
        self._history.append({"role": "model", "parts": parts})  # Unchanged: they carry thought signatures.
        calls = [part["functionCall"] for part in parts if "functionCall" in part]
        return Reply(
            "".join(part.get("text", "") for part in parts if not part.get("thought")),
            [ToolCall(call.get("id", ""), call["name"], call.get("args")) for call in calls],
            "" if (stop := candidate.get("finishReason", "STOP")) == "STOP" else stop,
        )

    def answer(self, results: list[tuple[ToolCall, str]]) -> None:
        responses = [
            {"name": call.name, "response": {"output": text}} | ({"id": call.id} if call.id else {})
            for call, text in results
        ]
        self._history.append({"role": "user", "parts": [{"functionResponse": each} for each in responses]})

    def _user(self, text: str) -> dict[str, Any]:
        return {"role": "user", "parts": [{"text": text}]}


CONVERSATIONS: dict[str, type[Conversation]] = {"anthropic": Anthropic, "openai": OpenAI, "google": Google}
