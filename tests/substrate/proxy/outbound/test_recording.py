"""A model call's line in a trace: streams are assembled as their providers would, and no key is kept."""

import json
import random
from types import SimpleNamespace

import msgspec
import pytest

from substrate.model.providers import Api
from substrate.proto import control_pb2 as pb
from substrate.proxy.outbound.models.assembly import assemble
from substrate.proxy.outbound.models.recording import Recording
from tests.support.models import KEY


def block(index, start, *deltas):
    yield {"type": "content_block_start", "index": index, "content_block": start}
    yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": index}


def chunk(delta, index=0, **more):
    return {
        "id": "c",
        "object": "chat.completion.chunk",
        "choices": [{"index": index, "delta": delta, **more}],
    }


def test_anthropics_thinking_text_and_tool_use():
    events = [
        {
            "type": "message_start",
            "message": {"content": [], "usage": {"input_tokens": 3, "output_tokens": 1}},
        },
        *block(
            0,
            {"type": "thinking", "thinking": ""},
            {"type": "thinking_delta", "thinking": "Hm"},
            {"type": "signature_delta", "signature": "sig"},
        ),
        {"type": "ping"},
        *block(
            1,
            {"type": "text", "text": "", "citations": None},
            {"type": "citations_delta", "citation": {"url": "u"}},
            *({"type": "text_delta", "text": text} for text in "ab"),
        ),
        *block(
            2,
            {"type": "tool_use", "id": "t", "name": "run", "input": {}},
            *({"type": "input_json_delta", "partial_json": text} for text in ("", '{"x"', ": 1}")),
        ),
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 9}},
    ]
    before = json.dumps(events)
    assert assemble(Api.MESSAGES, events) == {
        "content": [
            {"type": "thinking", "thinking": "Hm", "signature": "sig"},
            {"type": "text", "text": "ab", "citations": [{"url": "u"}]},
            {"type": "tool_use", "id": "t", "name": "run", "input": {"x": 1}},
        ],
        "stop_reason": "tool_use",
        "usage": {"input_tokens": 3, "output_tokens": 9},
    }
    assert json.dumps(events) == before
    assert assemble(Api.MESSAGES, events[:-3])["content"][2]["partial_json"] == '{"x"'


def test_openais_choices_tool_calls_and_logprobs():
    def call(index, **function):
        return {"tool_calls": [{"index": index, "id": f"t{index}", "type": "function", "function": function}]}

    completion = assemble(
        Api.CHAT,
        [
            chunk({"role": "assistant", "content": "a"}, 1, logprobs={"content": [{"token": "a"}]}),
            chunk(call(0, name="f", arguments="{")),
            chunk(call(1, name="g", arguments="{}")),
            chunk(call(0, arguments="}"), finish_reason="tool_calls"),
            chunk({"role": "assistant", "content": "b"}, 1, logprobs={"content": [{"token": "b"}]}),
            chunk({"content": None}, 1, finish_reason="stop"),
            {"choices": [], "usage": {"total_tokens": 4}},
        ],
    )
    first, second = completion.pop("choices")
    assert completion == {"id": "c", "object": "chat.completion", "usage": {"total_tokens": 4}}
    assert first["finish_reason"] == "tool_calls" and first["message"]["tool_calls"] == [
        {"id": "t0", "type": "function", "function": {"name": "f", "arguments": "{}"}},
        {"id": "t1", "type": "function", "function": {"name": "g", "arguments": "{}"}},
    ]
    assert second["message"] == {"role": "assistant", "content": "ab"}
    assert second["logprobs"] == {"content": [{"token": "a"}, {"token": "b"}]}


def test_a_cut_response_has_its_finished_items():
    events = [
        {"type": "response.created", "response": {"status": "in_progress", "output": []}},
        {"type": "response.output_item.done", "output_index": 0, "item": {"type": "reasoning"}},
    ]
    assert assemble(Api.RESPONSES, events) == {"status": "in_progress", "output": [{"type": "reasoning"}]}


