"""Moments at which one thing happens in the middle of another."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import substrate
from substrate.proto import control_pb2 as pb
from substrate.proto.control_pb2_grpc import ControlStub
from tests.support.programs import eventually


def test_an_image_over_the_memory_limit_is_never_committed(client):
    box = client.create(memory="64Mi")
    box.write_file("kept", "yes")
    box.suspend()
    box.start(["python3", "-c", "import time; time.sleep(0.2); hog = b'x' * (100 << 20); time.sleep(99)"])
    with pytest.raises((substrate.SuspendFailed, substrate.RolledBack), match="OOMKilled"):
        for _ in range(1000):
            box.checkpoint()
    assert all(event.kind != "wake-failed" for event in box.events())
    assert box.info().held_bytes < (64 + 4) << 20  # The image also holds gVisor's own state.


def test_a_sleeping_job_ends_although_one_checkpoint_follows_another(client):
    job = client.create(command=["sleep", "2"])
    job.resume()
    time.sleep(0.5)  # Only one that has been seen idle stays frozen after a save.
    for _ in range(5000):
        job.drop_checkpoint(job.checkpoint())
        if job.info().exit_code is not None:
            break
    assert job.info().exit_code == 0


def test_a_command_that_ends_does_not_park_an_exec(client):
    job = client.create(command=["sh", "-c", "until [ -e go ]; do sleep 0.05; done"])
    with ThreadPoolExecutor(1) as caller:
        done = caller.submit(job.exec, ["sh", "-c", "touch go; until [ -e stop ]; do sleep 0.05; done"])
        eventually(lambda: job.info().exit_code == 0)
        assert "suspended" not in [event.kind for event in job.events()]
        job.write_file("stop", "")
        assert done.result().exit_code == 0


def test_the_exit_of_a_command_that_follows_another_at_once_is_seen(cluster, client, atespace):
    job = client.create(command=["true"])
    job.resume()
    with cluster.endpoint.channel() as channel:
        for code in range(3):
            eventually(lambda code=code: job.info().exit_code == code, 30)  # A checkpoint would tell at 60 s.
            job.exec(["true"])  # The guest repeats the last exit when it wakes.
            spec = pb.ActorSpec(command=["sh", "-c", f"exit {code + 1}"], job=True)
            restart = pb.UpdateActorRequest(actor=pb.Ref(atespace=atespace, name=job.name), restart_with=spec)
            ControlStub(channel).UpdateActor(restart, metadata=cluster.endpoint.metadata)
            job.resume()
    eventually(lambda: job.info().exit_code == 3, 30)


def test_hard_links_stay_linked_in_forks_and_after_a_rollback(client):
    box = client.create()
    box.exec(["sh", "-c", "echo one > a; ln a b"])
    mark = box.checkpoint()
    (child,) = box.fork(1)
    box.rollback(mark)
    for actor in (box, child):
        actor.exec(["sh", "-c", "echo two >> a"])
        actor.suspend()
        assert actor.read_file("b") == b"one\ntwo\n"


def test_a_golden_snapshot_never_hands_out_a_replaced_secret(client):
    client.put_secret("api", {"key": "old"})
    client.create_template("keyed", golden=True, secret_env={"KEY": ("api", "key")})
    assert client.create(template="keyed").exec(["printenv", "KEY"]).stdout == b"old\n"
    client.put_secret("api", {"key": "new"})
    assert client.create(template="keyed").exec(["printenv", "KEY"]).stdout == b"new\n"


def test_a_followed_log_skips_nothing_after_a_rollback(client):
    script = "until [ -e word ]; do sleep 0.05; done; cat word; until [ -e end ]; do sleep 0.05; done"
    job = client.create(command=["sh", "-c", script])
    mark = job.checkpoint()
    job.write_file("word", "a long first try\n")
    log = job.follow_logs()
    assert next(log) == b"a long first try\n"
    job.rollback(mark)
    job.exec(["sh", "-c", "echo again > w; mv w word; sleep 1; touch end"])
    assert b"".join(log) == b"again\n"
