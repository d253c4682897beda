"""What `ax down` does about model calls, and about everything that can be in its way."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from substrate.cluster import stopping
from substrate.cluster.home import Home
from substrate.cluster.shutdown import FORCED_PATIENCE, Stall
from substrate.errors import SuspendFailed, Timeout
from substrate.proto.control_pb2 import Empty, ShutdownRequest
from tests.substrate.proxy.outbound.rig import PATIENCE, Rig
from tests.support.cluster import Cluster
from tests.support.models import KEY, Answer, FakeProvider
from tests.support.programs import alive, eventually, family

LONG = "word " * 4000 + "end"  # As a stream, it is more than can wait for a parked actor.


def asking(*texts, **fields):
    """A command that makes these calls in turn, and fails with the first that does."""
    bodies = (json.dumps({"text": text} | fields) for text in texts)
    calls = (f"curl -sSN --fail-with-body -d '{body}' $ANTHROPIC_BASE_URL/v1/messages" for body in bodies)
    return ["sh", "-c", " && ".join(calls)]


def asked(server):
    return sorted(call.body["text"] for call in server.calls)


def ended(actor):
    eventually(lambda: actor.info().exit_code is not None, PATIENCE)
    return actor.info()


def start(rig, server, name, command):
    actor = rig.create(command=command, job=True, access={"models": rig.models(server, "anthropic")})
    actor.resume()
    eventually(lambda: name in asked(server), PATIENCE)
    return actor


def apply_task(cluster, server, name, command):
    model = {"provider": "anthropic", "model": "m", "baseURL": server.url}
    model["secretKey"] = {"name": "model", "key": "key"}
    # By default a Task whose call was cut would start again, and so hide how its command ended.
    resources = (("Model", "m", model), ("Task", name, {"command": command, "onStateLoss": "Fail"}))
    documents = (
        json.dumps({"apiVersion": "ax.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec})
        for kind, name, spec in resources
    )
    cluster.ax("apply", "-f", "-", input="\n---\n".join(documents))
    eventually(lambda: name in asked(server), PATIENCE)


def test_calls_finish_or_are_kept_or_named_and_none_is_sent_twice(tmp_path):
    may_answer = threading.Event()

    def script(call):
        text = call.body["text"]
        if text == "broken":
            return Answer("begun never", before_word=lambda index: index and server.closing.wait())
        (server.closing if text == "slow" else may_answer).wait()
        return Answer(LONG if text == "paused" else "Hello.")

    cluster = Cluster(tmp_path / "home", workers=1, slots=6)
    with FakeProvider(script, KEY) as server, ThreadPoolExecutor() as threads:
        with cluster, cluster.connect() as client:
            rig = Rig(client)
            looping = start(rig, server, "first", asking("first", "second"))
            parked = start(rig, server, "parked", asking("parked"))
            paused = start(rig, server, "paused", asking("paused", stream=True))
            broken = start(rig, server, "broken", asking("broken", stream=True))
            apply_task(cluster, server, "slow", asking("slow"))
            rig.park(parked), paused.suspend()
            processes = family(cluster.process.pid)

            down = threads.submit(cluster.ax, "down", "--grace", "10m")
            eventually(lambda: "5 left" in rig.call("GetCluster", Empty()).shutdown_progress, PATIENCE)
            may_answer.set()
            eventually(lambda: "2 left" in rig.call("GetCluster", Empty()).shutdown_progress, PATIENCE)
            eventually(lambda: b"Hello." in looping.logs())
            hurried = cluster.ax("down", "--grace", "0")
            assert not alive(processes)
        for done in (down.result(), hurried):
            assert done.stdout == "The cluster is down.\n"
            assert [line for line in done.stderr.splitlines() if line.startswith(("Cut", "Lost"))] == sorted(
                [
                    f'Cut: default/{broken.name}: a call to Model "my-anthropic"',
                    'Cut: default/slow: a call to Model "m"',
                ]
            )
        assert "for model calls" in down.result().stderr and "second" not in asked(server)
        assert b"word word" not in b"".join(file.read_bytes() for file in cluster.home.rglob("*.aof"))

        with cluster, cluster.connect() as client:
            looping, parked, paused, broken = (
                client.get(each.name) for each in (looping, parked, paused, broken)
            )
            assert paused.info().state == "Suspended"
            paused.resume()
            for actor, calls in ((looping, 2), (parked, 1), (paused, 1)):
                info = ended(actor)
                assert (info.exit_code, info.usage.prompt_tokens, info.usage.cut_calls) == (0, 10 * calls, 0)
            assert paused.logs().count(b"text_delta") == len(LONG.split())

            usage = ended(broken).usage
            assert (usage.prompt_tokens, usage.cut_calls) == (10, 1) and usage.completion_tokens
            assert b"begun" in broken.logs() and b"event: error" in broken.logs()
            assert ended(client.get("slow")).usage.prompt_tokens and b"was cut" in client.get("slow").logs()
            eventually(lambda: "and then the command exited" in cluster.ax("describe", "task", "slow").stdout)
            assert "CommandFailed" not in cluster.ax("describe", "task", "slow").stdout
        assert asked(server) == ["broken", "first", "parked", "paused", "second", "slow"]


class Stubborn:
    def hold_a_lock(self):
        self.lock = threading.Lock()  # It cannot be pickled.


def test_a_failed_shutdown_harms_nobody_and_force_stops_a_stopped_server(tmp_path, monkeypatch):
    may_answer = threading.Event()
    cluster = Cluster(tmp_path / "home", workers=1, slots=2)
    with (
        FakeProvider(lambda _: may_answer.wait() and Answer(), KEY) as server,
        cluster,
        cluster.connect() as client,
        ThreadPoolExecutor() as threads,
    ):
        rig, stubborn = Rig(client), client.spawn(Stubborn, name="stubborn")
        stubborn.call.hold_a_lock()
        caller = start(rig, server, "first", asking("first", "second"))
        rig.park(caller)
        busy = client.create()
        # A call in progress keeps it in memory, so that the next actor has to queue.
        script, holds = "echo; until [ -e done ]; do sleep 0.1; done", threading.Event()
        holding = threads.submit(busy.exec, ["sh", "-c", script], on_stdout=lambda _: holds.set())
        assert holds.wait(PATIENCE)
        waiter = threads.submit(client.create().exec, ["true"])
        eventually(lambda: rig.call("GetCluster", Empty()).queue_depth)

        with pytest.raises(SuspendFailed, match=r"stays up.*default/stubborn"):
            stopping.stop_through_api(cluster.endpoint, ShutdownRequest(grace=0), print)
        may_answer.set()
        busy.write_file("done", b"")
        assert holding.result().exit_code == waiter.result().exit_code == 0
        assert (ended(caller).exit_code, caller.info().usage.cut_calls) == (0, 0)

        processes = family(cluster.process.pid)
        os.kill(cluster.process.pid, signal.SIGSTOP)
        monkeypatch.setattr(stopping, "SILENCE_SECONDS", 0.1)
        with pytest.raises(Timeout, match="still running"):
            stopping.stop_local(Home(cluster.home), ShutdownRequest(), print)
        forced = cluster.ax("down", "--force")
        assert "Lost unsaved work: default/stubborn: " in forced.stderr and forced.stderr.count("Lost") == 1
        assert forced.stdout == "The cluster is down.\n" and not alive(processes)


def test_force_kills_a_stuck_server_and_the_next_one_counts_its_calls(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path / "home", workers=1)
    with FakeProvider(lambda _: Answer(delay=600), KEY) as server:
        with cluster, cluster.connect() as client:
            caller = start(Rig(client), server, "first", asking("first"))
            processes = family(cluster.process.pid)
            for process in alive(processes):
                process.suspend()
            monkeypatch.setattr(stopping.signal, "SIGCONT", 0)  # So that they stay stuck.
            monkeypatch.setattr(stopping, "FORCED_SILENCE_SECONDS", 0.1)
            outcome = stopping.stop_local(Home(cluster.home), ShutdownRequest(force=True), print)
            monkeypatch.undo()
            assert "was killed" in outcome.lost[0]
            assert not alive(processes) and not (cluster.home / "server").exists()
        with (
            pytest.raises(SuspendFailed, match=r"is down.*default/stubborn"),
            cluster,
            cluster.connect() as client,
        ):
            usage = client.get(caller.name).info().usage
            assert usage.prompt_tokens and usage.cut_calls == 1 and "server was lost" in usage.last_cut
            client.get(caller.name).delete()
            client.spawn(Stubborn, name="stubborn").call.hold_a_lock()
            processes = family(cluster.process.pid)
        assert not alive(processes) and not psutil.pid_exists(cluster.process.pid)


def test_a_slow_shutdown_is_not_taken_for_a_stuck_one():
    stall = Stall(0)
    for left in range(400, 0, -1):
        stall.observe((400 - left) * (FORCED_PATIENCE - 1), left, 0)
        assert not stall.exceeds(FORCED_PATIENCE)
    last = 399 * (FORCED_PATIENCE - 1)
    stall.observe(last + 60, 1, 8 << 30)
    assert not stall.exceeds(FORCED_PATIENCE)
    stall.observe(last + 60, 1, 8 << 20)
    assert stall.exceeds(FORCED_PATIENCE)
