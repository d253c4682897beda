from tests.ax_api.controller.rig import eventually, reason, rig_on, sh
from tests.support.cluster import Cluster

WAIT = sh("echo started; until [ -e go ]; do sleep 0.1; done; echo ended")


def test_tasks_in_every_phase_carry_on_after_down_and_up(tmp_path):
    cluster = Cluster(tmp_path, workers=1, max_residents=3)
    with cluster, rig_on(cluster, "default", tidy=False) as rig:
        rig.apply("Workspace", "slow", setup={"commands": ["sleep 600"]})
        rig.apply("Task", "preparing", command=["true"], workspaces=[{"name": "slow"}])
        rig.apply("Task", "pending", command=["true"], gateway={"name": "later"})
        rig.apply("Task", "failed", command=sh("echo once; exit 3"))
        for name in ("running", "suspended"):
            rig.apply("Task", name, command=WAIT)
        rig.reach("running", "Running")
        rig.reach("suspended", "Running")
        rig.call("SuspendTask", name="suspended")
        rig.reach("suspended", "Suspended")
        rig.reach("failed", "Failed")
        [interrupted] = eventually(lambda: rig.helpers("workspace"))
        rig.run("brief", "true", ttl_after_finished="3s")  # Only its timer can bring this up again.

    with cluster, rig_on(cluster, "default", tidy=False) as rig:
        eventually(lambda: rig.client.get("running").info().state == "Running")
        eventually(lambda: any(each != interrupted for each in rig.helpers("workspace")))
        assert reason(rig.task("preparing")) == "WorkspaceInitializing"
        assert (rig.task("failed").status.exit_code, rig.logs("failed")) == (3, "once\n")
        assert rig.task("suspended").status.phase == rig.client.get("suspended").info().state == "Suspended"

        rig.apply("Workspace", "slow")
        rig.apply("Gateway", "later")
        rig.call("ResumeTask", name="suspended")
        for name in ("running", "suspended"):
            rig.client.get(name).write_file("go", b"")
            assert not reason(rig.reach(name, "Completed"), "StateLost")
            assert rig.logs(name) == "started\nended\n"
        rig.reach("pending", "Completed")
        rig.reach("preparing", "Completed")
        eventually(lambda: rig.is_gone("brief"))
