import json

import grpc
import pytest

from ax_api.proto import ax_pb2 as ax
from substrate.client.endpoint import bearer
from substrate.errors import InvalidArgument, NotFound
from substrate.proto import control_pb2 as pb
from tests.ax_api.controller.rig import eventually

WAITING = {"gateway": {"name": "absent"}}  # Keeps a Task from needing a sandbox.


def names(resources):
    return [resource.metadata.name for resource in resources]


def test_the_service_has_upstreams_19_methods_and_each_needs_a_token(rig):
    services = ax.DESCRIPTOR.services_by_name
    assert len(services["AX"].methods) == 19
    for stub, service in ((rig.stub, services["AX"]), (rig.extensions, services["AXExtensions"])):
        for method in service.methods:
            with pytest.raises(grpc.RpcError) as refusal:
                next(getattr(stub, method.name)(getattr(ax, method.input_type.name)(), timeout=30))
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED, method.name


@pytest.mark.parametrize("kind", ["Gateway", "Workspace", "Model"])
def test_a_resource_is_stored_as_sent_listed_and_deleted(rig, kind):
    first = rig.apply(kind, "a", labels={"team": "x"})
    assert (first.api_version, first.kind, first.spec.ByteSize()) == ("ax.io/v1alpha1", kind, 0)
    rig.apply(kind, "b")
    assert rig.call(f"Get{kind}", name="a") == first

    def listed(**fields):
        return getattr(rig.call(f"List{kind}s", **fields), f"{kind.lower()}s")

    assert names(listed()) == ["b", "a"]
    assert names(listed(labels={"team": "x"})) == ["a"]
    assert first in listed(atespace="") and first in listed(atespace="*")
    assert rig.apply(kind, "a").metadata.creation_timestamp == first.metadata.creation_timestamp
    assert names(listed()) == ["a", "b"]
    for _ in range(2):
        rig.call(f"Delete{kind}", name="a")
    with pytest.raises(NotFound, match=f'^{kind.lower()} "a" not found in atespace "{rig.atespace}"$'):
        rig.call(f"Get{kind}", name="a")
    with pytest.raises(InvalidArgument, match="is required"):
        rig.call(f"Update{kind}")


def test_tasks_are_paged_newest_first(rig):
    for number in range(53):
        rig.apply("Task", f"t{number}", labels={"odd": str(number % 2)}, **WAITING)
    assert len(rig.call("ListTasks").tasks) == 50
    assert names(rig.call("ListTasks", offset=50, limit=2**62).tasks) == ["t2", "t1", "t0"]
    assert names(rig.call("ListTasks", offset=1, limit=2, labels={"odd": "1"}).tasks) == ["t49", "t47"]
    assert rig.call("SuspendTask", name="t0").spec.suspend
    assert names(rig.call("ListTasks", offset=-1, limit=1).tasks) == ["t0"]
    for number in range(53):
        rig.call("DeleteTask", name=f"t{number}")
    eventually(lambda: not rig.call("ListTasks").tasks)


def test_tasks_in_batches_are_all_checked_first_and_each_is_audited(rig, cluster):
    def batch(*wanted):
        return [{"metadata": {"atespace": rig.atespace, "name": name}, "spec": WAITING} for name in wanted]

    for refused, cause in (
        (batch("a", "Bad"), "'Bad' is not valid"),
        (batch("a") * 1001, "the limit is 1000"),
    ):
        with pytest.raises(InvalidArgument, match=cause):
            rig.call("UpdateTasks", tasks=refused)
    assert not rig.call("ListTasks").tasks
    rig.call("UpdateTasks", tasks=batch("a", "b", "c"))
    assert names(rig.call("ListTasks").tasks) == ["c", "b", "a"]
    assert names(rig.call("ListTasks", names=["a", "absent", "c"]).tasks) == ["a", "c"]
    named = [{"atespace": rig.atespace, "name": name} for name in ("a", "absent", "b")]
    assert [one.name for one in rig.call("DeleteTasks", tasks=named).not_found] == ["absent"]
    eventually(lambda: names(rig.call("ListTasks").tasks) == ["c"])

    lines = (cluster.home / "logs/audit.log").read_text().splitlines()
    entries = [json.loads(line) for line in lines if rig.atespace in line]
    assert [each["name"] for each in entries if each["method"] == "UpdateTask"] == ["a", "b", "c"]
    deletes = [(each["name"], each["outcome"]) for each in entries if each["method"] == "DeleteTask"]
    assert deletes == [("a", "ok"), ("absent", "NotFound"), ("b", "ok")]


def test_a_batch_stays_within_the_tokens_atespace(rig):
    asked = pb.Token(atespace=rig.atespace, name="ci")
    token = bearer(rig.control.CreateToken(asked, metadata=rig.endpoint.metadata).secret)
    refs = [{"atespace": atespace, "name": "a"} for atespace in (rig.atespace, "other")]
    for method, request in (
        (rig.extensions.UpdateTasks, ax.UpdateTasksRequest(tasks=[{"metadata": ref} for ref in refs])),
        (rig.extensions.DeleteTasks, ax.DeleteTasksRequest(tasks=refs)),
        (rig.stub.ListTasks, ax.ListTasksRequest(atespace="other", names=["a"])),
    ):
        with pytest.raises(grpc.RpcError) as refusal:
            method(request, metadata=token)
        assert refusal.value.code() == grpc.StatusCode.PERMISSION_DENIED
    assert not rig.call("ListTasks").tasks


def test_bad_and_missing_tasks_are_refused(rig):
    with pytest.raises(InvalidArgument, match=r"^spec\.workspaces\[1\]:"):
        rig.apply("Task", "a", workspaces=[{"name": "w"}, {"name": "w"}])
    for method in ("GetTask", "DeleteTask", "SuspendTask", "ResumeTask"):
        with pytest.raises(NotFound, match='task "a" not found'):
            rig.call(method, name="a")
    with pytest.raises(grpc.RpcError, match='task "a" not found'):
        next(rig.call("WatchTask", name="a", follow=True))


def test_a_watch_ends_when_the_task_runs_unless_it_follows(rig):
    rig.apply("Task", "a", **WAITING)
    plain, following = rig.call("WatchTask", name="a"), rig.call("WatchTask", name="a", follow=True)
    assert (next(plain).action, next(following).action) == ("INITIAL", "INITIAL")
    rig.apply("Gateway", "absent")
    changes = list(plain)
    assert {change.action for change in changes} == {"MODIFIED"}
    assert changes[-1].task.status.phase == "Running"
    rig.call("DeleteTask", name="a")
    assert list(following)[-1].action == "DELETED"
