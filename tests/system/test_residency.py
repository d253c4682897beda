"""Slots are permits to run, and memory holds running and frozen actors."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ax_api.demo.job import COUNTER, COUNTER_PORT
from tests.support.cluster import Cluster
from tests.support.programs import Counter, eventually
from tests.support.runsc import sandbox_of

SPIN = "while :; do :; done"
# For longer than one time slice. It leaves out the long steps of time in which it was frozen.
RUN_A_WHILE = """
import time
left, now = 0.6, time.monotonic()
while left > 0:
    before, now = now, time.monotonic()
    left -= min(now - before, 0.05)
"""
SLOW_REPLY = r"""
import socket, time
server = socket.create_server(("", 7000))
while True:
    with server.accept()[0] as peer:
        if peer.recv(9999):
            peer.send(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n")
            time.sleep(5)
            peer.send(b"late")
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    settings = {"workers": 1, "slots": 1, "max_residents": 50, "checkpoint_every": 4}
    with Cluster(tmp_path_factory.mktemp("residency"), **settings) as running:
        yield running
        running.ax("down", "--force")


def kinds(actor):
    return [event.kind for event in actor.events()]


def resident(client, actor):
    return next(each for worker in client.workers() for each in worker.residents if each.name == actor.name)


def test_servers_share_one_slot_in_memory_and_a_clean_one_is_suspended_with_no_save(cluster, client):
    client.create_template("counter", command=COUNTER, port=COUNTER_PORT, golden=True)
    counters = [Counter(client, template="counter") for _ in range(4)]
    with ThreadPoolExecutor(len(counters)) as callers:
        list(callers.map(Counter.visit, counters))
        tiers = {tier for _ in range(10) for tier in callers.map(Counter.visit, counters)}
    assert tiers <= {"running", "frozen"}
    eventually(lambda: not any(resident(client, each.actor).unsaved for each in counters))
    assert all(kinds(each.actor).count("woke") == 1 for each in counters)

    clean, lost, *others = counters
    generation = clean.actor.info().generation
    assert clean.actor.suspend().generation == generation
    assert clean.visit() == "cached"
    os.kill(sandbox_of(cluster, lost.actor).pid, signal.SIGKILL)
    eventually(lambda: lost.actor.info().state == "Suspended")
    lost.reconnect(client)
    lost.visit()  # Its count is checked, so no request was lost.
    assert [each.visit() for each in others] == ["frozen", "frozen"]


def test_busy_actors_take_turns_and_hold_up_neither_a_request_nor_a_timer(client):
    spinners, server = [client.create(command=["sh", "-c", SPIN]) for _ in range(3)], Counter(client)
    sleeper = client.create(command=["sh", "-c", "sleep 1; sleep 1"])
    for actor in (*spinners, sleeper):
        actor.resume()
    for _ in range(10):
        server.visit()
    eventually(lambda: sleeper.info().exit_code == 0)
    eventually(lambda: all(resident(client, each).cpu_seconds > 0.5 for each in spinners))
    assert not any("suspended" in kinds(each) for each in spinners)


def test_time_spent_frozen_does_not_count_toward_a_timeout(client):
    class Runner:
        def run(self, source):
            exec(source, {})

    def seconds(call, *arguments, **options):
        began = time.monotonic()
        assert getattr(call(*arguments, **options), "exit_code", 0) == 0
        return time.monotonic() - began

    boxes, runner = [client.create(), client.create()], client.spawn(Runner)
    shell = boxes[1].shell()
    shell.run(f"run() {{ python3 -Sc '{RUN_A_WHILE}'; }}")
    client.create(command=["sh", "-c", SPIN], priority=1).resume()
    with ThreadPoolExecutor(3) as callers:
        calls = [
            callers.submit(seconds, boxes[0].exec, ["python3", "-Sc", RUN_A_WHILE], timeout=2.5),
            callers.submit(seconds, shell.run, "run", timeout=2.5),
            callers.submit(seconds, runner.call(timeout=2.5).run, RUN_A_WHILE),
        ]
        assert all(call.result() > 2.5 for call in calls)
    assert boxes[0].exec(["sleep", "100"], timeout=0.3).timed_out


def test_an_actor_with_an_open_connection_is_frozen_and_its_timers_still_fire(client):
    actor = client.create(command=["python3", "-Sc", SLOW_REPLY], port=7000)
    with actor.stream("GET", "/") as reply:
        eventually(lambda: resident(client, actor).frozen)
        assert reply.read() == b"late"
