"""Embeddings, lists of models, compactions and WebSockets, and the habits of a self-hosted server."""

import json

import pytest

from substrate.errors import PermissionDenied
from substrate.model import providers
from substrate.model.providers import Api
from substrate.proto import control_pb2 as pb
from substrate.proxy.http.messages import Request
from substrate.proxy.outbound.models import inputs, requests
from substrate.proxy.outbound.models.budget import UNCAPPED_OUTPUT
from substrate.proxy.outbound.models.meter import EmbeddingMeter, Meter
from tests.substrate.proxy.outbound.rig import python
from tests.substrate.proxy.outbound.test_calls import PARAMETERS, call, events
from tests.support.models import Answer, FakeProvider
from tests.support.programs import eventually

ASK = """
import http.client, json, os, sys, urllib.parse
url = urllib.parse.urlsplit(os.environ["AX_MODELS_URL"])
for path, body, headers in json.loads(sys.argv[1]):
    connection = http.client.HTTPConnection(url.netloc)
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
    reply = connection.getresponse()
    print(json.dumps([reply.status, json.load(reply)]))
"""


@pytest.mark.parametrize(
    ("provider", "path", "base_url", "target"),
    [
        ("openai", "/v1/models?key=x", "", "/v1/models"),
        ("openai", "/v1/models", "http://vllm.corp:8000", "/v1/models"),
        ("openai", "/v1/models/Qwen/Qwen3-0.6B", "https://a.corp/llm", "/llm/models/Qwen/Qwen3-0.6B"),
        ("anthropic", "/v1/models?after_id=a", "https://a.corp/claude", "/claude/v1/models?after_id=a"),
        ("google", "/models?pageToken=a&key=x", "", "/v1beta/models?pageToken=a"),
        ("google", "/v1beta/models/g", "", "/v1beta/models/g"),
    ],
)
def test_a_list_is_free_and_has_no_body(provider, path, base_url, target):
    made = call(provider, path, {"a": 1}, PARAMETERS, base_url, method=b"GET")
    assert (made.target, made.body, made.cost) == (target, b"", None)


@pytest.mark.parametrize("path", ["/v1/models/../files", "/v1/models/a%2F..%2F..%2Ffiles", "/v1/files"])
def test_a_list_leads_nowhere_else(path):
    with pytest.raises(PermissionDenied):
        call("openai", path, {}, method=b"GET")


@pytest.mark.parametrize(
    ("method", "upgrade", "status"),
    [(b"GET", b"WebSocket", 426), (b"HEAD", b"", 404), (b"POST", b"h2c", None)],
)
def test_a_probe_is_told_from_a_call(method, upgrade, status):
    assert requests.probe_status(Request(method, b"/", [(b"Upgrade", upgrade)], has_body=False)) == status


def test_calls_that_cannot_be_shortened_reserve_all_that_they_can_use():
    body = {"model": "m", "input": "text"}
    embedding, compaction = (
        call("openai", path, body, PARAMETERS) for path in ("/v1/embeddings", "/v1/responses/compact")
    )
    assert embedding.fields() == compaction.fields() == body
    assert embedding.cost.least == embedding.cost.most == len(embedding.body)
    assert compaction.cost.least == compaction.cost.most == len(compaction.body) + UNCAPPED_OUTPUT
    assert inputs.count_request(Api.COMPACT, compaction.path, body) == ("/v1/responses/input_tokens", body)
    file = {"requests": [{"content": {"parts": [{"fileData": {"fileUri": "u"}}]}}]}
    assert call("google", "/models/g:batchEmbedContents", file).cost.most == inputs.LARGEST_CONTEXT


@pytest.mark.parametrize("size", [1, 1000, 1 << 20])
@pytest.mark.parametrize("order", [1, -1])
def test_an_embeddings_count_is_found_at_either_end(size, order):
    fields = [("data", [0.5] * 5000), ("usage", {"prompt_tokens": 77, "completion_tokens": None})]
    data, meter = json.dumps(dict(fields[::order])).encode(), EmbeddingMeter(1000)
    assert b"".join(meter.feed(data[at : at + size]) for at in range(0, len(data) + size, size)) == data
    assert meter.is_final and meter.tokens() == (77, 0)


def test_a_count_in_each_event_is_final_only_with_the_sum_of_the_choices():
    def event(completion, *choices):
        return events({"choices": choices, "usage": {"prompt_tokens": 7, "completion_tokens": completion}})

    meter = Meter(Api.CHAT, 1000, events=True, hide_usage=True)
    first = event(1, {"delta": {"reasoning": "hm"}}) + event(2, {"index": 0, "finish_reason": "stop"})
    assert meter.feed(first) == first and not meter.is_final
    assert meter.feed(event(9)) == b"" and meter.is_final and meter.tokens() == (7, 9)


def test_frameworks_find_the_model_under_their_own_names():
    routes = [pb.ModelRoute(provider=name, model="m") for name in ("openai", "google")]
    found = providers.variables(routes, "http://here")
    assert (found["OPENAI_DEFAULT_MODEL"], found["OPENAI_API_BASE"]) == ("m", "http://here/openai/v1")
    assert found["GEMINI_API_BASE"] == "http://here/google"
    assert "OPENAI_DEFAULT_MODEL" not in providers.variables(routes[1:], "http://here")


def test_they_pass_to_a_server_with_no_key_within_the_budget_and_are_recorded(rig):
    text = {"content": {"parts": [{"text": "a"}]}}
    asked = [
        ("/openai/v1/responses", None, {"Connection": "Upgrade", "Upgrade": "websocket"}),
        ("/openai/v1/embeddings", {"input": "a"}, {"Authorization": "Bearer mine"}),
        ("/google/v1beta/models/e:batchEmbedContents", {"requests": [text]}, {}),
        ("/openai/v1/embeddings", {"input": "a" * 100}, {}),
        ("/google/v1beta/models", None, {}),
    ]
    with FakeProvider(lambda _: Answer("m", prompt_tokens=40)) as server:
        models = rig.models(server, "openai", "google", secret=None)
        actor = rig.create(access={"models": models, "max_tokens": 150, "record": True})
        assert python(actor, ASK, json.dumps(asked[:1])).startswith("[426")
        replies = list(map(json.loads, python(actor, ASK, json.dumps(asked[1:])).splitlines()))
    assert [status for status, _ in replies] == [200, 200, 403, 200]
    assert replies[3][1] == {"models": [{"name": "models/m"}]}
    assert len(server.calls) == 3 and "authorization" not in server.calls[0].headers and not server.counts
    usage = actor.info().usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (80, 0)

    def calls():
        found = [line for line in rig.client.trace(actor.name) if line["kind"] == "model-call"]
        return found if len(found) >= 4 else None

    embedded, _, refused, listed = eventually(calls)
    assert (embedded["request"]["input"], embedded["response"]) == ("a", replies[0][1])
    assert "budget" in refused["error"] and listed["response"] == replies[3][1]
