import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from substrate.errors import InvalidArgument
from substrate.proto import control_pb2 as pb
from tests.ax_api.controller.rig import eventually, kill_sandbox, message, reason, sh
from tests.support.registry import build_image, layer, run_registry, shell_layer

COUNT = sh("echo started; while :; do sleep 0.1; done")


def shell(rig, name, script):
    done = rig.client.get(name).exec(sh(script), timeout=60)
    assert done.exit_code == 0, done
    return done.stdout.decode()


def test_the_runner_contract(rig):
    rig.client.put_secret("s", {"k": "hush-hush"})
    rig.apply("Workspace", "w")
    env = [
        {"name": "PLAIN", "value": "$(a) 'b'"},
        {"name": "HIDDEN", "value_from": {"secret_key_ref": {"name": "s", "key": "k"}}},
    ]
    script = """printf '%s\\n' "$PWD" "$PLAIN" "$HIDDEN"; u=$AX_METADATA_URL; m=$u/metadata/v1alpha1/ax
        curl -sf $u/healthz $u/readyz > probes; curl -sf $m/task > task; curl -sf $m/workspaces > workspaces
        printf %s "$AX_TASK_YAML" > task-env; printf %s "$AX_WORKSPACES_YAML" > workspaces-env; sleep 2"""
    assert rig.run("a", script, env=env, workspaces=[{"name": "w"}]) == "/workspace/w\n$(a) 'b'\nhush-hush\n"

    task, actor = rig.task("a"), rig.client.get("a")
    assert (task.status.exit_code, task.status.HasField("exit_code"), task.status.actor) == (0, True, "a")
    assert task.status.image.startswith("the default image") and not task.spec.image
    assert actor.info().state == "Suspended"
    assert actor.read_file("probes").split() in ([b"ok", b"ok"], [b"okok"])
    document = actor.read_file("task")
    assert yaml.safe_load(document)["spec"]["env"][0]["value"] == "$(a) 'b'"
    assert b"hush-hush" not in document and document == actor.read_file("task-env")
    assert yaml.safe_load(actor.read_file("workspaces"))["metadata"]["name"] == "w"
    assert actor.read_file("workspaces") == actor.read_file("workspaces-env")
    assert rig.task("a").status.phase == "Completed"


def test_a_task_with_no_command_runs_its_images(rig, tmp_path):
    built = build_image([shell_layer()], entrypoint=["bash", "-c"], cmd=["echo own in $PWD"], cwd="/srv")
    image = built.save(tmp_path / "image.tar")
    assert rig.run("given", "echo $PWD", image=image) == "/workspace\n"
    rig.apply("Task", "own", image=image)
    rig.reach("own", "Completed")
    assert rig.logs("own") == "own in /srv\n"


def test_failures_say_why(rig):
    rig.apply("Task", "exit", command=sh("exit 3"))
    rig.apply("Task", "absent", command=["no-such-program"])
    rig.apply("Task", "image", image="oci-archive:/no/such/archive.tar")
    hog = [
        "python3",
        "-c",
        "import os; os.system('printf kept > before'); kept = b'x' * 2**28; os.system('sleep 60')",
    ]
    rig.apply("Task", "hog", command=hog, resources={"limits": {"memory": "96Mi", "cpu": "1"}})
    assert rig.reach("exit", "Failed").status.exit_code == 3
    assert rig.reach("absent", "Failed").status.exit_code == 127
    assert "no-such-program" in rig.logs("absent")
    assert "archive.tar" in message(rig.reach("image", "Failed"))
    hog = rig.reach("hog", "Failed")
    assert (reason(hog), hog.status.exit_code) == ("OOMKilled", 137)
    assert rig.client.get("hog").exec(["cat", "before"]).stdout == b"kept"
    assert reason(hog, "CPULimitEnforced") == (None if rig.client.cluster().cpu_limits else "NoCgroups")


def test_a_task_waits_for_what_it_names(rig):
    secret = {"name": "S", "value_from": {"secret_key_ref": {"name": "s", "key": "k"}}}
    spec = {"workspaces": [{"name": "w"}], "gateway": {"name": "g"}, "models": ["m"], "env": [secret]}
    rig.apply("Task", "a", command=["true"], **spec)
    task = rig.until("a", lambda task: reason(task) == "WorkspaceNotFound")
    assert task.status.phase == "Pending"
    assert message(task) == 'waiting for Workspace "w", Gateway "g", Model "m", Secret "s"'
    rig.apply("Workspace", "w")
    rig.apply("Gateway", "g")
    rig.apply("Model", "m", provider="openai", base_url="http://model.test/v1")
    rig.client.put_secret("s", {"other": "1"})
    rig.until("a", lambda task: message(task) == 'waiting for key "k" of Secret "s"')
    rig.client.put_secret("s", {"k": "1"}, replace=True)
    rig.reach("a", "Completed")


