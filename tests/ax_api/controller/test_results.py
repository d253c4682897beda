"""Deadlines, retries, outputs and times to live, on a real cluster."""

import io
import tarfile

import grpc
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from substrate.errors import InvalidArgument, Missing
from tests.ax_api.controller.rig import eventually, kill_sandbox, message, reason, sh
from tests.ax_api.controller.test_access import ASK
from tests.support.models import KEY, Answer, FakeProvider


def read(rig, name, path=""):
    try:
        return b"".join(each.data for each in rig.call("ReadOutputs", name=name, path=path))
    except grpc.RpcError as error:
        raise rig.endpoint.translate(error) from None


def files(rig, name):
    with tarfile.open(fileobj=io.BytesIO(read(rig, name))) as archive:
        return {each.name: archive.extractfile(each).read() for each in archive if each.isreg()}


def counted(cluster, name, **labels):
    text = httpx.get(f"http://{cluster.addresses['metrics']}/metrics", trust_env=False).text
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return sum(each.value for each in samples if (each.name, each.labels) == (name, labels))


def test_a_retry_gets_the_same_fresh_files_and_a_rerun_the_workspace_as_it_is_now(rig, cluster):
    later, failed = (
        ("ax_task_attempts_total", {"kind": "later"}),
        ("ax_tasks_finished_total", {"outcome": "failed"}),
    )
    before = [counted(cluster, name, **labels) for name, labels in (later, failed)]
    rig.apply("Workspace", "w", files=[{"path": "seed", "content": "old"}])
    script = """echo $AX_ATTEMPT $(cat seed; echo; ls; ls /tmp | grep left)
        echo $AX_ATTEMPT | tee seed out > /tmp/left; exit 3"""
    rig.apply("Task", "a", command=sh(script), retries=1, outputs=["out"], workspaces=[{"name": "w"}])
    task = rig.reach("a", "Failed")
    assert (task.status.attempts, task.status.exit_code, task.status.platform_faults) == (2, 3, 0)
    assert rig.logs("a").endswith("1 old seed\n2 old seed\n")
    assert files(rig, "a") == {"outputs/out": b"2\n"}

    rig.apply("Workspace", "w", files=[{"path": "seed", "content": "new"}])
    assert rig.call("RerunTask", name="a").status.phase == "Pending"
    with pytest.raises(InvalidArgument, match="only a finished Task"):
        rig.call("RerunTask", name="a")
    assert rig.reach("a", "Failed").status.attempts == 4
    assert "2 old seed\n" in rig.logs("a") and rig.logs("a").endswith("3 new seed\n4 new seed\n")
    assert files(rig, "a") == {"outputs/out": b"4\n"}
    after = [before[0] + 3, before[1] + 2]
    eventually(
        lambda: all(
            counted(cluster, n, **k) >= least for (n, k), least in zip((later, failed), after, strict=True)
        )
    )


def test_outputs_are_as_the_command_left_them_and_reading_wakes_nothing(rig):
    script = "mkdir -p d/e; echo 1 > d/e/f; echo 2 > top; echo 3 > /tmp/far; ln -s /tmp/far link; : > private"
    outputs = ["d", "d/e/f", "/workspace/top", "/tmp/far", "link", "absent", "/tmp/absent"]
    rig.apply("Task", "a", command=sh(script), outputs=outputs)
    task, actor = rig.reach("a", "Completed"), rig.client.get("a")
    assert task.status.outputs == ["d", "d/e/f", "link", "tmp/far", "top"]
    assert message(task, "OutputsKept") == "absent: it does not exist; tmp/absent: it does not exist"
    actor.write_file("top", b"changed")
    actor.suspend()
    events = actor.events()
    assert files(rig, "a") == {
        "outputs/d/e/f": b"1\n",
        "outputs/top": b"2\n",
        "outputs/tmp/far": b"3\n",
        "outputs/link": b"3\n",
    }
    assert read(rig, "a", "d/e/f") == b"1\n"
    for path in ("private", "d/../private", "../workspace/private", "/workspace/private"):
        with pytest.raises(Missing):
            read(rig, "a", path)
    assert actor.events() == events


