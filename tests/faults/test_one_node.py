"""Faults on an embedded cluster, with the checks of the chaos run, which has more pairs of fault and step."""

import json
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import redis

import substrate
from bench.chaos.faults import kill
from bench.chaos.rig import Rig, sandboxes_of
from bench.chaos.stores import filled
from bench.chaos.subject import Subject, retry
from bench.chaos.trial import Trials
from scheduler import Policy
from scheduler.records.scripts import KEY
from tests.substrate.proxy.outbound.rig import HOST, accept, listening, serving
from tests.support.cluster import ax
from tests.support.command import task
from tests.support.programs import alive, eventually


@pytest.fixture(scope="module")
def rig(s3, tmp_path_factory):
    rig = Rig(s3, tmp_path_factory.mktemp("faults"))
    rig.checkpoint_every = "1h"  # A neighbour's checkpoint could trip a wire first.
    with rig:
        yield rig


@pytest.fixture(scope="module")
def trials(rig):
    return Trials(rig)


@pytest.mark.parametrize(
    ("fault", "operation", "step", "acknowledged", "loses_work"),
    [
        ("kill-sandbox", "suspend", "before-checkpoint", False, True),
        ("kill-sandbox", "resume", "after-restore", None, None),
        ("kill-worker", "suspend", "after-upload", False, True),
        ("kill-worker", "fork", "before-insert", True, True),
        ("stall-worker", "suspend", "after-put", False, True),
        ("kill-redis", "suspend", "after-save", True, False),
        ("kill-redis", "delete", "before-remove", True, False),
        ("deaf-store", "collect", "before-erase", None, False),
        ("full-store", "suspend", "after-checkpoint", False, False),
        ("slow-store", "fork", "after-checkpoint", True, False),
        ("full-disk", "suspend", "before-checkpoint", False, False),
        ("kill-ray-head", "resume", "before-start", None, False),
    ],
)
def test_fault(trials, fault, operation, step, acknowledged, loses_work):
    outcome = trials.run(fault, operation, step)
    assert acknowledged in (None, outcome.acknowledged)
    assert loses_work in (None, outcome.rollbacks > 0)


def test_a_proxy_that_is_killed_during_a_suspend_ends_its_connections_and_repeats_no_call(trials):
    outcome = trials.run("kill-proxy", "suspend", "before-save", connect=True)
    assert outcome.acknowledged and outcome.reset


def test_a_save_that_hangs_holds_up_no_other_actor(rig, trials):
    stuck, *others = trials.subjects
    with ThreadPoolExecutor() as threads, rig.tripwire("after-checkpoint") as reached:
        suspending = threads.submit(stuck.suspend)
        with reached():
            for each in others:
                each.visit()
            assert stuck.actor.info().state == "Suspending"
        assert suspending.result()
    stuck.visit()


def test_a_sandbox_that_dies_once_its_image_is_written_loses_nothing(rig, trials):
    with rig.client.create() as actor:
        actor.shell().run("kept=yes")
        worker = next(each.pid for each in rig.client.workers() if each.name == actor.info().worker)
        with ThreadPoolExecutor() as threads, rig.tripwire("before-upload") as reached:
            suspending = threads.submit(actor.suspend)
            with reached():
                kill(sandboxes := sandboxes_of(worker))
                eventually(lambda: not alive(sandboxes))
            suspending.result()
        assert actor.shell().run("echo $kept").stdout == b"yes\n" and not actor.info().rollbacks
    trials.recover()


def test_a_loss_keeps_its_reason_when_the_worker_is_audited_while_it_cleans_up(rig, trials):
    for each in trials.subjects:
        each.suspend()
    with ThreadPoolExecutor() as threads, rig.client.create() as actor:
        waiting = threads.submit(actor.exec, ["sh", "-c", "touch began; sleep 60"])
        eventually(lambda: actor.exec(["test", "-e", "began"]).exit_code == 0)
        worker = next(each.pid for each in rig.client.workers() if each.name == actor.info().worker)
        with rig.tripwire("before-close") as reached:
            kill(sandboxes_of(worker))
            with reached():
                time.sleep(Policy().audit_every + 1)
        with pytest.raises(substrate.RolledBack, match="ended unexpectedly"):
            waiting.result()
    trials.recover()


def test_an_embedded_server_that_loses_the_lead_takes_it_back_with_its_actors(rig, trials, monkeypatch):
    (server,) = rig.processes("redis-server")[:1]
    folder, name = os.path.split(server.net_connections("unix")[0].laddr)
    monkeypatch.chdir(f"/proc/{server.pid}/root{folder}")  # The whole path may be too long for a socket.
    with rig.client.create() as actor, redis.Redis(unix_socket_path=name) as records:
        actor.shell().run("unsaved=yes")
        term = int(records.hget(KEY["term"], "number"))
        records.hset(KEY["term"], "token", "another server's")
        eventually(lambda: int(records.hget(KEY["term"], "number")) > term)
        trials.recover()
        assert actor.exec(["true"]).exit_code == 0 and not actor.info().rollbacks
        assert actor.shell().run("echo $unsaved").stdout == b"yes\n"


