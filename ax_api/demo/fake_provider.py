"""A fake model provider on loopback, which answers in each real provider's wire format."""

from __future__ import annotations

import json
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from substrate.model.egress_rules import HOST_LOOPBACK
from substrate.model.providers import OWN_USER_AGENT, PROVIDERS, Api, Json


@dataclass(frozen=True)
class Call:
    provider: str
    target: str
    headers: Mapping[str, str]  # Names in lower case.
    body: Json

    @property
    def turn(self) -> int:
        """How many times the model has already spoken in this conversation."""
        history = self.body.get("messages") or self.body.get("contents") or []
        if isinstance(items := self.body.get("input"), list):
            return sum(item.get("role") == "assistant" for item in items if isinstance(item, dict))
        return sum(message.get("role") in ("assistant", "model") for message in history)


@dataclass(frozen=True)
class Answer:
    text: str = "Hello."
    tool: tuple[str, Json] | None = None  # A name and its arguments.
    namespace: str = ""  # The tool's, in OpenAI's responses.
    prompt_tokens: int = 10
    completion_tokens: int = 5
    delay: float = 0  # Before the reply.
    before_word: Callable[[int], object] = lambda _: None  # Paces a streamed reply.
    status: int = 200  # With any other, `text` is the error's message.
    headers: Mapping[str, str] = field(default_factory=dict)

    def usage(self, prompt: str, completion: str, total: str) -> Json:
        """The token counts, under a provider's names for them."""
        counts = {prompt: self.prompt_tokens, completion: self.completion_tokens}
        return counts | {total: sum(counts.values())}

    def words(self) -> Iterator[str]:
        for index, word in enumerate(self.text.split(" ")):
            self.before_word(index)
            yield f" {word}" if index else word


