"""One joined cluster, from its first node to its last. Each test leaves what the next one needs."""

import http.client
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc
import httpx
import psutil
import pytest

import substrate
from bench.chaos.relay import Relay
from bench.chaos.rig import descendants, proxies_of, sandboxes_of
from bench.chaos.subject import Subject, retry
from bench.joined.site import PROXY_PORT, Site, address_of
from substrate.control.peers import presence
from substrate.errors import Suspended
from substrate.proto.control_pb2 import Ref, Token
from tests.ax_api.controller.rig import Rig as TaskRig
from tests.ax_api.guest_services.test_services import dial, refusal, ssh
from tests.substrate.proxy.outbound.rig import Rig
from tests.support.cluster import ax
from tests.support.models import KEY, Answer
from tests.support.programs import alive, eventually
from tests.system.test_shutdown import asked, asking, ended, start

# Answers one request in two halves, and waits for a file between them.
HALVES = """
import os, socket, time
listener = socket.create_server(("127.0.0.1", 80))
while not (caller := listener.accept()[0]).recv(9999):
    pass
caller.sendall(b"HTTP/1.1 200 OK\\r\\nContent-Length: 13\\r\\n\\r\\nbefore\\n")
while not os.path.exists("/tmp/go"):
    time.sleep(0.05)
caller.sendall(b"after\\n")
time.sleep(999)
"""
HEAD, OTHER = address_of(1), address_of(2)
REQUEST = "gcs.internal_kv_get(b'autoscaler_resource_request', None)"


@pytest.fixture(scope="module")
def site(s3, tmp_path_factory):
    with Site(s3, tmp_path_factory.mktemp("site")) as site:
        site.start()
        site.other = site.nodes[1]
        yield site


@pytest.fixture(scope="module")
def near(site):
    """A client of the server on the head's node."""
    with site.head.connect() as client:
        yield client


@pytest.fixture(scope="module")
def far(site):
    with site.other.connect() as client:
        yield client


def worker_on(client, address):
    def found():
        return next((each for each in client.workers() if each.address.startswith(f"{address}:")), None)

    return retry(found, f"{address} has a worker")


def placed(client, name, address):
    subject = Subject.create(client, name)
    subject.actor.resume(worker=worker_on(client, address).name)
    subject.visit()
    return subject


def through(client, subject):
    """The same actor and history, by way of another server."""
    return Subject(retry(lambda: client.get(subject.actor.name), "the server answers"), subject.history)


def leader(client):
    return retry(client.cluster, "a server leads").pid


def test_a_held_connection_survives_a_move_between_nodes_by_way_of_the_follower(site, near, far):
    assert site.head.is_healthy() and site.other.is_healthy()
    assert leader(far) == site.head.server.pid
    with far.create("halves", command=["python3", "-c", HALVES], port=80) as actor:
        actor.resume(worker=worker_on(far, HEAD).name)
        with actor.stream("GET") as reply:
            lines = reply.iter_lines()
            assert next(lines) == "before"
            assert actor.resume(worker=worker_on(far, OTHER).name).worker == worker_on(near, OTHER).name
            actor.write_file("/tmp/go", b"")
            assert list(lines) == ["after"]
        assert "stored" in [event for event in actor.events() if event.kind == "woke"][-1].detail


def audited(node, name):
    lines = (node.folder / "home" / "logs" / "audit.log").read_text().splitlines()
    return [each["method"] for each in map(json.loads, lines) if each.get("name") == name]


