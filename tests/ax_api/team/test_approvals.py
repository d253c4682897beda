import json
import secrets

import pytest

import substrate
from substrate.proto import control_pb2 as pb
from tests.ax_api.controller.rig import eventually, sh
from tests.ax_api.team.sandbox import AX, Sandbox, asking, pending
from tests.substrate.proxy.outbound.rig import HOST, serving
from tests.system.test_metrics import Scrape

HOSTILE = "rm -rf /\x1b[2K\r\nother   ls"


def audited(cluster, rig):
    lines = map(json.loads, (cluster.home / "logs" / "audit.log").read_text().splitlines())
    return [line for line in lines if line.get("atespace") == rig.atespace and "id" in line]


def test_an_agent_is_parked_until_a_person_decides(cluster, rig, ax):
    denied = Scrape(cluster)("ax_approvals_total", event="denied")
    action = json.dumps({"action": HOSTILE})
    ask = f'curl -sS -d "$0" $AX_METADATA_URL{AX}/approvals'
    rig.apply("Task", "agent", command=[*sh(f"{ask}; {ask}"), action])
    first = pending(rig, "agent")
    assert first.action == HOSTILE
    parking = pb.SuspendRequest(actor={"atespace": rig.atespace, "name": "agent"}, park=True)
    assert rig.control.SuspendActor(parking, metadata=rig.endpoint.metadata).state == "Suspended"

    [_, row] = ax("get", "approvals").splitlines()
    assert first.id in row and row.endswith(r"rm -rf /\x1b[2K\r\nother   ls")
    token = pb.Token(atespace=rig.atespace, name="ann")
    secret = rig.control.CreateToken(token, metadata=rig.endpoint.metadata).secret
    done = cluster.ax("-a", rig.atespace, "approve", "agent", env={"AX_TOKEN": secret})
    assert done.stdout.startswith("task.ax.io/agent approved: rm") and "\x1b" not in done.stdout

    second = pending(rig, "agent", other_than=first.id)  # One approval is for one use.
    assert f"was approved by {rig.atespace}/ann" in ax.fails("approve", "agent", "--id", first.id)
    ax("deny", "agent", "--reason", "once is enough")
    assert not rig.reach("agent", "Completed").status.HasField("pending_approval")
    assert list(map(json.loads, rig.logs("agent").splitlines())) == [
        {"approved": True, "reason": ""},
        {"approved": False, "reason": "once is enough"},
    ]
    asker = f"task:{rig.atespace}/agent"
    assert sorted(
        (each["method"], each["caller"], each["id"])
        for each in audited(cluster, rig)
        if each.get("action") == HOSTILE
    ) == sorted(
        [
            ("RequestApproval", asker, first.id),
            ("Approve", f"{rig.atespace}/ann", first.id),
            ("RequestApproval", asker, second.id),
            ("Deny", "admin", second.id),
        ]
    )
    assert Scrape(cluster)("ax_approvals_total", event="denied") == denied + 1


def test_an_agent_that_lost_its_connection_gets_the_same_request_and_cannot_decide_it(cluster, rig, ax):
    def waiting():
        return Scrape(cluster)("ax_approvals_waiting")

    agent = Sandbox.start(rig, "agent")
    eventually(lambda: not waiting())
    for action, count in (("deploy", 1), ("deploy", 1), ("erase", 2)):
        process = agent.actor.start(sh(f"exec {asking(action)}"))
        eventually(waiting)
        assert len(rig.approvals()) == count
        process.signal()
        eventually(lambda: not waiting())
    deploy, erase = rig.approvals()
    assert "choose one with --id" in ax.fails("approve", "agent")
    for path, body in (("approvals", {"action": "deploy", "approved": True}), (f"approvals/{deploy.id}", {})):
        with pytest.raises((substrate.InvalidArgument, substrate.NotFound)):
            agent.post(path, body)
    for action in ("", "x" * 4001, 7):
        with pytest.raises(substrate.InvalidArgument):
            agent.post("approvals", {"action": action})
    with pytest.raises(substrate.PermissionDenied, match="web page"):
        agent.request("POST", "approvals", json={"action": "x"}, headers={"origin": "http://a.test"})
    rig.decide("Approve", deploy)
    assert json.loads(agent.sh(asking("deploy")))["approved"]
    assert rig.approvals() == [erase]


def test_a_gateway_holds_connections_for_each_task_by_itself(rig):
    received = []

    def answer(connection):
        received.append(connection.recv(65536).split()[1].decode())
        connection.sendall(b"HTTP/1.0 200 OK\r\n\r\noutside")

    def get(port, path, options=""):
        return f"curl -sS {options} http://{HOST}:{port}/{path} 2>&1"

    with serving(answer) as port, serving(answer) as other:
        hosts = [{"host": HOST, "port": port, "approval": "required"}, {"host": HOST}]
        rig.apply("Gateway", "g", egress={"allowlist": {"hosts": hosts}})
        agent = Sandbox.start(rig, "agent", gateway={"name": "g"}, children={"max": 1})
        assert "timed out" in agent.sh(get(other, "abandoned", "--max-time 0.3"))
        waiting = agent.actor.start(sh(get(port, "first")))
        assert pending(rig, "agent").action == f"connect to {HOST}"
        [request] = rig.approvals()
        assert (request.host, received) == (HOST, [])
        rig.decide("Approve", request)
        assert waiting.wait().stdout == b"outside"
        assert agent.sh(get(other, "second")) == "outside"

        [copy] = agent.actor.fork(1)
        assert copy.exec(sh(get(port, "copy"))).exit_code
        assert "only a Task's own sandbox" in copy.info().usage.refusals[0].reason
        copy.delete()

        # Neither the parent's approval nor a Gateway with no such rule lets a child through.
        rig.apply("Gateway", "open", egress={"allowlist": {"hosts": [{"host": HOST, "port": port}]}})
        agent.child("child", get(port, "child"), gateway={"name": "open"})
        pending(rig, "child")
        rig.decide("Deny", rig.approvals()[0], reason=(reason := secrets.token_hex(4)))
        refused = rig.until("child", lambda task: task.status.refusals).status.refusals[0]
        assert refused.reason == f"admin denied it ({reason})"

        [fork] = rig.call("ForkTask", name="agent", count=1).tasks
        Sandbox(rig, fork.metadata.name).actor.start(sh(get(port, "fork")))
        assert pending(rig, fork.metadata.name).action == f"connect to {HOST}"
    assert received == ["/first", "/second"]
