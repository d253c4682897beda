from types import SimpleNamespace

import pytest

from scheduler import WorkerInfo, WorkerView
from substrate.cluster.idle_nodes import PAUSE_SECONDS, IdleNodes

TIMEOUT = 100


def worker(node, residents=0, awake=0, offers=(), draining=False):
    info = WorkerInfo(
        id=node,
        name=f"worker-{node}-0",
        node=node,
        pid=1,
        address="",
        slots=4,
        max_residents=10,
        memory=100,
        offers=frozenset(offers),
    )
    return WorkerView(info, [], draining, residents, True, resident_count=residents, frozen=residents - awake)


def observe(idle, now, workers, *, count=3, connected=(), **load):
    calm = dict.fromkeys(("queue_depth", "oldest_wait", "memory_used", "residents", "slots_used"), 0)
    return idle.observe(now, SimpleNamespace(**calm | load), workers, count, ["a", "b"], connected)


def test_the_emptiest_node_goes_first_and_one_at_a_time_down_to_the_floor():
    workers = [worker("head"), worker("a", 2), worker("b", 1)]
    for floor, in_the_end in ((1, {"a", "b"}), (2, {"b"})):
        idle = IdleNodes(TIMEOUT, floor)
        assert not observe(idle, 0, workers) and not observe(idle, TIMEOUT - 1, workers)
        assert observe(idle, TIMEOUT, workers) == observe(idle, TIMEOUT + 1, workers[:2]) == {"b"}
        assert observe(idle, TIMEOUT + PAUSE_SECONDS, workers[:2]) == in_the_end


def test_a_node_stays_while_its_proxy_holds_a_connection():
    idle, workers = IdleNodes(TIMEOUT, 1), [worker("head"), worker("a")]
    assert not any(observe(idle, now, workers, connected={"worker-a-"}) for now in (0, TIMEOUT))
    assert observe(idle, TIMEOUT + 1, workers) == {"a"}


@pytest.mark.parametrize("load", [{"memory_used": 51}, {"residents": 6}, {"slots_used": 3}])
def test_a_moment_of_load_starts_the_wait_again(load):
    idle, workers = IdleNodes(TIMEOUT, 1), [worker("head"), worker("a")]
    for now in range(0, 10 * TIMEOUT, 10):
        assert not observe(idle, now, workers, **(load if now % TIMEOUT == 0 else {}))


@pytest.mark.parametrize("needed", [worker("a", 1, awake=1), worker("a", offers=["cpu:rare"])])
def test_a_node_stays_while_it_runs_an_actor_or_offers_what_no_other_does(needed):
    idle = IdleNodes(TIMEOUT, 1)
    assert not any(observe(idle, now, [worker("head"), needed]) for now in (0, 10 * TIMEOUT))


@pytest.mark.parametrize("need", [{"queue_depth": 1, "oldest_wait": 2}, {"count": 2}])
def test_a_queue_or_a_lost_node_takes_a_released_one_back_for_a_whole_timeout(need):
    idle, workers = IdleNodes(TIMEOUT, 2), [worker("head"), worker("a")]
    assert not observe(idle, 0, workers) and observe(idle, TIMEOUT, workers) == {"a"}
    assert not observe(idle, 2 * TIMEOUT, workers[:1], **need)
    assert not any(observe(idle, now, workers) for now in (2 * TIMEOUT + 1, 3 * TIMEOUT))