def test_a_follower_serves_commands_and_files_itself_and_passes_the_rest_on(site, near, far):
    with far.create("served", command=["python3", "-m", "http.server", "80"], port=80, trace=True) as actor:
        actor.write_file("large", content := bytes(range(256)) * 20_000)
        assert actor.read_file("large") == content
        assert actor.exec(["cat"], stdin=b"in").stdout == b"in"
        with pytest.raises(substrate.Missing):
            actor.stat("absent")
        with pytest.raises(substrate.AlreadyExists):
            far.create("served")
        eventually(lambda: [line["kind"] for line in actor.trace()].count("command") == 2)
        eventually(lambda: sum(near.cluster().calls_by_tier.values()) >= 4)

        host = httpx.URL(actor.url(80)).host
        router = f"http://{site.other.outside}:{site.router_port}/large"
        eventually(lambda: httpx.get(router, headers={"host": host}, trust_env=False).content == content)

        secret = Rig(far).call("CreateToken", Token(atespace="default", name="brief")).secret
        with substrate.connect(site.other.api, token=secret) as tenant:
            handle = tenant.get("served")
            assert handle.stat("large").size == len(content)
            Rig(near).call("RevokeToken", Ref(atespace="default", name="brief"))
            for call in (handle.info, lambda: handle.stat("large")):
                with pytest.raises(substrate.Unauthenticated):
                    call()

        actor.suspend()
        with pytest.raises(Suspended):
            actor.unless_suspended().exec(["true"])
    assert audited(site.other, "served") == ["WriteFile", "Exec", "Exec"]
    assert "Exec" not in audited(site.head, "served") and "CreateActor" in audited(site.head, "served")
    assert ax(site.other.folder / "home", "get", "tasks", env={"AX_SERVER": site.other.api}).returncode == 0


def test_python_calls_through_two_servers_run_one_at_a_time_between_saves(near, far):
    class Counter:
        count = 0

        def read(self):
            return self.count

        def add(self, padding):
            import time

            seen = self.count
            time.sleep(0.005)
            self.count = seen + 1
            return self.count, padding

    def add(handle, padding):
        replies = [handle.call(timeout=30).add(padding) for _ in range(25)]
        assert all(echo == padding for _, echo in replies)
        return [count for count, _ in replies]

    with near.spawn(Counter, name="counter") as actor, ThreadPoolExecutor() as threads:
        callers = [
            (each.get("counter"), padding) for each in (near, far) for padding in (b"", bytes(1 << 20))
        ]
        calls = [threads.submit(add, *caller) for caller in callers]
        while not all(call.done() for call in calls):
            actor.suspend()
            actor.call(durable=True).read()
        assert sorted(count for call in calls for count in call.result()) == list(range(1, 101))
        assert actor.info().rollbacks == 0


def test_a_long_queue_asks_the_autoscaler_for_a_node(site, near):
    """Actors that want one worker's two slots queue, whatever the other has free."""
    name = worker_on(near, HEAD).name
    actors = [near.create(f"busy-{number}") for number in range(3)]
    with ThreadPoolExecutor() as threads:
        for actor in actors[:2]:
            actor.resume(worker=name)
            threads.submit(actor.exec, ["sleep", "999"])
            eventually(lambda actor=actor: b"sleep" in actor.exec(["sh", "-c", "cat /proc/*/comm"]).stdout)
        threads.submit(actors[2].resume, name)
        try:
            eventually(lambda: "for 1 more nodes" in site.head.log())
            eventually(lambda: site.ask_ray(REQUEST).count("CPU") == 3)
        finally:
            for actor in actors:
                actor.delete()


@contextmanager
def a_command_in_progress(actor):
    """It ends once the block has, and must not have noticed anything."""
    script = "touch /tmp/began; until rm /tmp/end; do sleep 0.05; done 2>/dev/null; rm /tmp/began; echo done"
    with ThreadPoolExecutor() as threads:
        command = threads.submit(actor.exec, ["sh", "-c", script], timeout=120)
        eventually(lambda: actor.exec(["test", "-e", "/tmp/began"]).exit_code == 0)
        yield
        assert command.result().stdout == b"done\n"


