"""A sandbox's life, its copies and its keys, through the official package."""

import hashlib
import json
import os
import time
from types import SimpleNamespace

import e2b
import httpx
import pytest
from e2b import Sandbox, SandboxQuery, SandboxState

import substrate
from ax_api.e2b import api_keys
from ax_api.e2b.directory import Directory
from ax_api.e2b.keys import Keys
from ax_api.e2b.web import State
from substrate.model.token_hashes import digest_of, stand_in
from substrate.proto import control_pb2 as pb
from substrate.proto.control_pb2_grpc import ControlStub
from tests.support.e2b import variables
from tests.support.programs import eventually

pytestmark = pytest.mark.usefixtures("e2b_env")


def seconds_left(sandbox):
    return sandbox.get_info().end_at.timestamp() - time.time()


def ids(limit=None, order=None, **query):
    pages, found = Sandbox.list(SandboxQuery(**query), limit=limit, order=order), []
    while pages.has_next:
        found.append([each.sandbox_id for each in pages.next_items()])
    return found


def test_a_pause_keeps_processes_and_only_connect_ends_it(client):
    sandbox = Sandbox.create(timeout=1000, memory_mb=512)
    handle = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
    (sample,) = sandbox.get_metrics()
    assert 0 < sample.mem_used < sample.mem_total == 512 << 20
    assert 0 < sample.disk_used < sample.disk_total == 32 << 30
    assert (sandbox.pause(), sandbox.pause(), sandbox.is_running()) == (True, False, False)
    for refused in (handle.wait, lambda: sandbox.commands.run("true"), lambda: sandbox.files.write("a", "")):
        with pytest.raises(e2b.SandboxNotRunningException, match="paused"):
            refused()
    info = client.get(sandbox.sandbox_id).info()
    assert (sandbox.get_info().state, info.tier, info.expires_at) == (SandboxState.PAUSED, "stored", None)

    sandbox = Sandbox.connect(sandbox.sandbox_id, timeout=2000)
    sandbox.commands.send_stdin(handle.pid, "still here")
    sandbox.commands.close_stdin(handle.pid)
    assert sandbox.commands.connect(handle.pid).wait().stdout == "still here"
    sandbox.connect(timeout=500)
    assert 1500 < seconds_left(sandbox) <= 2000

    sandbox.set_timeout(0)
    eventually(lambda: not client.actors())
    assert (sandbox.is_running(), sandbox.kill()) == (False, False)
    with pytest.raises(e2b.SandboxNotRunningException):
        sandbox.commands.run("true")
    with pytest.raises(e2b.SandboxNotFoundException):
        sandbox.connect()


def test_a_parked_sandbox_is_running_and_keeps_its_connections(cluster, client):
    sandbox = Sandbox.create()
    handle = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
    handle.send_stdin("before ")
    request = pb.SuspendRequest(actor=pb.Ref(atespace=client.atespace, name=sandbox.sandbox_id), park=True)
    with cluster.endpoint.channel() as channel:
        assert ControlStub(channel).SuspendActor(request, metadata=cluster.endpoint.metadata).generation
    assert (sandbox.is_running(), sandbox.get_info().state) == (True, SandboxState.RUNNING)
    handle.send_stdin("after")
    handle.close_stdin()
    assert handle.wait().stdout == "before after"


def test_our_own_templates_and_images_are_templates(client):
    client.create_template("own", cwd="/tmp", env={"A": "1"}, egress=["example.com"])
    client.pull_image("ax.internal/base", "named")
    sandbox = Sandbox.create("own")
    assert sandbox.commands.run("echo $A $PWD $(id -un)").stdout == "1 /tmp root\n"
    assert client.get(sandbox.sandbox_id).info().spec.access.egress == ["example.com"]
    assert Sandbox.create("named").commands.run("sudo -u user id -un").stdout == "user\n"


def test_a_time_out_can_pause_and_traffic_resume(client):
    sandbox = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandbox.files.write("kept", "yes")
    sandbox.set_timeout(0)
    eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED)
    assert sandbox.files.read("kept") == "yes"
    assert sandbox.get_info().state == SandboxState.RUNNING
    assert 100 < seconds_left(sandbox) <= 300


