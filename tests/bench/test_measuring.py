"""The parts of the traffic, capacity and eviction benchmarks that need no cluster."""

import json
from unittest.mock import Mock

import pytest

from bench import agent_load, evictions
from bench.agent_load import Plan, Point
from bench.callers import CounterState
from bench.locust.programs import WrongState
from bench.traces import TRACES, Use


def answer(count, secret="s"):
    return json.dumps({"secret": secret, "count": count, "journal": "x" * count}).encode()


@pytest.mark.parametrize(
    "wrong", [answer(2), answer(5), answer(3, "other"), answer(3).replace(b"xxx", b"xx")]
)
def test_a_counter_may_answer_out_of_order_but_never_lose_or_repeat_a_request(wrong):
    counter = CounterState("counter", sent=4)
    counter.check(answer(2), 0)
    counter.check(answer(1), 0)
    with pytest.raises(WrongState):
        counter.check(wrong, 2)


def test_a_replay_charges_a_save_only_for_a_dirty_victim_and_a_restore_only_for_a_return():
    trace = [Use(0, 0), Use(1, 1), Use(100, 0)]
    cost = evictions.replay(evictions.LeastRecentlyUsed(), trace, [10, 10], 10)
    assert cost == pytest.approx(evictions.save_cost(10) + evictions.restore_cost(10))


@pytest.mark.parametrize("kind", TRACES)
def test_the_policy_costs_less_than_least_recently_used(kind):
    ours, lru, _ = map(sum, zip(*evictions.costs(kind, seed=1, uses=3000), strict=True))
    assert ours < lru


@pytest.mark.parametrize(
    ("carries", "tried"), [(20, [8, 12, 18, 27]), (99, [8, 12, 18, 27, 30]), (5, [4, 8])]
)
def test_the_search_for_capacity_stops_at_the_first_point_that_fails(monkeypatch, carries, tried):
    def measure(agents, *_):
        assert all(agent.step.call_count == 1 for agent in agents)
        return Point(len(agents), 100, 0.2, 0.4 if len(agents) <= carries else 0.5, 0, 0, 0)

    monkeypatch.setattr(agent_load, "measure", measure)
    plan, alone = Plan([0.99], 1, 0, 2, 30), Point(1, 100, 0.2, 0.2, 0, 0, 0)
    (points,) = agent_load.search(lambda n: [Mock() for _ in range(n)], plan, alone, 0.2, 8, most=30).points
    assert [point.agents for point in points] == tried