def test_the_follower_takes_over_running_actors_when_the_leader_is_killed(site, near, far):
    subjects = [placed(far, "on-head", HEAD), placed(far, "on-other", OTHER)]
    workers = {each.pid for each in far.workers()}
    halves = far.create("halves", command=["python3", "-c", HALVES], port=80)
    with halves, halves.stream("GET") as reply, a_command_in_progress(halves):
        lines = reply.iter_lines()
        assert next(lines) == "before"
        site.head.kill_server()
        with ThreadPoolExecutor() as threads:
            election = threads.submit(far.cluster)
            while not election.done():
                assert site.other.is_healthy()
                assert all(each.try_visit() for each in subjects)
        assert election.result().pid == site.other.server.pid
        halves.exec(["touch", "/tmp/go", "/tmp/end"])
        assert list(lines) == ["after"]
    for each in subjects:
        each.visit()
        assert each.history.rollbacks == 0
    site.head.start_server()
    assert leader(near) == site.other.server.pid
    assert {each.pid for each in near.workers()} == workers
    eventually(lambda: "CPU" not in site.ask_ray(REQUEST))  # What the dead leader asked for.
    for each in subjects:
        each.actor.delete()


def test_a_leader_and_a_worker_that_are_cut_off_together_fall_silent_and_then_rejoin(site, near, far):
    assert leader(near) == site.other.server.pid
    subject, stale = placed(near, "cut-off", OTHER), worker_on(near, OTHER)
    subject.suspend()
    subject.actor.resume(worker=stale.name)
    subject.visit()
    sandboxes = sandboxes_of(stale.pid)
    handle = far.get("cut-off")

    site.other.set_cable("down")
    try:
        retry(lambda: near.get("cut-off").info().rollbacks, "its lease is revoked")
        subject.visit()
        assert (subject.history.rollbacks, subject.actor.info().worker) == (1, worker_on(near, HEAD).name)
        assert site.head.is_healthy() and not site.other.is_healthy()
        with pytest.raises((substrate.Timeout, substrate.Unavailable)):
            handle.request("POST", "/stale", timeout=1)
    finally:
        site.other.set_cable("up")

    eventually(lambda: not alive(sandboxes))
    eventually(site.other.is_healthy)
    assert leader(far) == site.head.server.pid
    subject = through(far, subject)
    subject.visit()
    assert "stale" not in subject.history.words
    retry(lambda: worker_on(far, OTHER).pid != stale.pid, "the node has a new worker")
    subject.actor.delete()


@contextmanager
def provider(site, may_answer):
    """It answers the call "first" once `may_answer` is set, and any other at once."""

    def script(call):
        if call.body["text"] == "first":
            assert may_answer.wait(120)
        return Answer()

    with site.provider(script, KEY) as server:
        try:
            yield server
        finally:
            may_answer.set()


def test_a_proxy_that_drains_finishes_its_calls_while_its_successor_takes_new_ones(site, near):
    mounted = site.folder / "secrets" / "default" / "mounted"  # The nodes cannot see it.
    mounted.mkdir(parents=True)
    (mounted / "key").write_text(KEY)
    subject, may_answer, rig = placed(near, "routed", OTHER), threading.Event(), Rig(near)
    (old,) = proxies_of(site.head.ray.pid)

    def status_on_the_node(token):
        line = http.client.HTTPConnection("node")
        line.sock = site.head.dial(PROXY_PORT)
        with closing(line):
            line.request("GET", "/", headers={"ate-target-actor": "routed", "ate-token": token})
            return line.getresponse().status

    with provider(site, may_answer) as server:
        access = {"models": rig.models(server, "anthropic", secret={"name": "mounted", "key": "key"})}
        first, second = (
            rig.create(command=asking(text), job=True, access=access) for text in ("first", "second")
        )
        first.resume(worker=worker_on(near, HEAD).name)
        eventually(lambda: asked(server))
        old.terminate()
        eventually(lambda: len(proxies_of(site.head.ray.pid)) == 2)
        assert (status_on_the_node("wrong"), status_on_the_node(near.endpoint.token)) == (401, 200)
        second.resume(worker=worker_on(near, HEAD).name)
        assert ended(second).exit_code == 0
        assert alive([old])
        may_answer.set()
        assert (ended(first).exit_code, asked(server)) == (0, ["first", "second"])
    eventually(lambda: not alive([old]))
    for actor in (first, second, subject.actor):
        actor.delete()