def test_geminis_text_is_joined_apart_from_thoughts_and_signed_parts():
    parts = [
        {"text": "h", "thought": True},
        {"text": "a"},
        {"text": "b"},
        {"text": "", "thoughtSignature": "s"},
    ]
    events = [{"candidates": [{"content": {"role": "model", "parts": [part]}}]} for part in parts]
    [candidate] = assemble(Api.GENERATE, [*events, {"candidates": [{"finishReason": "STOP"}]}])["candidates"]
    content = {"role": "model", "parts": [parts[0], {"text": "ab"}, parts[3]]}
    assert candidate == {"content": content, "finishReason": "STOP"}


def line_of(reply, *, request=b"{}", streamed=False, record=True, api=Api.CHAT):
    lines = []
    actor = SimpleNamespace(spec=pb.ActorSpec(access=pb.Access(record=record)).SerializeToString())
    traces = SimpleNamespace(add_later=lambda actor, kind, fields, bulk: lines.append(fields()))
    recording = Recording(traces, actor, {"streamed": streamed})
    recording.key = KEY
    recording.set_request(api, request)
    for start in range(0, len(reply), 7):
        recording.add_reply(reply[start : start + 7])
    recording.finish(), recording.finish("too late")
    [line] = json.loads(msgspec.json.encode(lines))
    assert KEY not in json.dumps(line)
    return line


def stream(*events):
    return "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events).encode() + b"data: [DONE]\n\n"


def test_the_key_is_removed_wherever_it_is_quoted():
    quoted = json.dumps({"error": f"bad key {KEY}"}).encode()
    line = line_of(quoted.replace(b"-", b"\\u002d"), request=quoted)
    assert line["request"] == line["response"] == {"error": "bad key [redacted]"}
    assert line_of(f"<p>{KEY}\xff".encode("latin-1"))["response"] == "<p>[redacted]\ufffd"
    line = line_of(stream(chunk({"content": KEY[:9]}), chunk({"content": KEY[9:]})), streamed=True)
    assert line["response"]["choices"][0]["message"]["content"] == "[redacted]" and "events" not in line


BUSY = {"message": f"busy, {KEY}"}


@pytest.mark.parametrize(
    ("last", "error"),
    [
        ({"type": "error", "error": BUSY}, "busy, [redacted]"),
        ({"error": BUSY}, "busy, [redacted]"),
        ({"type": "error", **BUSY}, "busy, [redacted]"),
        ({"type": "response.failed", "response": {"error": BUSY}}, "busy, [redacted]"),
        ({"type": "response.completed", "response": {"error": None}}, ""),
        ({"content": [{"type": "tool_use", "input": {"error": BUSY}}]}, ""),
    ],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_an_error_is_found_at_the_end_of_a_successful_reply(last, error, streamed):
    recording = Recording(None, SimpleNamespace(spec=b""), {"streamed": streamed})
    recording.key = KEY
    earlier = [chunk({"content": "error " * 2000})] * 20
    reply = stream(*earlier, last) if streamed else json.dumps(last).encode()
    for start in range(0, len(reply), 5000):
        recording.add_reply(reply[start : start + 5000])
    assert recording.error_in_reply() == error


def test_bodies_are_kept_only_with_record():
    assert line_of(b"{}", record=False).keys() == {"streamed", "seconds"}


@pytest.mark.parametrize("api", [Api.MESSAGES, Api.CHAT, Api.RESPONSES, Api.GENERATE])
def test_the_events_of_a_malformed_stream_are_still_kept(api):
    chance = random.Random(1)
    names = ["type", "index", "delta", "message", "choices", "candidates"]
    names += ["content", "parts", "text", "response", "usage", "item"]
    leaves = [None, 0, "message_start", "content_block_start", "content_block_delta", "message_delta"]

    def anything(depth):
        if not depth or chance.random() < 0.2:
            return chance.choice(leaves)
        if chance.random() < 0.3:
            return [anything(depth - 1) for _ in range(2)]
        return {name: anything(depth - 1) for name in chance.sample(names, 4)}

    for _ in range(100):
        events = [anything(3) for _ in range(3)]
        assert line_of(stream(*events), streamed=True, api=api)["events"] == events
