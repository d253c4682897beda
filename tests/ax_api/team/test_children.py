import io
import json
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import substrate
from ax_api.proto import ax_pb2 as ax
from tests.ax_api.controller.rig import eventually, reason, sh
from tests.ax_api.team.sandbox import AX, Sandbox
from tests.substrate.proxy.outbound.rig import HOST, greet, serving
from tests.support.models import KEY, Answer, FakeProvider

ASK_THE_MODEL = """
for n in 1 2 3 4 5 6; do
    curl -sS -d '{"max_tokens": 20, "messages": []}' $OPENAI_BASE_URL/chat/completions &
done; wait
"""


def test_a_parent_gets_the_same_child_and_its_results(rig):
    lead = Sandbox.start(rig, "lead", children={"max": 2})
    script, before = "echo one; echo two; mkdir out; echo 42 > 'out/the answer'", lead.actor.checkpoint()
    made = lead.child("kid", script, outputs=["out"])
    assert made["status"]["parent"] == "lead"
    done = lead.get("children/kid?wait=true").json()
    assert (done["status"]["phase"], done["status"]["exitCode"]) == ("Completed", 0)

    lead.actor.rollback(before)
    again = lead.child("kid", script, outputs=["out"])["status"]
    assert (again["id"], again["phase"], again["attempts"]) == (made["status"]["id"], "Completed", 1)
    assert [lead.get(f"children/kid/logs{query}").text for query in ("", "?tail=1")] == [
        "one\ntwo\n",
        "two\n",
    ]
    assert lead.get("children/kid/outputs/out/the%20answer").text == "42\n"
    with tarfile.open(fileobj=io.BytesIO(lead.get("children/kid/outputs").content)) as archive:
        assert archive.extractfile("outputs/out/the answer").read() == b"42\n"

    same = {"command": sh(script), "outputs": ["out"]}
    sent = {"metadata": {"name": "kid", "atespace": rig.atespace}, "spec": same}
    request = ax.CreateChildTaskRequest(parent="lead", task=sent)
    assert rig.team.CreateChildTask(request, metadata=rig.endpoint.metadata).status.id == again["id"]

    rig.apply("Task", "stranger", workspaces=[{"name": "absent"}])
    for name, script in (("kid", "true"), ("stranger", "true"), ("lead", "true")):
        with pytest.raises(substrate.AlreadyExists):
            lead.child(name, script)
    for path in (
        "stranger",
        "stranger/logs",
        "lead?wait=true",
        "kid/outputs/absent",
        "kid/outputs/out/%2E%2E/x",
    ):
        with pytest.raises(substrate.NotFound):
            lead.get(f"children/{path}")
    with pytest.raises(substrate.NotFound):
        lead.request("DELETE", "children/stranger")
    with pytest.raises(substrate.PermissionDenied, match=r"spec\.debug"):
        lead.child("more", debug=True)
    for manifest in (
        {"kind": "Gateway", "metadata": {"name": "g"}},
        {"kind": "Task", "metadata": {"name": "away", "atespace": "default"}},
    ):
        with pytest.raises(substrate.InvalidArgument):
            lead.post("children", manifest)
    assert [each["metadata"]["name"] for each in lead.get("children").json()["items"]] == ["kid"]


def test_the_limit_and_the_budget_cover_the_whole_tree(rig):
    with FakeProvider(lambda _: Answer(prompt_tokens=10, completion_tokens=20, delay=0.02), key=KEY) as model:
        rig.client.put_secret("model", {"key": KEY})
        spec = {"provider": "openai", "base_url": model.url, "secret_key": {"name": "model", "key": "key"}}
        rig.apply("Model", "m", model="fake", **spec)
        lead = Sandbox.start(rig, "lead", children={"max": 3}, budget={"max_tokens": 300})
        lead.child("middle", children={"max": 3})
        middle = Sandbox(rig, "middle")

        def make(number):
            try:
                return (lead, middle)[number % 2].child(f"kid-{number}", ASK_THE_MODEL)["metadata"]["name"]
            except substrate.PermissionDenied as error:
                assert 'task "lead" has 3 descendants' in str(error)
            return None

        with ThreadPoolExecutor(8) as threads:
            made = list(filter(None, threads.map(make, range(8))))
        assert len(made) == 2
        said = lead.sh(ASK_THE_MODEL) + middle.sh(ASK_THE_MODEL)
        said += "".join(rig.reach(name, "Completed") and rig.logs(name) for name in made)
    assert 150 <= 30 * len(model.calls) <= 300
    assert 'the token budget of task \\"lead\\"' in said
    with pytest.raises(substrate.PermissionDenied, match="descendants"):
        rig.call("ForkTask", name="middle", count=1)
    rig.call("DeleteTask", name=made[0])
    eventually(lambda: rig.is_gone(made[0]))
    [fork] = rig.call("ForkTask", name="middle", count=1).tasks
    assert fork.status.parent == "lead"
    assert "token budget" in Sandbox(rig, fork.metadata.name).sh(ASK_THE_MODEL)