def test_the_call_of_a_proxy_that_died_is_charged_as_soon_as_it_is_started_again(site, near):
    with provider(site, threading.Event()) as server:
        rig = Rig(near)
        caller = rig.create(
            command=asking("first"), job=True, access={"models": rig.models(server, "anthropic")}
        )
        caller.resume(worker=worker_on(near, HEAD).name)
        eventually(lambda: asked(server))
        (proxy,) = proxies_of(site.head.ray.pid)
        proxy.kill()
        eventually(lambda: caller.info().usage.cut_calls == 1, presence.GONE_BEATS / 2)
    caller.delete()


def test_a_nodes_proxy_serves_the_guest_services_through_the_leader(site, near):
    door = Relay(socket.create_server(("127.0.0.1", 0)), lambda: site.other.dial(PROXY_PORT))
    with closing(door), near.endpoint.channel() as channel:
        tasks = TaskRig(near.endpoint, channel, near, "default")
        tasks.apply("Task", "debugged", debug=True)
        tasks.reach("debugged", "Running")
        target = f"127.0.0.1:{door.port}", "default/debugged"
        assert ssh(dial(*target, **{"ate-token": near.endpoint.token}), "echo in") == (b"in\n", b"", 0)
        assert refusal(ssh, dial(*target), "echo in") == grpc.StatusCode.UNAUTHENTICATED
        tasks.call("DeleteTask", name="debugged")


@contextmanager
def model_calls_that_span_the_stop(site, near, far):
    """The first is answered only once the head's server has ended. No proxy ends with it."""
    proxies = proxies_of(site.head.ray.pid) + proxies_of(site.other.ray.pid)
    with provider(site, may_answer := threading.Event()) as server:
        name = start(Rig(near), server, "first", asking("first", "second")).name
        yield
        may_answer.set()
        caller = retry(lambda: far.get(name), "the next server answers")
        info = ended(caller)
        assert (info.exit_code, info.usage.cut_calls, asked(server)) == (0, 0, ["first", "second"])
        assert len(alive(proxies)) == 2
        caller.delete()


def test_a_deploy_replaces_workers_one_at_a_time_and_loses_nothing(site, near, far):
    subjects = [placed(far, "on-head", HEAD), placed(far, "on-other", OTHER)]
    old = [psutil.Process(each.pid) for each in far.workers()]
    same = near.get("on-head")
    with ThreadPoolExecutor() as threads, a_command_in_progress(subjects[0].actor):
        stopping = threads.submit(ax, site.other.folder / "home", "down")
        eventually(lambda: not site.other.is_healthy())
        same.write_file("/tmp/end", b"")
    assert "has stopped" in stopping.result().stdout
    assert leader(near) == site.head.server.pid
    site.other.kill_server()
    site.other.start_server(slots=3)
    with model_calls_that_span_the_stop(site, near, far):
        site.head.stop_server()

    def all_are_new():
        workers = far.workers()
        assert sum(not each.draining for each in workers) >= 1
        return [each.slots for each in workers] == [3, 3]

    retry(all_are_new, "the workers have the new settings")
    eventually(lambda: not alive(old))
    for each in subjects:
        each.visit()
        assert each.history.rollbacks == 0
        each.actor.delete()


def test_a_drained_node_leaves_and_nothing_is_lost(site, far):
    site.head.start_server(slots=3)
    subject = placed(far, "moved", OTHER)
    name, home = worker_on(far, OTHER).name, site.other.folder / "home"
    outside = {"AX_SERVER": site.other.api}
    assert "nobody does not exist" in ax(home, "drain", "nobody", check=False, env=outside).stderr
    proxy = proxies_of(site.other.ray.pid)
    assert ax(home, "drain", name, env=outside).stdout == f"worker/{name} drained\n"
    assert (worker_on(far, OTHER).draining, list(worker_on(far, OTHER).residents)) == (True, [])
    eventually(lambda: proxy and not alive(proxy))

    site.other.stop_server()
    descendants(site.other.ray.pid, "raylet")[0].send_signal(signal.SIGTERM)
    with site.head.connect() as near:
        retry(lambda: [each.name for each in near.workers()] == [worker_on(near, HEAD).name], "it has left")
        subject = through(near, subject)
        subject.visit()
        assert subject.history.rollbacks == 0
