"""The guest services, called as AX's own client calls them."""

import json
import threading

import grpc
import pytest

from ax_api.proto import ax_pb2 as ax
from ax_api.proto import guest_pb2 as guest
from ax_api.proto.ax_pb2_grpc import AXStub
from ax_api.proto.guest_pb2_grpc import FileSystemServiceStub, ProcessServiceStub
from substrate.client.endpoint import WithMetadata
from substrate.proto import control_pb2 as pb
from tests.ax_api.controller.rig import eventually, rig, rig_on, sh  # noqa: F401
from tests.support.cluster import Cluster

CODE = grpc.StatusCode


def dial(address, target="", **headers):
    metadata = [*headers.items(), *([("ate-target-actor", target)] if target else [])]
    return WithMetadata(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]), tuple(metadata))


def finish(stub, process):
    request = guest.StreamProcessOutputRequest(process_id=process.process_id, follow=True)
    *outputs, last = stub.StreamProcessOutput(request, timeout=60)
    assert last.exit.state == guest.PROCESS_STATE_EXITED
    return b"".join(o.stdout for o in outputs), b"".join(o.stderr for o in outputs), last.exit.exit_code


def ssh(channel, script, **fields):
    stub = ProcessServiceStub(channel)
    return finish(
        stub, stub.StartProcess(guest.StartProcessRequest(command=sh(script), **fields), timeout=60)
    )


def refusal(work, *arguments, **options):
    with pytest.raises(grpc.RpcError) as failure:
        work(*arguments, **options)
    return failure.value.code()


def start(rig, name, **spec):  # noqa: F811
    rig.apply("Task", name, env=[{"name": "WHO", "value": name}], **spec)
    return rig.reach(name, "Running")