def test_tasks_that_wait_for_a_gateway_start_however_its_arrival_falls(rig):
    """Nothing polls for it, so none may be missed."""
    names = [f"t{number}" for number in range(20)]
    for name in names:
        rig.apply("Task", name, suspend=True, gateway={"name": "late"})
    rig.apply("Gateway", "late")
    for name in names:
        rig.reach(name, "Suspended")


def test_suspend_keeps_the_processes_and_a_request_wakes_them(rig):
    rig.apply("Task", "a", command=COUNT)
    assert rig.reach("a", "Running").status.worker_ip
    actor = rig.client.get("a")
    shell(rig, "a", "echo kept > /tmp/note")
    assert rig.call("SuspendTask", name="a").status.phase == "Running"
    assert not rig.reach("a", "Suspended").status.worker_ip
    assert (actor.info().state, rig.logs("a")) == ("Suspended", "started\n")
    rig.call("ResumeTask", name="a")
    rig.reach("a", "Running")
    rig.apply("Task", "a", command=COUNT, suspend=True)
    rig.reach("a", "Suspended")
    assert actor.request("GET", "/healthz").status_code == 200
    assert not rig.reach("a", "Running").spec.suspend
    assert (shell(rig, "a", "cat /tmp/note"), rig.logs("a")) == ("kept\n", "started\n")


def test_a_task_applied_suspended_starts_on_resume_with_its_latest_spec(rig):
    rig.apply("Workspace", "w", files=[{"path": "f", "content": "seeded"}])
    for command in (["false"], ["cat", "f"]):
        rig.apply("Task", "a", command=command, suspend=True, workspaces=[{"name": "w"}])
        rig.reach("a", "Suspended")
    rig.call("ResumeTask", name="a")
    rig.reach("a", "Completed")
    assert rig.logs("a") == "seeded"


@pytest.mark.parametrize("workspaces", [[], [{"name": "w"}]], ids=["command", "binding"])
def test_a_suspended_task_that_is_changed_starts_only_on_resume(rig, workspaces):
    rig.apply("Workspace", "w")
    rig.apply("Task", "a", command=sh("echo first; sleep 600"))
    rig.reach("a", "Running")
    eventually(lambda: rig.logs("a"))
    rig.call("SuspendTask", name="a")
    rig.reach("a", "Suspended")
    rig.apply("Task", "a", command=["echo", "second"], suspend=True, workspaces=workspaces)
    rig.until("a", lambda task: "Restarted" in [event.reason for event in task.status.events])
    assert rig.until("a", lambda task: task.status.phase != "Pending").status.phase == "Suspended"
    assert (rig.client.get("a").events()[-1].kind, rig.logs("a")) == ("rebooted", "first\n")
    rig.call("ResumeTask", name="a")
    rig.reach("a", "Completed")
    assert rig.logs("a") == "first\nsecond\n"


def test_a_task_whose_parked_actor_is_suspended_says_so(rig):
    rig.apply("Task", "a")
    rig.reach("a", "Running")
    park = pb.SuspendRequest(actor=pb.Ref(atespace=rig.atespace, name="a"), park=True)
    rig.control.SuspendActor(park, metadata=rig.endpoint.metadata)
    rig.until("a", lambda task: not task.status.worker_ip)
    rig.client.get("a").suspend()
    assert rig.reach("a", "Suspended").spec.suspend


def test_a_suspend_is_not_undone_by_a_wake_that_was_waiting_for_room(rig):
    boxes = [rig.client.create(f"box{number}") for number in range(4)]
    with ThreadPoolExecutor(4) as threads:
        try:
            for box in boxes:
                threads.submit(box.exec, ["sleep", "600"])
            eventually(lambda: all(box.info().state == "Running" for box in boxes))
            rig.apply("Task", "a", command=COUNT)
            rig.until("a", lambda task: reason(task) == "Starting")
            eventually(lambda: rig.client.cluster().queue_depth)
            rig.call("SuspendTask", name="a")
        finally:
            for box in boxes:
                box.delete()
    eventually(lambda: rig.client.get("a").info().generation)
    assert rig.reach("a", "Suspended").spec.suspend


