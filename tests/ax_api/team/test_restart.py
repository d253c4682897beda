import json

from tests.ax_api.controller.rig import rig_on, sh
from tests.ax_api.team.sandbox import asking, pending
from tests.substrate.proxy.outbound.rig import HOST, greet, serving
from tests.support.cluster import Cluster


def test_held_connections_requests_and_decisions_outlast_a_restart(tmp_path):
    cluster = Cluster(tmp_path, workers=1)
    with serving(greet) as port:
        with cluster, rig_on(cluster, "default", tidy=False) as rig:
            hosts = [{"host": HOST, "port": port, "approval": "required"}]
            rig.apply("Gateway", "g", egress={"allowlist": {"hosts": hosts}})
            rig.apply("Task", "held", command=sh(f"curl -sS http://{HOST}:{port}"), gateway={"name": "g"})
            rig.apply("Task", "decided", command=sh(f"{asking('deploy')}; {asking('deploy')}"))
            held, decided = pending(rig, "held"), pending(rig, "decided")
            rig.call("SuspendTask", name="decided")
            rig.reach("decided", "Suspended")
            rig.decide("Approve", next(each for each in rig.approvals() if each.id == decided.id))
        with cluster, rig_on(cluster, "default", tidy=False) as rig:
            [request] = rig.approvals()
            assert request.id == held.id
            rig.decide("Approve", request)
            rig.reach("held", "Completed")
            assert rig.logs("held") == "outside"

            rig.call("ResumeTask", name="decided")
            again = rig.until(
                "decided", lambda task: task.status.pending_approval.id or task.status.finished_at.seconds
            )
            assert again.status.pending_approval.id not in ("", decided.id)
            rig.decide("Deny", *rig.approvals())
            rig.reach("decided", "Completed")
            assert [json.loads(line)["approved"] for line in rig.logs("decided").splitlines()] == [
                True,
                False,
            ]
