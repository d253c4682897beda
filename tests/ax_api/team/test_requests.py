import pytest

from ax_api.proto import ax_pb2 as ax
from ax_api.resources import edits, status
from ax_api.team import requests
from substrate.errors import AlreadyExists, InvalidArgument, NoCapacity, NotFound


@pytest.fixture
def task():
    return edits.replace_task(None, ax.Task(metadata={"name": "t"}))


def ask(task, action, host="", taken=()):
    return requests.ask(task, action, host, taken)[0]


def approve(task, request):
    return requests.decide(task, request.id, requests.APPROVED, "", "admin")


def test_a_decision_is_for_one_action_until_it_has_been_read(task):
    first = ask(task, "deploy")
    assert ask(task, "deploy") is first
    approve(task, first)
    assert ask(task, "deploy ").state == ask(task, "Deploy").state == requests.PENDING
    assert ask(task, "deploy").state == requests.APPROVED
    requests.mark_used(task, first.id)
    assert ask(task, "deploy").state == requests.PENDING


def test_a_decision_on_its_way_is_not_given_twice(task):
    first = approve(task, ask(task, "deploy"))
    assert ask(task, "deploy", taken=[first.id]).state == requests.PENDING


def test_an_agent_cannot_open_a_gateway_by_using_its_words(task):
    approve(task, ask(task, "connect to prod.test"))
    assert ask(task, "connect to prod.test", "prod.test").state == requests.PENDING


def test_a_decision_names_its_request_and_is_final(task):
    first, second = ask(task, "one"), ask(task, "two")
    assert task.resource.status.pending_approval.id == first.id
    for id, error in (("", InvalidArgument), ("other", NotFound)):
        with pytest.raises(error):
            requests.decide(task, id, requests.APPROVED, "", "admin")
    requests.decide(task, first.id, requests.DENIED, "no", "ann")
    with pytest.raises(AlreadyExists, match="denied by ann"):
        approve(task, first)
    assert task.resource.status.pending_approval.id == second.id


def test_a_request_waits_only_while_an_attempt_asks_and_a_rerun_starts_afresh(task):
    first, host = ask(task, "deploy"), approve(task, ask(task, "connect", "prod.test"))
    task.progress.files_version += 1
    assert requests.pending(task) == []
    assert ask(task, "deploy") is first and requests.pending(task) == [first]
    assert ask(task, "connect", "prod.test") is host
    status.set_phase(task.resource.status, status.FAILED, "CommandFailed")
    with pytest.raises(NotFound):
        approve(task, first)
    edits.rerun(task)
    assert ask(task, "connect", "prod.test").state == requests.PENDING


def test_a_record_stays_small(task):
    for number in range(100):
        requests.mark_used(task, approve(task, ask(task, str(number))).id)
    for number in range(requests.MAX_PENDING):
        ask(task, str(number))
    with pytest.raises(NoCapacity):
        ask(task, "one more")
    assert len(task.intent.approvals) == requests.MAX_USED + requests.MAX_PENDING
