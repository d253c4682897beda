from msgspec.structs import replace

from scheduler import Actor, State
from substrate.model import actor_status
from substrate.model.limits import Limit
from substrate.proto.control_pb2 import ActorSpec

ACTOR = Actor("id", "default", "a", b"", 0, 0.0, generation=3)
CAREFUL = ActorSpec(on_state_loss="stop-if-reached")


def lose(actor, reason="its worker was lost"):
    return replace(actor, rollbacks=actor.rollbacks + 1, rollback_reason=reason)


def test_a_loss_stops_an_actor_only_if_the_lost_work_had_reached_out():
    reached = replace(ACTOR, annotations=actor_status.reached(ACTOR))
    assert actor_status.is_stopped_by_loss(lose(reached), CAREFUL)
    assert not actor_status.is_stopped_by_loss(lose(reached), ActorSpec())
    assert not actor_status.is_stopped_by_loss(lose(ACTOR), CAREFUL)
    assert not actor_status.is_stopped_by_loss(lose(replace(reached, generation=4)), CAREFUL)


def test_work_done_while_a_checkpoint_is_stored_is_not_in_that_checkpoint():
    storing = replace(ACTOR, state=State.RUNNING, pending="snapshot")
    reached = replace(ACTOR, annotations=actor_status.reached(storing))
    stopped = [
        actor_status.is_stopped_by_loss(lose(replace(reached, generation=n)), CAREFUL) for n in (3, 4, 5)
    ]
    assert stopped == [True, True, False]


def test_accepting_covers_one_loss_of_one_actor():
    spec, lost = ActorSpec(on_state_loss="stop"), lose(ACTOR)
    resumed = replace(lost, annotations=actor_status.accepted(lost))
    assert not actor_status.is_stopped_by_loss(resumed, spec)
    assert actor_status.is_stopped_by_loss(lose(resumed), spec)
    assert actor_status.is_stopped_by_loss(replace(resumed, id="its-fork"), spec)


def test_a_job_that_ran_out_of_memory_is_not_run_again():
    assert actor_status.is_stopped_by_loss(lose(ACTOR, "OOMKilled: too much"), ActorSpec(job=True))


def test_a_job_that_broke_another_limit_is_not_run_again_unless_the_node_was_full():
    job = ActorSpec(job=True)
    assert actor_status.is_stopped_by_loss(lose(ACTOR, Limit.DISK.reason("too much")), job)
    assert actor_status.is_stopped_by_loss(lose(ACTOR, Limit.PROCESSES.reason("too many")), job)
    assert not actor_status.is_stopped_by_loss(lose(ACTOR, Limit.NODE_DISK.reason("no room")), job)
    assert not actor_status.is_stopped_by_loss(
        lose(ACTOR, "its sandbox ended unexpectedly. DiskLimit: "), job
    )


def test_a_second_loss_does_not_undo_the_stop_and_a_resume_does():
    lost = lose(replace(ACTOR, annotations=actor_status.reached(ACTOR)))
    assert actor_status.is_stopped_by_loss(lose(lost), CAREFUL)
    resumed = replace(lost, annotations=lost.annotations | actor_status.accepted(lost))
    assert not actor_status.is_stopped_by_loss(lose(resumed), CAREFUL)
    assert actor_status.is_stopped_by_loss(
        lose(replace(resumed, annotations=resumed.annotations | actor_status.reached(resumed))), CAREFUL
    )