def test_commands_and_files_with_a_token_in_a_task_that_has_debug(rig, cluster):  # noqa: F811
    start(rig, "a", debug=True)
    assert rig.task("a").status.worker_ip in ("", *(worker.address for worker in rig.client.workers()))
    api, target = cluster.endpoint.server, f"{rig.atespace}/a"
    token = rig.control.CreateToken(pb.Token(atespace=rig.atespace, name="t"), metadata=rig.endpoint.metadata)
    channel = dial(api, target, authorization=f"Bearer {token.secret}")
    processes, files = ProcessServiceStub(channel), FileSystemServiceStub(channel)

    assert ssh(channel, "pwd; echo $WHO $A >&2; exit 3", env={"A": "b"}) == (b"/workspace\n", b"a b\n", 3)
    assert ssh(channel, "head -c 6000000 /dev/zero") == (bytes(6_000_000), b"", 0)
    assert ssh(channel, "sleep 600", timeout={"nanos": 1000})[2] == 128 + 9
    assert refusal(ssh, channel, "true", cwd="/absent") == CODE.NOT_FOUND

    cat, sleep = (
        processes.StartProcess(guest.StartProcessRequest(command=command, stdin=True))
        for command in (["cat"], ["sleep", "600"])
    )
    assert processes.GetProcess(guest.GetProcessRequest(process_id=cat.process_id)) == cat and cat.pid
    sent = [{"process_id": cat.process_id, "data": b"ab"}, {"data": b"c", "close": True}]
    assert processes.WriteProcessInput(guest.WriteProcessInputRequest(**m) for m in sent).bytes_written == 3
    processes.SignalProcess(guest.SignalProcessRequest(process_id=sleep.process_id, signal="SIGNAL_TERM"))
    assert (finish(processes, cat), finish(processes, sleep)[2]) == ((b"abc", b"", 0), 128 + 15)

    def write(*messages):
        return files.WriteFile(
            (guest.WriteFileRequest(**each) for each in messages), timeout=60
        ).bytes_written

    def read(path):
        return b"".join(each.chunk for each in files.ReadFile(guest.ReadFileRequest(path=path), timeout=60))

    assert write({"path": "a $b", "mode": 0o600, "chunk": b"one "}, {"chunk": b"two"}) == 7
    assert write({"path": "a $b", "seek_offset": 4, "chunk": b"T"}) == 1
    assert (read("a $b"), ssh(channel, "stat -c %a a*")[0]) == (b"one Two", b"600\n")
    assert refusal(read, "absent") == CODE.NOT_FOUND
    assert refusal(write, {"path": "/", "seek_offset": 1}) == CODE.INVALID_ARGUMENT

    def audited():
        lines = map(json.loads, (cluster.home / "logs/audit.log").read_text().splitlines())
        return [(each["method"], each.get("name")) for each in lines if each["caller"] == f"{rig.atespace}/t"]

    def unfinished():
        yield guest.WriteFileRequest(path="a $b", chunk=b"half")
        left.wait(60)

    left, before = threading.Event(), len(audited())
    with cluster.endpoint.channel() as plain:
        metadata = (("authorization", f"Bearer {token.secret}"), ("ate-target-actor", target))
        writing = FileSystemServiceStub(plain).WriteFile.future(unfinished(), metadata=metadata)
        eventually(lambda: len(audited()) > before)
        writing.cancel()
    left.set()
    eventually(lambda: len(audited()) > before + 1)
    assert read("a $b") == b"one Two" and {("StartProcess", "a"), ("WriteFile", "a")} < set(audited())

    assert refusal(ssh, dial(api, target), "true") == CODE.UNAUTHENTICATED
    assert refusal(ssh, dial(api, "other/a", authorization=f"Bearer {token.secret}"), "true") == (
        CODE.PERMISSION_DENIED
    )
    router, with_token = cluster.addresses["router"], {"ate-token": token.secret}
    assert ssh(dial(router, target, **with_token), "echo $WHO")[0] == b"a\n"
    assert refusal(ssh, dial(router, target), "true") == CODE.UNAUTHENTICATED
    assert refusal(ssh, dial(router, "other/a", **with_token), "true") == CODE.PERMISSION_DENIED

    rig.apply("Task", "a", env=[{"name": "WHO", "value": "a"}])
    assert refusal(ssh, channel, "true") == refusal(read, "a $b") == CODE.PERMISSION_DENIED
    assert refusal(ssh, dial(router, target, **with_token), "true") == CODE.PERMISSION_DENIED
    assert refusal(finish, processes, cat) == CODE.PERMISSION_DENIED


def test_with_no_auth_each_task_has_an_address_of_its_own(tmp_path):
    with (
        Cluster(tmp_path / "home", workers=1, no_auth=True, allow_loopback=False) as cluster,
        rig_on(cluster, "one") as one,
        rig_on(cluster, "two") as two,
    ):
        api = AXStub(dial(cluster.endpoint.server))
        start(one, "a", debug=True), start(two, "b", debug=True)
        first, second = (
            api.GetTask(ax.GetTaskRequest(atespace=atespace, name=name)).status.worker_ip
            for atespace, name in (("one", "a"), ("two", "b"))
        )
        one.control.SuspendActor(pb.SuspendRequest(actor={"atespace": "one", "name": "a"}, park=True))
        assert ssh(dial(first), "echo $WHO")[0] == ssh(dial(first, "two/b"), "echo $WHO")[0] == b"a\n"
        assert ssh(dial(second), "echo $WHO")[0] == b"b\n"
        assert ssh(dial(cluster.addresses["router"], "two/b"), "echo $WHO")[0] == b"b\n"
        process = ProcessServiceStub(dial(first)).StartProcess(guest.StartProcessRequest(command=["true"]))
        assert refusal(finish, ProcessServiceStub(dial(second)), process) == CODE.NOT_FOUND
        two.apply("Task", "b", env=[{"name": "WHO", "value": "b"}])
        assert refusal(ssh, dial(second), "true") == CODE.PERMISSION_DENIED
        assert api.GetTask(ax.GetTaskRequest(atespace="two", name="b")).status.worker_ip != second