def test_what_happens_to_a_parent_happens_to_its_descendants(rig):
    with serving(greet) as port:
        rig.apply("Gateway", "g", egress={"allowlist": {"hosts": [{"host": HOST, "port": port}]}})
        family = {"children": {"max": 2}, "gateway": {"name": "g"}}
        Sandbox.start(rig, "lead", **family).child("middle", **family)
        Sandbox(rig, "middle").child("last", "sleep 1000", gateway={"name": "g"})
        last, get = Sandbox(rig, "last"), f"curl -s http://{HOST}:{port}"
        assert last.sh(get) == "outside"
        rig.apply("Task", "lead", children={"max": 2})
        eventually(lambda: last.sh(get) == "")
    for request, phase in (("SuspendTask", "Suspended"), ("ResumeTask", "Running")):
        rig.call(request, name="lead")
        for name in ("lead", "middle", "last"):
            rig.reach(name, phase)
    rig.apply("Task", "lead", children={"max": 2}, deadline="1s")
    for name in ("lead", "middle", "last"):
        assert reason(rig.reach(name, "Failed")) == "DeadlineExceeded"
    rig.call("DeleteTask", name="lead")
    eventually(lambda: rig.is_gone("lead"))
    assert not rig.call("ListTasks").tasks and not rig.client.actors()


def test_a_retried_parent_finds_its_child_and_a_rerun_child_has_no_more_than_it(rig):
    rig.client.put_secret("s", {"k": "v"})
    env = [{"name": "S", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}]
    kid = {"kind": "Task", "metadata": {"name": "kid"}, "spec": {"command": ["true"], "env": env}}
    url = f"$AX_METADATA_URL{AX}/children"
    script = f"curl -fs -d '{json.dumps(kid)}' {url} && curl -fs {url}/kid?wait=true && [ $AX_ATTEMPT = 2 ]"
    own = [{"name": "S", "value_from": {"secret_key_ref": {"name": "s", "key": "k"}}}]
    said = rig.run("lead", script, retries=1, children={"max": 1}, env=own)
    assert [json.loads(line)["status"].get("attempts", 0) for line in said.splitlines()][1:] == [1, 1, 1]

    rig.run("lead", "true", children={"max": 1})
    rig.call("RerunTask", name="kid")
    task = rig.reach("kid", "Failed")
    assert (reason(task), task.status.attempts) == ("ExceedsParent", 1)


def test_a_grandchild_below_a_finished_child_ends_when_the_root_loses_its_secret(rig):
    rig.client.put_secret("s", {"k": "v"})
    env = [{"name": "S", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}]
    last = {"kind": "Task", "metadata": {"name": "last"}, "spec": {"command": ["sleep", "1000"], "env": env}}
    script = f"curl -fs -d '{json.dumps(last)}' $AX_METADATA_URL{AX}/children"
    own = [{"name": "S", "value_from": {"secret_key_ref": {"name": "s", "key": "k"}}}]
    Sandbox.start(rig, "lead", children={"max": 2}, env=own).child(
        "middle", script, children={"max": 1}, env=env
    )
    rig.reach("middle", "Completed")
    rig.apply("Task", "lead", children={"max": 2})
    assert reason(rig.reach("last", "Failed")) == "ExceedsParent"