def test_only_a_changed_spec_restarts_and_files_are_kept(rig):
    command = sh("echo $WORD >> words; echo $WORD; sleep 600")
    rig.apply("Task", "a", command=command, env=[{"name": "WORD", "value": "one"}])
    running = rig.reach("a", "Running")
    eventually(lambda: rig.logs("a"))
    assert rig.apply("Task", "a", command=command, env=[{"name": "WORD", "value": "one"}]) == running
    rig.apply("Task", "a", command=command, env=[{"name": "WORD", "value": "one"}], debug=True)
    assert (
        rig.apply("Task", "a", command=command, env=[{"name": "WORD", "value": "two"}]).status.phase
        == "Pending"
    )
    eventually(lambda: "two" in rig.logs("a"))
    assert rig.run("a", "mkdir mine; mv words mine; cat mine/words").endswith("one\ntwo\n")

    rig.apply("Workspace", "mine")
    assert rig.run("a", "wc -l words", workspaces=[{"name": "mine"}]).endswith("2 words\n")
    assert "/workspace/mine keeps its files" in message(rig.task("a"), "WorkspaceComplete")


def test_a_changed_priority_restarts_nothing(rig):
    spec = {"command": COUNT, "resources": {"requests": {"cpu": "250m"}}}
    rig.apply("Task", "a", priority=5, **spec)
    rig.reach("a", "Running")

    def actor():
        return rig.control.GetActor(pb.Ref(atespace=rig.atespace, name="a"), metadata=rig.endpoint.metadata)

    before = actor()
    assert (before.priority, before.spec.cpu_request) == (5, 0.25)
    assert rig.apply("Task", "a", **spec).status.phase == "Running"
    eventually(lambda: actor().priority == 0)
    assert actor().incarnation == before.incarnation
    with pytest.raises(InvalidArgument, match=r"^spec\.priority: a priority is from -1000 to 1000"):
        rig.apply("Task", "a", priority=1001, **spec)


def test_delete_gives_the_command_its_grace_and_removes_the_actor(rig):
    rig.apply(
        "Task", "a", command=sh("trap 'sleep 4; echo bye; exit' TERM; echo up; while :; do sleep 0.1; done")
    )
    rig.reach("a", "Running")
    logs = rig.client.get("a").follow_logs()
    assert next(logs) == b"up\n"
    rig.call("DeleteTask", name="a")
    assert rig.task("a").status.phase == "Terminating"
    assert b"bye" in b"".join(logs)
    eventually(lambda: rig.is_gone("a"))
    assert not rig.client.actors()


def test_an_actor_of_someone_else_is_neither_adopted_nor_deleted(rig):
    foreign = rig.client.create("a", labels={"ax.io/task": "a"})
    rig.apply("Task", "a", command=["true"])
    rig.until("a", lambda task: reason(task) == "ActorNameTaken")
    rig.call("DeleteTask", name="a")
    eventually(lambda: rig.is_gone("a"))
    assert foreign.info().state == "Suspended"


def test_a_task_whose_actor_is_deleted_runs_again_only_on_request(rig):
    rig.apply("Task", "a")
    rig.reach("a", "Running")
    rig.client.get("a").delete()
    assert reason(rig.reach("a", "Failed")) == "ActorDeleted"
    assert not rig.client.actors()
    rig.call("ResumeTask", name="a")
    rig.reach("a", "Running")


def test_16_tasks_finish_with_room_for_4(rig):
    for number in range(16):
        rig.apply("Task", f"t{number}", command=sh(f"sleep 0.5; echo {number} > out; cat out"))
    for number in range(16):
        rig.reach(f"t{number}", "Completed")
        assert rig.logs(f"t{number}") == f"{number}\n"
    assert rig.client.get("t7").read_file("out") == b"7\n"


def test_an_image_from_a_registry_runs_with_its_env_its_user_and_a_workspace(rig, tmp_path):
    rig.apply("Workspace", "w", setup={"commands": ["cat /etc/origin > copy"]})
    with run_registry(tmp_path) as registry:
        built = build_image(
            [shell_layer(), layer({"etc/origin": b"registry"})], env={"A": "1", "PATH": "/bin"}, user="1000"
        )
        image = registry.push("app:v1", built)
        assert rig.run("a", "cat copy; echo $A", image=image, workspaces=[{"name": "w"}]).endswith(
            "registry1\n"
        )
    task, has_users = rig.task("a"), rig.client.cluster().image_users
    assert task.status.image.startswith(image)
    user = rig.client.get("a").exec(["/.ax/bin/python3", "-c", "import os; print(os.getuid())"]).stdout
    assert (int(user), reason(task, "ImageUserApplied")) == ((1000, None) if has_users else (0, "SingleUser"))


