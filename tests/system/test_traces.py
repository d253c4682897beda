"""Traces, token totals, quotas and expiring tokens, as users meet them on the shared cluster."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest

import substrate
from substrate.proto import control_pb2 as pb
from tests.support.command import Command, task
from tests.support.models import KEY, Answer, FakeProvider

AGENT = """
import json, os, socket, sys, urllib.request as http
def ask(text, **more):
    body = json.dumps({"max_tokens": 50, "messages": [{"role": "user", "content": text}], **more})
    try:
        return http.urlopen(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", body.encode()).read()
    except http.HTTPError as error:
        return error.read()
"""


@pytest.fixture
def ax(cluster, client):
    with Command(cluster, client.atespace) as command:
        yield command


@pytest.fixture
def provider(client, ax):
    def script(call):
        refuses = call.body["messages"][0]["content"] == "fail"
        return Answer(f"bad key {KEY}", status=401) if refuses else Answer("one two three", prompt_tokens=100)

    with FakeProvider(script, key=KEY) as server:
        server.count = script
        client.put_secret("key", {"key": KEY})
        secret = {"name": "key", "key": "key"}
        spec = {"provider": "anthropic", "model": "small", "baseURL": server.url, "secretKey": secret}
        server.model = json.dumps({"kind": "Model", "metadata": {"name": "m"}, "spec": spec}) + "\n"
        yield server


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def of_kind(lines, kind):
    return [line for line in lines if line["kind"] == kind]


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        assert (self.path, self.headers["content-type"]) == ("/v1/traces", "application/json")
        self.server.spans += body["resourceSpans"][0]["scopeSpans"][0]["spans"]
        self.send_response(200)
        self.end_headers()


def test_a_retried_task_is_recorded_and_its_trace_and_totals_outlive_it(cluster, client, ax, provider):
    host, port = urlsplit(provider.url).hostname, provider.server_port
    program = AGENT + (
        "if os.environ['AX_ATTEMPT'] == '1':\n"
        "    ask('fail')\n"
        "    try: socket.gethostbyname('refused.test')\n"
        "    finally: sys.exit(3)\n"
        "ask('plain'); ask('stream', stream=True)\n"
        f"socket.create_connection(({host!r}, {port})).close()\n"
    )
    rule = {"host": host, "port": port}
    gateway = {
        "kind": "Gateway",
        "metadata": {"name": "g"},
        "spec": {"egress": {"allowlist": {"hosts": [rule]}}},
    }
    spec = {"models": ["m"], "gateway": {"name": "g"}, "record": True, "retries": 1}
    manifests = provider.model + json.dumps(gateway) + "\n"
    ax(
        "apply",
        "-f",
        "-",
        input=manifests + task("a", "python3", "-c", program, labels={"team": "x"}, **spec),
    )
    followed = parsed(ax("trace", "a", "-f"))
    phases = [(line["phase"], line["attempt"]) for line in followed if "phase" in line]
    assert ("Running", 1) in phases and phases[-1] == ("Completed", 2)

    ax("delete", "task", "a")
    lines = list(client.trace("a"))
    assert lines[: len(followed)] == followed and KEY not in json.dumps(lines)
    assert [line["seq"] for line in lines] == list(range(1, len(lines) + 1))
    failed, plain, streamed = of_kind(lines, "model-call")
    assert failed["status"] == 401 and failed["response"]["error"]["message"] == "bad key [redacted]"
    assert [call["request"] for call in (failed, plain, streamed)] == [call.body for call in provider.calls]
    assert streamed["response"] | {"id": ""} == plain["response"] | {"id": ""} and streamed["events"]
    connections = [(line["event"], line["host"]) for line in of_kind(lines, "connection")]
    assert connections[0] == ("refused", "refused.test") and ("opened", rule["host"]) in connections
    assert not any(b"one two three" in file.read_bytes() for file in cluster.home.glob("store/traces/*"))

    assert ax("usage", "--by", "team").split()[7:] == [client.atespace, "m", "x", "2", "200", "10", "210"]
    assert client.usage({"team": "y"}) == [] and client.usage()[0].prompt_tokens == 200

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        collector.spans = []
        threading.Thread(target=collector.serve_forever, args=(0.02,), daemon=True).start()
        ax("trace", "a", "--otlp", f"http://127.0.0.1:{collector.server_port}")
        collector.shutdown()
    *spans, root = collector.spans
    assert len(spans) >= len(lines) and {span["parentSpanId"] for span in spans} == {root["spanId"]}
    calls = [span for span in spans if span["name"] == "chat small"]
    assert [span.get("status", {}).get("code") for span in calls] == [2, None, None]
    assert {"key": "gen_ai.usage.input_tokens", "value": {"intValue": "100"}} in calls[1]["attributes"]


def test_commands_are_traced_and_a_fork_names_its_branch_point(client, ax):
    box = client.create("box", trace=True)
    box.exec(["sh", "-c", "exit 7"], env={"PASSWORD": "hunter2"})
    [child] = box.fork()
    box.exec(["true"])
    child.delete()
    lines = box.trace()
    started, exited, *later = of_kind(lines, "command")
    assert (started["command"], exited["exit_code"], exited["id"]) == (
        ["sh", "-c", "exit 7"],
        7,
        started["id"],
    )
    assert "hunter2" not in json.dumps(lines)
    [branch] = parsed(ax("trace", child.name, "--kind", "fork", "-f"))
    assert branch["parent"] == "box" and exited["seq"] <= branch["parent_seq"] < later[0]["seq"]
    assert of_kind(lines, "fork")[0]["children"] == [child.name]
    with pytest.raises(substrate.NotFound, match="has no trace"):
        client.create("plain").trace()


def test_quotas_queue_running_work_and_refuse_the_rest(client, ax):
    ax("set", "quota", "--running", "0", "--actors", "2")

    def create(number):
        try:
            return client.create(f"a{number}")
        except substrate.QuotaExceeded as error:
            assert "a quota of 2 actors, and uses 2" in str(error)

    with ThreadPoolExecutor() as pool:
        first, second = filter(None, pool.map(create, range(8)))
        calls = [pool.submit(box.exec, ["true"]) for box in (first, second)]
        while client.quota().waiting < 2:
            assert not any(call.done() for call in calls)
        assert "a quota of 0 running actors" in first.info().waiting
        assert client.set_quota(running=1, actors=None, storage="1Ki").limits == pb.QuotaAmounts(
            running=1, storage=1024
        )
        assert [call.result().exit_code for call in calls] == [0, 0]
    assert sorted(box.info().state for box in (first, second)) == ["Running", "Suspended"]
    first.suspend(), second.suspend()
    with pytest.raises(substrate.QuotaExceeded, match="a quota of 1024 bytes of storage, and uses"):
        first.fork()
    row = ax("get", "quotas", "--no-headers").split()
    assert (row[0], row[1], row[4]) == (client.atespace, "0/1", "2/-") and row[5].endswith("/1.0KiB")
    assert "takes a whole number" in ax.fails("set", "quota", "--actors", "1.5")
    ax("delete", "quota", client.atespace)
    assert client.quota() is None and client.create()


def test_templates_and_images_count_as_storage(client, ax):
    def used():
        return client.quota().used.storage

    client.set_quota(storage="10Gi")
    control, spec = ax.session.control, pb.ActorSpec(for_image=True)
    made = control.CreateActor(pb.CreateActorRequest(atespace=client.atespace, name="box", spec=spec))
    box, commit = (
        client.get("box"),
        pb.CommitRequest(actor=pb.Ref(atespace=client.atespace, id=made.id, name="box")),
    )
    box.exec(["sh", "-c", "head -c 1000000 /dev/zero > /layer"])
    layers = control.CommitActor(commit, timeout=None).size
    box.suspend()
    held = box.info().held_bytes
    box.save_template("saved")
    assert used() == layers + 2 * held and layers > 1_000_000
    client.set_quota(storage=used())
    for refused in (client.create, lambda: box.save_template("more"), lambda: control.CommitActor(commit)):
        with pytest.raises(substrate.QuotaExceeded, match="of storage"):
            refused()
    client.delete_template("saved")
    assert client.create() and used() == layers + held
    client.set_quota(storage=None)


def test_a_task_says_that_it_waits_for_the_quota_and_then_runs(client, ax):
    client.set_quota(running=0)
    ax("apply", "-f", "-", input=task("a", "true"))
    while not client.quota().waiting:
        time.sleep(0.01)
    assert "has a quota of 0 running actors, and uses 0" in ax("describe", "task", "a")
    client.set_quota(running=None)
    assert [line["phase"] for line in client.trace("a", follow=True) if "phase" in line][-1] == "Completed"


def test_concurrent_calls_stop_at_the_token_quota(client, ax, provider):
    client.set_quota(tokens=600)
    program = AGENT + (
        "import concurrent.futures as futures\n"
        "print(*futures.ThreadPoolExecutor(8).map(ask, ['x'] * 16), sep='\\n')\n"
    )
    ax("apply", "-f", "-", input=provider.model + task("a", "python3", "-c", program, models=["m"]))
    calls = parsed(ax("trace", "a", "-f", "--kind", "model-call"))
    refusals = [call["error"] for call in calls if "error" in call]
    assert len(calls) == 16 and len(refusals) == 16 - len(provider.calls)
    assert all(
        f'the token quota of atespace "{client.atespace}"' in why and "of 600" in why for why in refusals
    )
    assert not any("request" in call for call in calls)
    assert 0 < client.quota().used.tokens == 105 * len(provider.calls) <= 600
    client.set_quota(tokens=None)


def test_a_token_expires_and_its_open_calls_end(cluster, client, ax):
    client.create("box", trace=True)
    secret = ax.session.control.CreateToken(pb.Token(atespace=client.atespace, name="brief", ttl=1)).secret

    def connect():
        return substrate.connect(cluster.endpoint.server, token=secret, atespace=client.atespace)

    with pytest.raises(substrate.Unauthenticated, match="the token expired at"), connect() as visitor:
        list(visitor.trace("box", follow=True))
    with pytest.raises(substrate.Unauthenticated, match="the token expired at"):
        connect()
    secret = ax("token", "create", "brief", "--ttl", "3h").strip()
    assert ax("token", "list").split()[-1] == "2h"
    with connect() as visitor, pytest.raises(substrate.PermissionDenied):
        visitor.set_quota(running=100)
