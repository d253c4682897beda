"""Actors that start in a sandbox which their worker had started ahead of time."""

import time
from pathlib import Path

import psutil
import pytest

from bench.chaos.rig import is_alive, spares_of
from substrate.worker.spare_demand import BURST_SECONDS
from tests.support.programs import eventually
from tests.support.runsc import sandbox_of

# It never sleeps, so it would write down any moment for which it ran.
STAMPER = """
import socket, time
listener, last = socket.create_server(("", 8080)), time.time()
with open("/workspace/resumed", "a", buffering=1) as resumed:
    while True:
        if (now := time.time()) > last + 0.2:
            print(now, file=resumed)
        last = now
"""


@pytest.fixture
def worker(client):
    return client.workers()[0]


def frozen_spares(worker, holding=None):
    return {
        process
        for slot, process in spares_of(worker.pid).items()
        if is_stopped(process) and (not holding or has_file(worker, slot, holding))
    }


def is_stopped(process):
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False


def has_file(worker, slot, name):
    return Path(f"/proc/{worker.pid}/root{slot}/layer-0", name).exists()


def first_ran(clone, after):
    return next((at for at in map(float, clone.read_file("resumed").split()) if at > after), None)


def show_demand(client, worker, **options):
    for pause in (BURST_SECONDS, 0):
        with client.create(**options) as actor:
            actor.resume(worker=worker.name)
        time.sleep(pause)


def test_a_clone_waits_without_running_and_goes_with_its_template(cluster, client, worker):
    client.create_template("stamper", golden=True, command=["python3", "-c", STAMPER], port=8080)
    made_at = time.time()
    show_demand(client, worker, template="stamper")
    drawn = set()
    for _ in range(2):
        eventually(lambda: frozen_spares(worker, "resumed"))
        spares, asked_at = frozen_spares(worker, "resumed"), time.time()
        with client.create(template="stamper") as clone:
            clone.resume(worker=worker.name)
            assert sandbox_of(cluster, clone) in spares
            assert eventually(lambda clone=clone: first_ran(clone, after=made_at)) > asked_at - 0.05
            assert clone.read_file("/dev/ax/actor-id").decode() == f"{clone.info().id}\n"
            drawn.add(clone.exec(["head", "-c16", "/dev/urandom"]).stdout)
    assert len(drawn) == 2

    eventually(lambda: frozen_spares(worker, "resumed"))
    spares = frozen_spares(worker, "resumed")
    client.delete_template("stamper")
    cluster.ax("gc")
    eventually(lambda: not any(map(is_alive, spares)))


def test_a_spare_has_the_limits_and_none_of_the_files_of_the_actors_before_it(cluster, client, worker):
    options = {"memory": "300Mi", "persist": ["/data"]}
    show_demand(client, worker, **options)
    for _ in range(2):
        eventually(lambda: any(has_file(worker, slot, "../layer-1") for slot in spares_of(worker.pid)))
        spares = set(spares_of(worker.pid).values())
        with client.create(**options) as actor:
            actor.resume(worker=worker.name)
            script = (
                "find /data /workspace /tmp -mindepth 1; cat /sys/fs/cgroup/memory.max; touch /{data,tmp}/x"
            )
            assert actor.exec(["bash", "-c", script]).stdout == b"%d\n" % (300 << 20)
            assert sandbox_of(cluster, actor) in spares
            actor.suspend()
            assert actor.exec(["ls", "/data/x", "/tmp/x"]).exit_code == 0


def test_a_spare_that_has_died_is_passed_over(client, worker):
    eventually(lambda: frozen_spares(worker))
    for spare in frozen_spares(worker):
        spare.kill()
    with client.create() as actor:
        actor.resume(worker=worker.name)
        assert actor.exec(["true"]).exit_code == 0 and not actor.info().last_error