class FakeProvider(ThreadingHTTPServer):
    """A model provider that answers by `script`, refuses any key but `key`, and records its calls."""

    request_queue_size = 1024

    def __init__(
        self,
        script: Callable[[Call], Answer] = lambda _: Answer(),
        key: str = "",
        tls: ssl.SSLContext | None = None,
    ) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.key = script, key
        self.calls: list[Call] = []
        # The gateway's own token counts are kept apart from its callers' calls.
        self.counts: list[Call] = []
        self.count: Callable[[Call], Answer] = lambda _: Answer()
        self.closing = threading.Event()
        self.url = f"{'https' if tls else 'http'}://{HOST_LOOPBACK}:{self.server_port}"  # For any provider.
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: FakeProvider
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError):
            super().handle()

    def do_POST(self) -> None:
        self._answer(json.loads(self.rfile.read(int(self.headers["content-length"]))))

    def do_GET(self) -> None:
        self._answer({})

    def _answer(self, body: Json) -> None:
        path = self.path.partition("?")[0]
        names = [name for name, provider in PROVIDERS.items() if provider.api_of(path)] or ["openai"]
        name = next((name for name in names if PROVIDERS[name].key_header[0] in self.headers), names[0])
        provider = PROVIDERS[name]
        api, (key_header, scheme) = provider.api_of(path), provider.key_header
        if api is None:
            return self._send(404, provider.error(404, "no such path"))
        if self.server.key and self.headers[key_header] != scheme + self.server.key:
            return self._send(401, provider.error(401, "invalid API key"))
        call = Call(name, self.path, {name.lower(): value for name, value in self.headers.items()}, body)
        is_own = self.headers["user-agent"] == OWN_USER_AGENT
        (self.server.counts if is_own else self.server.calls).append(call)
        answer = (self.server.count if is_own else self.server.script)(call)
        self.server.closing.wait(answer.delay)
        if answer.status != 200:
            return self._send(answer.status, provider.error(answer.status, answer.text), answer.headers)
        if api is Api.COUNT:
            return self._send(
                200, {"totalTokens" if name == "google" else "input_tokens": answer.prompt_tokens}
            )
        if api in _NEVER_STREAMED:
            return self._send(200, _NEVER_STREAMED[api](call, answer), answer.headers)
        whole, events = _FORMATS[api]
        if body.get("stream") or ":stream" in path:
            return self._stream(events(call, answer), answer.headers)
        return self._send(200, whole(call, answer), answer.headers)

    def _send(self, status: int, body: Json, headers: Mapping[str, str] = {}) -> None:
        data = json.dumps(body).encode()
        self._head(status, {"content-type": "application/json", "content-length": str(len(data)), **headers})
        self.wfile.write(data)

    def _stream(self, events: Iterator[str], headers: Mapping[str, str]) -> None:
        self._head(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked", **headers})
        for event in events:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event.encode()))
        self.wfile.write(b"0\r\n\r\n")

    def _head(self, status: int, headers: Mapping[str, str]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


def _named(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def _message(call: Call, answer: Answer) -> Json:
    content: list[Json] = [{"type": "text", "text": answer.text}]
    if answer.tool:
        content.append(
            {"type": "tool_use", "id": f"toolu_{call.turn}", "name": answer.tool[0], "input": answer.tool[1]}
        )
    return {
        "id": f"msg_{call.turn}",
        "type": "message",
        "role": "assistant",
        "model": call.body["model"],
        "content": content,
        "stop_reason": "tool_use" if answer.tool else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": answer.prompt_tokens, "output_tokens": answer.completion_tokens},
    }


def _message_events(call: Call, answer: Answer) -> Iterator[str]:
    usage = {"input_tokens": answer.prompt_tokens, "output_tokens": 1}
    yield _named(
        "message_start", message=_message(call, answer) | {"content": [], "stop_reason": None, "usage": usage}
    )
    yield _named("content_block_start", index=0, content_block={"type": "text", "text": ""})
    for word in answer.words():
        yield _named("content_block_delta", index=0, delta={"type": "text_delta", "text": word})
    yield _named("content_block_stop", index=0)
    whole = _message(call, answer)
    for use in whole["content"][1:]:
        yield _named("content_block_start", index=1, content_block=use | {"input": {}})
        delta = {"type": "input_json_delta", "partial_json": json.dumps(use["input"])}
        yield _named("content_block_delta", index=1, delta=delta)
        yield _named("content_block_stop", index=1)
    end = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield _named("message_delta", delta=end, usage={"output_tokens": answer.completion_tokens})
    yield _named("message_stop")


def _completion(call: Call, answer: Answer) -> Json:
    message: Json = {"role": "assistant", "content": answer.text}
    if answer.tool:
        function = {"name": answer.tool[0], "arguments": json.dumps(answer.tool[1])}
        message["tool_calls"] = [{"id": f"call_{call.turn}", "type": "function", "function": function}]
    return {
        "id": f"chatcmpl-{call.turn}",
        "object": "chat.completion",
        "created": 1,
        "model": call.body["model"],
        "choices": [
            {"index": 0, "message": message, "finish_reason": "tool_calls" if answer.tool else "stop"}
        ],
        "usage": answer.usage("prompt_tokens", "completion_tokens", "total_tokens"),
    }


def _completion_events(call: Call, answer: Answer) -> Iterator[str]:
    whole = _completion(call, answer)

    def chunk(choices: list[Json], usage: Json | None = None) -> str:
        fields = {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
        return f"data: {json.dumps(whole | fields)}\n\n"

    for word in answer.words():
        yield chunk([{"index": 0, "delta": {"role": "assistant", "content": word}, "finish_reason": None}])
    (choice,) = whole["choices"]
    for use in choice["message"].get("tool_calls", ()):
        yield chunk([{"index": 0, "delta": {"tool_calls": [use | {"index": 0}]}, "finish_reason": None}])
    yield chunk([{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}])
    if call.body.get("stream_options", {}).get("include_usage"):
        yield chunk([], whole["usage"])
    yield "data: [DONE]\n\n"


def _response(call: Call, answer: Answer) -> Json:
    text = {"type": "output_text", "text": answer.text, "annotations": []}
    output: list[Json] = [
        {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [text]}
    ]
    if answer.tool and answer.tool[0] == "tool_search":
        search = {"type": "tool_search_call", "call_id": f"call_{call.turn}", "execution": "client"}
        output.append(search | {"arguments": answer.tool[1]})
    elif answer.tool:
        use = {"type": "function_call", "id": f"fc_{call.turn}", "call_id": f"call_{call.turn}"}
        use |= {"name": answer.tool[0], "arguments": json.dumps(answer.tool[1])}
        output.append(use | ({"namespace": answer.namespace} if answer.namespace else {}))
    return {
        "id": "resp_1",
        "object": "response",
        "created_at": 1,
        "status": "completed",
        "model": call.body["model"],
        "output": output,
        "usage": answer.usage("input_tokens", "output_tokens", "total_tokens"),
    }


def _response_events(call: Call, answer: Answer) -> Iterator[str]:
    whole = _response(call, answer)
    yield _named("response.created", response=whole | {"status": "in_progress", "output": [], "usage": None})
    yield _named("response.output_item.added", output_index=0, item=whole["output"][0] | {"content": []})
    for word in answer.words():
        yield _named(
            "response.output_text.delta", item_id="msg_1", output_index=0, content_index=0, delta=word
        )
    for index, item in enumerate(whole["output"]):
        yield _named("response.output_item.done", output_index=index, item=item)
    yield _named("response.completed", response=whole)


def _generation(call: Call, answer: Answer) -> Json:
    parts: list[Json] = [{"text": answer.text}]
    if answer.tool:
        parts.append({"functionCall": {"name": answer.tool[0], "args": answer.tool[1]}})
    return {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP", "index": 0}],
        "usageMetadata": answer.usage("promptTokenCount", "candidatesTokenCount", "totalTokenCount"),
    }


def _generation_events(call: Call, answer: Answer) -> Iterator[str]:
    for word in answer.words():
        candidate = {"content": {"role": "model", "parts": [{"text": word}]}, "index": 0}
        chunk = {"candidates": [candidate], "usageMetadata": {"promptTokenCount": answer.prompt_tokens}}
        yield f"data: {json.dumps(chunk)}\r\n\r\n"
    last = _generation(call, replace(answer, text=""))
    yield f"data: {json.dumps(last)}\r\n\r\n"


def _embeddings(call: Call, answer: Answer) -> Json:
    vector, tokens = [0.5, 0.25], answer.prompt_tokens
    if call.provider == "google":
        found = (
            {"embeddings": [{"values": vector}]}
            if "requests" in call.body
            else {"embedding": {"values": vector}}
        )
        return found | {"usageMetadata": {"promptTokenCount": tokens}}
    return {
        "object": "list",
        "data": [{"object": "embedding", "index": 0, "embedding": vector}],
        "model": call.body["model"],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _models(call: Call, answer: Answer) -> Json:
    if call.provider == "google":
        return {"models": [{"name": f"models/{answer.text}"}]}
    return {"object": "list", "data": [{"id": answer.text}], "has_more": False}


_NEVER_STREAMED = {Api.COMPACT: _response, Api.EMBED: _embeddings, Api.LIST: _models}
_FORMATS = {
    Api.MESSAGES: (_message, _message_events),
    Api.CHAT: (_completion, _completion_events),
    Api.RESPONSES: (_response, _response_events),
    Api.GENERATE: (_generation, _generation_events),
}
