"""Which endings are retried, at what cost, and when a Task's timers are due."""

import pytest

from ax_api.controller import retries
from ax_api.controller.observation import ending_of, observe_facts
from ax_api.proto import ax_pb2 as ax
from ax_api.resources import edits, status, timers
from substrate.model.limits import Limit
from substrate.proto import control_pb2 as pb

LOST = {"stopped_by_state_loss": True, "last_error": "its worker died"}


def started(**spec):
    record = edits.replace_task(None, ax.Task(spec=ax.TaskSpec(**spec)))
    retries.follow_requests(record, "boot")
    retries.count_start(record)
    return record


def retries_after(record, **facts):
    actor = pb.Actor(**facts)
    observe_facts(record, actor)
    return retries.try_again(record, ending_of(record, actor), now=0)


@pytest.mark.parametrize(
    ("facts", "is_free"),
    [
        ({"exit_code": 1}, False),
        ({"exit_code": 137}, False),
        ({"exit_code": 137, "last_error": Limit.MEMORY.reason("over")}, False),
        ({"stopped_by_state_loss": True, "last_error": Limit.DISK.reason("over")}, False),
        ({"exit_code": 137, "last_error": Limit.PROCESSES.reason("over")}, False),
        ({"exit_code": 1, "usage": {"failed_calls": 1, "last_failure": "429"}}, False),
        ({"exit_code": 137, "last_error": Limit.NODE_MEMORY.reason("short")}, True),
        ({"exit_code": 1, "usage": {"cut_calls": 1, "last_cut": "the server stopped"}}, True),
        (LOST, True),
    ],
)
def test_only_the_commands_own_failure_uses_up_a_retry(facts, is_free):
    record = started(retries=1)
    assert retries_after(record, **facts)
    assert record.resource.status.platform_faults == is_free
    assert retries_after(record, exit_code=1, incarnation=1) == is_free


def test_no_number_of_platform_faults_uses_up_a_retry_and_each_waits_longer():
    record, pauses = started(retries=8), []
    for _ in range(2000):
        assert retries_after(record, **LOST)
        pauses.append(timers.earliest(record))
    assert pauses[:4] == [0.5, 1, 2, 4] and set(pauses[10:]) == {retries.LONGEST_FAULT_PAUSE_SECONDS}
    assert [retries_after(record, exit_code=1) for _ in range(9)] == [True] * 8 + [False]
    assert timers.earliest(record) == retries.LONGEST_PAUSE_SECONDS
    assert not retries_after(started(retries=1), exit_code=0)


@pytest.mark.parametrize(
    ("policy", "egress", "starts_again"),
    [("", [], True), ("", ["a.test:443"], False), ("Resume", ["a.test:443"], True), ("Fail", [], False)],
)
def test_without_retries_a_platform_fault_repeats_what_on_state_loss_allows(policy, egress, starts_again):
    for facts in (
        {"exit_code": 137, "last_error": Limit.NODE_MEMORY.reason("short")},
        {"exit_code": 1, "usage": {"cut_calls": 1, "last_cut": "the server stopped"}},
    ):
        record = started(on_state_loss=policy)
        assert retries_after(record, spec={"access": {"egress": egress}}, **facts) == starts_again
        assert not retries_after(record, exit_code=1, incarnation=1)
    assert not retries_after(started(), **LOST)  # The default stops only if the lost work reached outside.


def test_a_task_whose_gateway_has_been_emptied_may_still_have_reached_outside():
    killed = {"exit_code": 137, "last_error": Limit.NODE_MEMORY.reason("short")}
    assert not retries_after(started(gateway={"name": "emptied"}), **killed)


def test_a_deadline_counts_through_retries_and_a_rerun_starts_it_again():
    record = started(deadline="10m", retries=1, ttl_after_finished="1h")
    due = timers.earliest(record)
    assert due == pytest.approx(record.resource.status.started_at.seconds + 600, abs=1)
    assert retries_after(record, exit_code=1)
    retries.count_start(record)
    retries.check_deadline(record, due - 0.01)
    assert (timers.deadline(record), record.progress.expired) == (due, "")
    retries.check_deadline(record, due)
    assert ending_of(record, pb.Actor(exit_code=0)).reason == "DeadlineExceeded"

    status.set_phase(record.resource.status, status.FAILED, "DeadlineExceeded")
    assert timers.earliest(record) == pytest.approx(record.resource.status.finished_at.seconds + 3600, abs=1)
    retries.follow_requests(edits.rerun(record), "boot")
    assert timers.earliest(record) == timers.NEVER
    assert retries_after(record, exit_code=1)


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_fork_is_retried_unless_it_copies_a_task_that_has_ended(has_ended):
    source = started(retries=1)
    source.progress.boot, source.progress.has_ended = "boot", has_ended
    fork = edits.fork(source, "copy", "uid")
    retries.follow_requests(fork, "boot")
    assert retries_after(fork, exit_code=1) != has_ended