def test_snapshots_and_forks_carry_files_processes_and_variables():
    sandbox = Sandbox.create(envs={"A": "parent"}, metadata={"role": "a=b&c d/é%20"})
    pid = sandbox.commands.run("echo saved >file; sleep 1000", background=True, timeout=0).pid
    eventually(lambda: sandbox.files.exists("file"))
    named, unnamed = sandbox.create_snapshot("ready"), sandbox.create_snapshot()
    forks = sandbox.fork(count=2)
    sandbox.files.write("file", "later")
    clone = Sandbox.create("ready", envs={"B": "clone"})
    for copy, expected in ((forks[0], "saved parent"), (clone, "saved parent clone")):
        assert copy.commands.run(f"kill -0 {pid} && echo $(cat file) $A $B").stdout.strip() == expected

    pages = Sandbox.list_snapshots(limit=1)
    listed = [pages.next_items()[0].snapshot_id, pages.next_items()[0].snapshot_id, pages.has_next]
    assert listed == [unnamed.snapshot_id, "ready:default", False]
    assert (Sandbox.delete_snapshot(named.snapshot_id), Sandbox.delete_snapshot("ready")) == (True, False)

    forks[1].pause()
    newest_first = [each for page in ids() for each in page]
    assert (newest_first[0], newest_first[-1], len(newest_first)) == (clone.sandbox_id, sandbox.sandbox_id, 4)
    assert ids(limit=3) == [newest_first[:3], newest_first[3:]]
    assert ids(limit=2, order="asc") == [newest_first[:1:-1], newest_first[1::-1]]
    assert ids(metadata={"role": "a=b&c d/é%20"}) == [newest_first[1:]]
    assert ids(state=[SandboxState.PAUSED]) == [[forks[1].sandbox_id]]
    assert ids(template="ready:default") == [[clone.sandbox_id]]


SLOW_SERVER = """
from http.server import *
class Slow(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.send_header("content-length", "1")
        self.end_headers()
    def do_GET(self):
        self.do_HEAD()
        self.rfile.read()
ThreadingHTTPServer(("127.0.0.1", 3000), Slow).serve_forever()
"""


def test_a_key_has_its_tokens_atespace_audit_lines_and_end(cluster, atespace):
    token = cluster.ax("token", "create", "harness", "-a", atespace).stdout.strip()
    key = variables(cluster, atespace, token)["E2B_API_KEY"]
    options = {"api_key": key, "idempotency_key": "once", "network": {"allow_public_traffic": False}}
    sandbox = Sandbox.create(**options)
    assert Sandbox.create(**options).sandbox_id == sandbox.sandbox_id
    seen = sandbox.commands.run("cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; true", user="root").stdout
    assert not any(secret in seen for secret in (token, key, sandbox._envd_access_token))
    lines = map(json.loads, (cluster.home / "logs/audit.log").read_text().splitlines())
    own = {line["method"] for line in lines if line["caller"] == f"{atespace}/harness"}
    assert own >= {"CreateActor", "LaunchProcess"}

    with pytest.raises(e2b.SandboxException, match="limited to the atespace"):
        Sandbox.create(api_key=api_keys.encode("other", token))
    with pytest.raises(e2b.SandboxNotFoundException):
        Sandbox.connect(sandbox.sandbox_id, api_key=api_keys.encode("other", cluster.endpoint.token))
    signed = sandbox.download_url("/etc/passwd")
    again = Sandbox.connect(sandbox.sandbox_id, api_key=api_keys.encode(atespace, cluster.endpoint.token))
    visitor, other_key = (
        {"host": sandbox.get_host(49999), "e2b-traffic-access-token": each.traffic_access_token}
        for each in (sandbox, again)
    )
    owner = other_key | {"x-access-token": sandbox._envd_access_token}
    link = f"{os.environ['E2B_API_URL']}/templates/t/files/{'0' * 64}"
    upload = httpx.get(link, headers={"x-api-key": key}).json()["url"]

    def statuses():
        replies = [httpx.get(signed, headers=each, timeout=120) for each in ({}, owner, visitor, other_key)]
        return [each.status_code for each in (httpx.put(upload, content=b"tar", timeout=120), *replies)]

    def revoking():
        yield b"begun"
        cluster.ax("token", "revoke", "harness", "-a", atespace)
        yield b"and ended"

    assert statuses() == [200, 200, 502, 502, 502]  # No interpreter listens.
    sandbox.files.write("server.py", SLOW_SERVER)
    sandbox.commands.run("python3 server.py", background=True, timeout=0)
    visit = {"url": signed, "headers": visitor | {"host": sandbox.get_host(3000)}, "timeout": 120}
    eventually(lambda: httpx.head(**visit).is_success)
    with pytest.raises(substrate.Unauthenticated):  # Only the administrator can act for another.
        substrate.connect(cluster.endpoint.server, token=stand_in(token, digest_of(cluster.endpoint.token)))
    with httpx.stream("GET", **visit) as unfinished:
        assert httpx.put(upload, content=revoking(), timeout=120).status_code == 401
        with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
            unfinished.read()
    assert statuses() == [401, 401, 401, 401, 502]
    for refused in (
        sandbox.get_info,
        lambda: sandbox.commands.run("true"),
        lambda: Sandbox.create(api_key="e2b_00"),
    ):
        with pytest.raises(e2b.AuthenticationException):
            refused()