def test_a_deadline_ends_the_command_running_or_suspended_and_is_not_retried(rig):
    script = "trap 'echo bye > out; exit 1' TERM; echo up; sleep 600 & wait"
    spec = {"command": sh(script), "retries": 3, "outputs": ["out"]}
    for name in ("running", "suspended"):
        rig.apply("Task", name, **spec)
    rig.apply("Task", "idle", deadline="1s")
    for name in ("running", "suspended"):
        rig.reach(name, "Running")
        eventually(lambda name=name: rig.logs(name))
    rig.call("SuspendTask", name="suspended")
    rig.reach("suspended", "Suspended")
    for name in ("running", "suspended"):
        rig.apply("Task", name, deadline="1s", suspend=name == "suspended", **spec)
    for name in ("running", "suspended"):
        task = rig.reach(name, "Failed")
        assert (reason(task), task.status.attempts, task.status.exit_code) == ("DeadlineExceeded", 1, 1)
        assert task.status.finished_at.ToMilliseconds() - task.status.started_at.ToMilliseconds() >= 1000
        assert read(rig, name, "out") == b"bye\n"
        assert rig.call("ResumeTask", name=name).status.phase == "Failed"
    assert reason(rig.reach("idle", "Failed")) == "DeadlineExceeded"
    assert rig.client.get("idle").info().state == "Suspended"


def test_a_lost_sandbox_uses_up_no_retry_and_no_attempt_resets_the_budget(rig):
    script = f"""{ASK} echo; [ $AX_ATTEMPT = 1 ] && sleep 600; exit 1"""
    with FakeProvider(key=KEY) as server:
        rig.client.put_secret("key", {"k": KEY})
        secret = {"name": "key", "key": "k"}
        rig.apply("Model", "m", provider="anthropic", model="big", base_url=server.url, secret_key=secret)
        rig.apply("Task", "a", command=sh(script), retries=1, on_state_loss="Fail", budget={"max_tokens": 15})
        rig.reach("a", "Running")
        eventually(lambda: rig.logs("a") == "200 \n")
        rig.client.get("a").checkpoint()
        rig.client.get("a").write_file("unsaved", b"")
        kill_sandbox(rig, rig.client.get("a"))
        task = rig.reach("a", "Failed")
        assert len(server.calls) == 1
    assert (task.status.attempts, task.status.platform_faults, task.status.usage.prompt_tokens) == (3, 1, 10)
    assert rig.logs("a").split() == ["200", "403", "403"]
    assert (reason(task), reason(task, "ModelCallsAnswered")) == ("CommandFailed", "BudgetExhausted")
    assert "15 of 15 tokens" in message(task)


def test_a_providers_error_shows_and_a_finished_task_goes_after_its_time_to_live(rig):
    with FakeProvider(lambda call: Answer(f"no credit for {KEY}", status=429)) as server:
        rig.client.put_secret("key", {"k": KEY})
        secret = {"name": "key", "key": "k"}
        rig.apply("Model", "m", provider="anthropic", model="big", base_url=server.url, secret_key=secret)
        rig.run("a", ASK, ttl_after_finished="1h")
    task = rig.task("a")
    assert message(task, "ModelCallsAnswered") == (
        'the provider of Model "m" answered 429 Too Many Requests: no credit for [redacted]'
    )
    rig.apply("Task", "a", command=sh(ASK), ttl_after_finished="2s")
    eventually(lambda: rig.is_gone("a"))
    assert not rig.client.actors()


def test_a_task_says_that_it_waits_for_a_quota(rig):
    rig.client.set_quota(running=0)
    try:
        rig.apply("Task", "a", command=["true"])
        task = rig.until("a", lambda task: reason(task) == "WaitingForQuota")
        assert task.status.phase == "Pending" and "a quota of 0 running actors" in message(task)
    finally:
        rig.client.set_quota(running=None)
    rig.reach("a", "Completed")
