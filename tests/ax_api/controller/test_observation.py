from ax_api.controller.observation import has_woken, observe_facts, observe_phase
from ax_api.proto import ax_pb2 as ax
from ax_api.resources import edits
from substrate.proto import control_pb2 as pb
from tests.ax_api.controller.rig import reason


def test_a_parked_task_is_not_ready_while_it_cannot_be_woken():
    record = edits.replace_task(None, ax.Task())

    def after(**facts):
        actor = pb.Actor(state="Suspended", **facts)
        observe_facts(record, actor)
        observe_phase(record, actor)
        return record.resource.status.phase, reason(record.resource)

    assert after() == after(rollbacks=1, last_error="its worker died") == ("Running", "TaskRunning")
    assert after(rollbacks=1, last_error="no worker has its runsc build", wake_failed=True) == (
        "Running",
        "WakeFailed",
    )
    assert after(rollbacks=1) == ("Running", "TaskRunning")


def test_an_actor_that_could_not_wake_has_woken_if_it_runs_or_has_finished():
    assert not has_woken(pb.Actor(state="Suspended"))
    assert has_woken(pb.Actor(state="Running")) and has_woken(pb.Actor(state="Suspended", exit_code=0))