def test_neither_a_record_nor_an_access_token_holds_a_key():
    keys, client = (
        Keys(bytes(64)),
        SimpleNamespace(atespace="a", endpoint=SimpleNamespace(token="axt_secret")),
    )
    directory, key_id = Directory(State(keys, None, 0)), f"a:{hashlib.sha256(b'axt_secret').hexdigest()}"
    assert [keys.unseal("key id", each) for each in directory.key_annotations(client, {}).values()] == [
        key_id
    ]
    assert keys.unseal("access", directory.access_token(client, "id")) == f"{key_id}/id"


@pytest.mark.parametrize(("most", "waits"), [(1, True), (0, False)])
def test_a_full_quota_has_harbor_wait_if_room_can_come(client, most, waits):
    client.create()
    client.set_quota(actors=most)
    url, key = f"{os.environ['E2B_API_URL']}/v2/sandboxes", {"x-api-key": os.environ["E2B_API_KEY"]}
    reply = httpx.post(url, headers=key, json={"templateID": "base"}, timeout=120)
    assert (reply.status_code, "maximum number of concurrent" in reply.text) == (429, waits)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"templateID": "absent"}, 404, "no snapshot, template or image"),
        ({"templateID": "Not/a name"}, 404, "no snapshot, template or image"),
        ({"volumeMounts": [{"name": "v", "path": "/v"}]}, 501, "volumeMounts"),
        ({"mcp": {"github": {}}}, 501, "mcp"),
        ({"network": {"httpsPorts": [443]}}, 501, "httpsPorts"),
        ({"autoPause": True, "autoPauseMemory": False}, 501, "without its memory"),
        ({"network": {"denyOut": ["example.com"]}}, 400, "only addresses"),
        ({"network": {"allowOut": ["not a host"]}}, 400, "not an egress rule"),
        ({"envVars": {"A=B": ""}}, 400, "cannot be the name"),
        ({"metadata": {"a": "x" * 300_000}}, 400, "over the limit"),
        ({"timeout": "soon"}, 400, "timeout"),
    ],
)
def test_a_create_that_cannot_be_honoured_is_refused_and_leaves_nothing(client, body, status, words):
    url, headers = os.environ["E2B_API_URL"], {"X-API-Key": os.environ["E2B_API_KEY"]}
    reply = httpx.post(f"{url}/v2/sandboxes", json={"templateID": "base"} | body, headers=headers)
    assert (reply.status_code, reply.json()["code"]) == (status, status)
    assert words in reply.json()["message"]
    assert client.actors() == []


def test_a_route_that_we_lack_says_so():
    with pytest.raises(Exception, match="does not support POST /volumes"):
        e2b.Volume.create("data")