def test_an_images_own_runner_decides_when_the_task_is_ready(rig, tmp_path):
    runner = b'#!/bin/sh\necho "$AX_TASK_YAML"; exec /.ax/bin/python3 -m http.server -b 127.0.0.1 80'
    image = build_image([shell_layer(), layer({"usr/local/bin/ax-task-runner": runner})]).save(
        tmp_path / "i.tar"
    )
    rig.apply("Task", "a", image=image, runner="image", command=["for-the-runner"])
    assert reason(rig.reach("a", "Running")) == "WorkspaceInitializing"
    rig.client.get("a").write_file("/workspace/readyz", b"ok")
    rig.until("a", lambda task: reason(task) == "TaskRunning")
    assert "for-the-runner" in rig.logs("a")


def test_forks_are_tasks_with_the_parents_memory_and_their_own_names(rig):
    rig.apply("Task", "waiting", gateway={"name": "absent"})
    with pytest.raises(InvalidArgument, match="no sandbox to fork"):
        rig.call("ForkTask", name="waiting", count=1)
    rig.apply("Task", "a", command=COUNT, budget={"max_tokens": 5})
    rig.reach("a", "Running")
    shell(rig, "a", "echo shared > /tmp/note")
    account = rig.client.get("a").info().spec.access.token_account
    children = [task.metadata.name for task in rig.call("ForkTask", name="a", count=2).tasks]
    rig.call("DeleteTask", name="a")
    assert len(set(children)) == 2
    for name in children:
        rig.reach(name, "Running")
        seen = shell(rig, name, "cat /tmp/note; curl -s $AX_METADATA_URL/metadata/v1alpha1/ax/task")
        assert seen.startswith("shared\n") and f"name: {name}\n" in seen
        info = rig.client.get(name).info()
        assert (info.labels["ax.io/task"], info.spec.access.token_account) == (name, account)


@pytest.mark.parametrize(("policy", "phase"), [("Fail", "Failed"), ("", "Running")])
def test_lost_work_is_reported_and_follows_the_policy(rig, policy, phase):
    rig.apply("Task", "a", command=COUNT, on_state_loss=policy)
    rig.reach("a", "Running")
    actor = rig.client.get("a")
    shell(rig, "a", "echo saved > note")
    actor.checkpoint()
    shell(rig, "a", "echo lost > note")
    kill_sandbox(rig, actor)
    task = rig.until("a", lambda task: reason(task, "StateLost"))
    assert task.status.phase == phase
    assert "RolledBack" in [event.reason for event in task.status.events]
    if phase == "Failed":
        assert reason(task) == "StateLost"
        rig.call("ResumeTask", name="a")
        rig.reach("a", "Running")
    assert shell(rig, "a", "cat note") == "saved\n"


def test_a_finished_task_that_was_restarted_runs_again_after_a_crash(rig):
    rig.run("a", "true")
    rig.apply("Task", "a", command=sh("sleep 600"))
    rig.reach("a", "Running")
    actor = rig.client.get("a")
    kill_sandbox(rig, actor)
    eventually(lambda: (info := actor.info()).rollbacks and info.state == "Running")


def test_a_rollback_keeps_the_exit_of_its_checkpoint_unless_the_command_has_changed(rig):
    rig.run("a", "true")
    actor = rig.client.get("a")
    mark = actor.checkpoint()
    for _ in range(2):
        actor.rollback(mark)
        assert actor.info().exit_code == 0
        actor.suspend()
    actor.resume()
    rig.apply("Task", "a", command=sh("exit 3"))
    rig.until("a", lambda task: task.status.exit_code == 3)
    generation = actor.info().generation
    actor.rollback(mark)
    eventually(lambda: (info := actor.info()).generation > generation and info.exit_code == 3)


def test_a_task_that_no_worker_fits_is_retried_with_a_back_off(rig):
    began = time.monotonic()
    rig.apply("Task", "a", command=COUNT, resources={"requests": {"memory": "900Gi"}})
    rig.until("a", lambda task: reason(task) == "NoCapacity")
    time.sleep(1)
    failures = [event for event in rig.client.get("a").events() if event.kind == "wake-failed"]
    assert 1 <= len(failures) <= 3 + 2 * (time.monotonic() - began)
    rig.apply("Task", "a", command=COUNT)
    rig.reach("a", "Running")
