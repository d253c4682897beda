import random

import pytest

from substrate.worker.spare_demand import MAX_SPARES, REMEMBERED_SECONDS, SpareDemand


def burst(demand, kind, count, at, size=1):
    for _ in range(count):
        demand.record(kind, size, at)


def test_spares_follow_demand_that_comes_back_and_go_when_it_stops():
    demand = SpareDemand("usual", 1)
    burst(demand, "fork", 9, at=0)
    assert demand.plan(100, 1) == {"usual": 1}
    burst(demand, "fork", 5, at=10)
    assert demand.plan(100, 11) == {"usual": 1, "fork": 5}
    assert demand.plan(100, 11 + REMEMBERED_SECONDS) == {"usual": 1}


def test_a_kind_that_was_forgotten_is_wanted_only_once_it_is_started_again():
    demand = SpareDemand("usual", 1)
    demand.forget("usual")
    assert not demand.plan(100, 0)
    burst(demand, "usual", 1, at=0)
    assert demand.plan(100, 0) == {"usual": 1}


@pytest.mark.parametrize("seed", range(20))
def test_the_plan_stays_within_its_memory_and_no_kind_crowds_out_a_smaller_one(seed):
    rng, demand = random.Random(seed), SpareDemand(0, 1)
    sizes = [1, *(rng.randint(1, 30) for _ in range(rng.randint(1, 8)))]
    for at in (0, 10):
        for kind, size in enumerate(sizes):
            burst(demand, kind, rng.randint(1, 20), at, size)
    plan = demand.plan(memory := rng.randrange(200), 11)
    assert sum(sizes[kind] * count for kind, count in plan.items()) <= memory and plan.total() <= MAX_SPARES
    for kind, size in enumerate(sizes):
        assert plan[kind] or all(count == 1 or sizes[other] < size for other, count in plan.items())