@pytest.mark.parametrize("all_asleep", [False, True])
def test_the_cache_gives_way_when_the_disk_is_full(rig, trials, all_asleep):
    with rig.client.create() as cached, rig.client.create() as waking:
        cached.exec(["sh", "-c", "head -c 60M /dev/urandom > big"])
        cached.shell().run("kept=yes")
        waking.resume()
        # On so small a disk any actor that is awake empties the cache, so `cached` must be the last.
        for each in (*trials.subjects, waking, cached):
            each.suspend()
        with filled(rig.disk, at_most=shutil.disk_usage(rig.disk).free):  # Not what the cache then frees.
            if all_asleep:
                eventually(lambda: shutil.disk_usage(rig.disk).free > 50 << 20)
            retry(waking.resume, "it wakes")  # Redis, on the same disk, may have to start again first.
            waking.exec(["sh", "-c", "head -c 20M /dev/urandom > new"])
            assert waking.exec(["stat", "-c", "%s", "new"]).stdout == b"%d\n" % (20 << 20)
        assert cached.shell().run("echo $kept $(stat -c %s big)").stdout == b"yes %d\n" % (60 << 20)


def test_a_stale_copy_cannot_reach_the_network(rig, trials):
    """Its worker stands still while it runs on, and dials and talks. Then the worker goes on."""
    source = f"""
import os, socket, sys, time
copy = os.urandom(4).hex().encode()
while True:
    try:
        with socket.create_connection(({HOST!r}, int(sys.argv[1]))) as sock:
            for _ in range(5):
                sock.sendall(copy + b"\\n"), time.sleep(0.1)
    except OSError:
        time.sleep(0.1)
"""
    heard = []
    with serving(lambda connection: heard.extend(connection.makefile("rb"))) as port:
        actor = rig.client.create(command=["python3", "-c", source, str(port)], egress=[HOST])
        name = actor.resume().worker
        stale = eventually(lambda: heard[:1])[0]
        worker = next(each.pid for each in rig.client.workers() if each.name == name)
        os.kill(worker, signal.SIGSTOP)
        try:
            retry(lambda: any(word != stale for word in heard), "another copy has started")
        finally:
            os.kill(worker, signal.SIGCONT)
        eventually(lambda: not psutil.pid_exists(worker))
        later = len(heard) + 5
        eventually(lambda: len(heard) > later)
        actor.delete()
    assert len(set(heard)) == 2 and heard == sorted(heard, key=lambda word: word != stale)
    trials.recover()


def test_a_killed_worker_resets_the_connections_of_its_actors(rig, trials):
    source = f"import socket, sys; socket.create_connection(({HOST!r}, int(sys.argv[1]))).recv(1)"
    with listening() as (listener, port), rig.client.create(egress=[HOST]) as actor:
        actor.start(["python3", "-c", source, str(port)])
        with accept(listener) as connection:
            name = actor.info().worker
            os.kill(next(each.pid for each in rig.client.workers() if each.name == name), signal.SIGKILL)
            with pytest.raises(ConnectionResetError):
                connection.recv(1)
    trials.recover()


def test_a_killed_server_finishes_its_delete_after_the_next_ax_up(rig, trials):
    rig.checkpoint_every = "1s"  # For the last test, which is spared a start of its own.
    outcome = trials.run("kill-server", "delete", "before-release")
    assert not outcome.acknowledged and outcome.rollbacks


def test_the_store_is_sound_after_them_all_and_empty_once_the_actors_are_gone(trials):
    trials.finish()


def test_periodic_checkpoints_bound_the_loss_and_each_task_follows_its_policy(rig):
    manifests = "---\n".join(
        task(policy.lower(), "sleep", "999", onStateLoss=policy) for policy in ("Resume", "Fail")
    )
    ax(rig.disk, "apply", "-f", "-", input=manifests)
    subject = Subject.create(rig.client, "unsuspended")
    subject.visit()
    generation = subject.actor.info().generation
    # The next save to be committed may have been captured before the visit.
    eventually(lambda: subject.try_visit() and subject.actor.info().generation > generation + 1)
    subject.history.durable = 1
    retry(lambda: [each.info().state for each in rig.client.actors()] == ["Running"] * 3, "all run")

    for worker in rig.client.workers():
        os.kill(worker.pid, signal.SIGKILL)
    subject.visit()
    assert subject.history.rollbacks == 1

    def fate(name):
        status = json.loads(ax(rig.disk, "get", "task", name, "-o", "json").stdout)["status"]
        return status["phase"], any(each["type"] == "StateLost" for each in status["conditions"])

    eventually(lambda: fate("resume") == ("Running", True))
    eventually(lambda: fate("fail") == ("Failed", True))
