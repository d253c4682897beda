"""What is sent to a provider, and what is read from its reply."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from substrate.errors import InvalidArgument, PermissionDenied
from substrate.model.providers import Api
from substrate.proto import control_pb2 as pb
from substrate.proxy.http.messages import Request
from substrate.proxy.outbound.models.meter import Meter
from substrate.proxy.outbound.models.proxy import prepare

PARAMETERS = {
    "temperature": 0.5,
    "maxTokens": 900.0,
    "topK": 4.0,
    "stopSequences": ["x"],
    "systemInstruction": "s",
}
GENERATE = "/v1beta/models/g:generateContent"


def call(provider, target, body, parameters=None, base_url="", method=b"POST", headers=()):
    route = pb.ModelRoute(
        provider=provider, model="m", base_url=base_url, parameters_json=json.dumps(parameters or {})
    )
    request = Request(method, target.encode(), list(headers), has_body=True)
    return prepare(route, target.partition("?")[0], request, json.dumps(body).encode())


def sent(*arguments, **options):
    return json.loads(call(*arguments, **options).body)


def test_parameters_take_each_providers_spelling():
    common = {"model": "m", "temperature": 0.5}
    assert sent("anthropic", "/v1/messages", {}, PARAMETERS) == common | {
        "max_tokens": 900,
        "top_k": 4,
        "stop_sequences": ["x"],
        "system": "s",
    }
    assert sent("openai", "/v1/chat/completions", {"messages": []}, PARAMETERS) == common | {
        "max_completion_tokens": 900,
        "stop": ["x"],
        "messages": [{"role": "system", "content": "s"}],
    }
    assert sent("openai", "/v1/responses", {}, PARAMETERS) == common | {
        "max_output_tokens": 900,
        "instructions": "s",
    }
    assert sent("google", GENERATE, {}, PARAMETERS) == {
        "generationConfig": {"temperature": 0.5, "maxOutputTokens": 900, "topK": 4, "stopSequences": ["x"]},
        "systemInstruction": {"parts": [{"text": "s"}]},
    }
    own_server = call("openai", "/v1/chat/completions", {}, PARAMETERS, "http://vllm.corp/v1")
    assert b'"max_tokens":900,' in own_server.body and b'"top_k":4' in own_server.body


@pytest.mark.parametrize(
    ("provider", "path", "body", "parameters"),
    [
        (
            "anthropic",
            "/v1/messages",
            {"temperature": 0, "max_tokens": 5},
            {"temperature": 1, "maxTokens": 9},
        ),
        ("anthropic", "/v1/messages", {"thinking": {"type": "enabled"}}, {"temperature": 0.2, "topK": 1}),
        ("anthropic", "/v1/messages", {"top_p": 0.9}, {"temperature": 0.2, "seed": 1}),
        ("anthropic", "/v1/messages", {"max_tokens": 5}, {"thinking": {"budget_tokens": 2048}}),
        ("anthropic", "/v1/messages", {"max_tokens": 5}, {"thinking": {"budgetTokens": 2048}}),
        (
            "anthropic",
            "/v1/messages",
            {"thinking": {"type": "enabled"}, "tools": [1]},
            {"toolChoice": {"type": "any"}},
        ),
        ("openai", "/v1/chat/completions", {"temperature": 0}, {"reasoningEffort": "high"}),
        ("openai", "/v1/responses", {"top_p": 1}, {"reasoning": {"effort": "high"}}),
        ("anthropic", "/v1/messages/count_tokens", {}, PARAMETERS),
        ("openai", "/v1/chat/completions", {"max_tokens": 5}, {"max_completion_tokens": 9, "stream": True}),
        ("openai", "/v1/responses", {"reasoning": {"effort": "high"}}, {"temperature": 0.2}),
        ("google", GENERATE, {"generation_config": {"max_output_tokens": 5}}, {"maxTokens": 9}),
        ("google", GENERATE, {"cachedContent": "c"}, {"systemInstruction": "s"}),
    ],
)
def test_parameters_give_way_to_the_caller_and_stay_out_where_they_do_not_fit(
    provider, path, body, parameters
):
    body = body | {"model": "the caller's"}
    assert sent(provider, path, body, parameters) == body


@pytest.mark.parametrize(
    ("provider", "path", "base_url", "target"),
    [
        ("anthropic", "/v1/messages?beta=true", "", "/v1/messages?beta=true"),
        ("anthropic", "/v1/messages", "https://a.corp/v1/", "/v1/messages"),
        ("anthropic", "/v1/messages", "https://a.corp/claude", "/claude/v1/messages"),
        ("openai", "/v1/responses", "", "/v1/responses"),
        ("openai", "/v1/responses", "https://a.corp", "/v1/responses"),
        ("openai", "/v1/responses", "https://a.corp/v1beta/openai/?v=2", "/v1beta/openai/responses?v=2"),
        ("google", f"{GENERATE}?alt=sse&key=x&fields=candidates", "", f"{GENERATE}?alt=sse"),
        ("google", f"{GENERATE}?alt=proto", "", GENERATE),
        ("google", "/models/g:generateContent", "", GENERATE),
    ],
)
def test_a_base_url_works_as_people_write_it(provider, path, base_url, target):
    assert call(provider, path, {}, base_url=base_url).target == target


@pytest.mark.parametrize(
    ("provider", "path", "body"),
    [
        ("anthropic", "/v1/messages/batches", {}),
        ("anthropic", "/v1/messages/../files", {}),
        ("openai", "/v1/images/generations", {}),
        ("openai", "/v1/models/ft:m", {}),
        ("openai", "/v1/responses", {"background": True}),
        ("google", "/v1beta/models/g:batchGenerateContent", {}),
        ("google", "/v1beta/models/../files:generateContent", {}),
    ],
)
def test_nothing_unmetered_passes(provider, path, body):
    with pytest.raises(PermissionDenied):
        call(provider, path, body)


def test_only_posts_of_json_objects_pass():
    with pytest.raises(PermissionDenied, match="not GET /v1/responses"):
        call("openai", "/v1/responses", {}, method=b"GET")
    with pytest.raises(InvalidArgument, match="JSON object"):
        call("openai", "/v1/responses", [])


def test_beta_headers_pass_and_the_callers_keys_do_not():
    names = (
        b"Anthropic-Beta",
        b"x-api-key",
        b"Authorization",
        b"Host",
        b"Accept-Encoding",
        b"Content-Length",
    )
    headers = call("anthropic", "/v1/messages", {}, headers=[(name, b"1") for name in names]).headers
    assert [name for name, value in headers if value == b"1"] == [b"Anthropic-Beta"]


def events(*messages, end="\n\n"):
    return "".join(f"data: {json.dumps(message)}{end}" for message in messages).encode()


WORD = {"choices": [{"delta": {"content": '"usage": {}'}}], "usage": None}
CACHED = {"input_tokens": 3, "cache_read_input_tokens": 4, "output_tokens": 1}
THOUGHT = {"promptTokenCount": 7, "candidatesTokenCount": 2, "thoughtsTokenCount": 7}
REPLIES = [
    (Api.MESSAGES, True, events({"message": {"usage": CACHED}}, {"usage": {"output_tokens": 9}})),
    (Api.CHAT, True, events(WORD, {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 9}})),
    (Api.RESPONSES, True, events({"response": {"usage": {"input_tokens": 7, "output_tokens": 9}}})),
    (
        Api.GENERATE,
        True,
        events({"usageMetadata": {"promptTokenCount": 7}}, {"usageMetadata": THOUGHT}, end="\r\n\r\n"),
    ),
    (Api.GENERATE, False, json.dumps([{}, {"usageMetadata": THOUGHT}]).encode()),
]


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(REPLIES), st.integers(1, 200))
def test_counts_do_not_depend_on_how_a_reply_is_cut(reply, size):
    api, streamed, data = reply
    meter = Meter(api, 1000, events=streamed, hide_usage=api is Api.CHAT)
    passed = b"".join(meter.feed(data[at : at + size]) for at in range(0, len(data), size)) + meter.feed(b"")
    assert passed == (events(WORD) if api is Api.CHAT else data)
    assert meter.tokens() == (7, 9)


def iteration(kind, prompt, completion):
    return {
        "type": kind,
        "input_tokens": prompt - 1,
        "cache_read_input_tokens": 1,
        "output_tokens": completion,
    }


MAIN = iteration("message", 200, 20)


@pytest.mark.parametrize(
    ("api", "usage", "expected"),
    [
        (Api.MESSAGES, MAIN | {"iterations": [MAIN]}, (200, 20)),
        (Api.MESSAGES, MAIN | {"iterations": [iteration("compaction", 9000, 300), MAIN]}, (9200, 320)),
        (Api.MESSAGES, MAIN | {"iterations": [iteration("advisor_message", 50, 5)]}, (250, 25)),
        (Api.MESSAGES, MAIN | {"iterations": [MAIN, MAIN | {"type": "fallback_message"}]}, (400, 40)),
        (Api.MESSAGES, MAIN | {"iterations": [None, {"input_tokens": "?"}]}, (200, 20)),
        (Api.CHAT, {"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 109}, (7, 102)),
        (Api.RESPONSES, {"input_tokens": 7, "output_tokens": 9, "total_tokens": 16}, (7, 9)),
        (Api.GENERATE, THOUGHT | {"toolUsePromptTokenCount": 30, "totalTokenCount": 46}, (37, 9)),
    ],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_every_reported_token_is_counted_once(api, usage, expected, streamed):
    message = {"usageMetadata": usage, "finishReason": "STOP"} if api is Api.GENERATE else {"usage": usage}
    meter = Meter(api, 1000, events=streamed, hide_usage=False)
    meter.feed(events(message) if streamed else json.dumps(message).encode())
    meter.feed(b"")
    assert meter.tokens() == expected and meter.is_final


def test_a_broken_stream_is_bounded_by_its_text_unless_it_reasoned():
    meter = Meter(Api.MESSAGES, 1000, events=True, hide_usage=False)
    meter.feed(events({"message": {"usage": CACHED}}, {"delta": {"text": "x" * 40}}))
    assert meter.most(1000, 500) == 7 + 40
    meter.feed(events({"content_block": {"type": "thinking", "thinking": ""}}))
    assert meter.most(1000, 500) == 7 + 500


def test_a_reply_that_never_gave_its_count_is_not_free():
    meter = Meter(Api.CHAT, 1000, events=True, hide_usage=True)
    meter.feed(events({"choices": [{"delta": {"content": "x" * 400}}]}))
    assert meter.tokens() == (250, 100)


def test_a_stream_that_ends_in_an_error_is_charged_for_its_text():
    meter = Meter(Api.MESSAGES, 1000, events=True, hide_usage=False)
    meter.feed(events({"message": {"usage": CACHED}}, {"delta": {"text": "x" * 400}}, {"type": "error"}))
    meter.feed(b"")
    assert meter.tokens() == (7, 100)


@pytest.mark.parametrize(
    ("fields", "adds_content"),
    [
        ({"input": 'what is "previous_response_id": for, at {"url":"http://a"}?'}, False),
        ({"previous_response_id": "r"}, True),
        ({"input": [{"type": "input_image", "image_url": "https://a.test/b.png"}]}, True),
        ({"tools": [{"type": "web_search"}]}, True),
    ],
)
def test_a_call_that_refers_to_other_content_reserves_a_whole_context(fields, adds_content):
    prepared = call("openai", "/v1/responses", fields | {"max_output_tokens": 5})
    assert (prepared.most_tokens > len(prepared.body) + 5) == adds_content
