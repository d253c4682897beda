"""The order in which a worker's residents are evicted."""

import random

import pytest

from scheduler.placement.eviction import EvictionOrder, History

MIB = 1 << 20


def add(order, name, uses, *, atespace="a", size=64 * MIB, **options):
    history = History()
    order.add(name, history, atespace=atespace, size=size, **options)
    for at in uses:
        order.use(name, at)
    return history


def names(order, now, evictable=lambda _: True):
    return [name for _, name in order.victims(now, evictable)]


def test_an_actor_that_is_used_often_outlasts_one_that_was_used_more_recently():
    order = EvictionOrder()
    add(order, "often", range(0, 100, 2))
    add(order, "seldom", [0, 50, 100])
    assert names(order, 101) == ["seldom", "often"]


def test_an_actor_that_was_popular_once_leaves_in_the_end():
    order = EvictionOrder()
    add(order, "once", range(100))
    add(order, "seldom", range(0, 1000, 50))
    assert names(order, 1000) == ["once", "seldom"]


def test_an_actor_that_nobody_has_used_leaves_first():
    order = EvictionOrder()
    add(order, "used", [0])
    add(order, "unused", [])
    assert names(order, 1000) == ["unused", "used"]


def test_large_and_clean_actors_leave_before_small_and_dirty_ones():
    order = EvictionOrder()
    for name in ("plain", "large", "clean"):
        add(order, name, [0, 10])
    order.update("large", size=1024 * MIB)
    assert names(order, 11)[0] == "large"
    order.remove("large")
    order.update("clean", clean=True)
    assert names(order, 11) == ["clean", "plain"]


def test_the_frames_of_one_request_are_one_use():
    order = EvictionOrder()
    add(order, "one frame", [0.3, 20.3])
    add(order, "many frames", [start + frame / 1000 for start in (0, 20) for frame in range(301)])
    (first, _), (second, _) = order.victims(21)
    assert first == pytest.approx(second, rel=0.02)
    slow = add(order, "slow reply", [0])
    order.use("slow reply", 5, continued=True)
    assert (slow.gaps, slow.used_at) == (0, 5)


def test_calls_that_never_pause_keep_an_actor_that_was_seldom_used():
    order = EvictionOrder()
    add(order, "unpausing", [0, 30, *(60 + call / 10 for call in range(400))])
    add(order, "other", range(0, 101, 5))
    assert names(order, 100) == ["other", "unpausing"]


def test_an_agent_leaves_first_while_much_of_its_wait_remains():
    order = EvictionOrder()
    add(order, "agent", range(11))
    add(order, "server", [0, 10])
    order.expect_idle("agent", 50)
    assert names(order, 11) == ["agent", "server"]
    assert names(order, 49) == ["server", "agent"]
    order.expect_idle("agent", None)
    assert names(order, 11) == ["server", "agent"]
    order.expect_idle("agent", 50)
    order.use("agent", 11)
    assert names(order, 12) == ["server", "agent"]


def test_a_history_carries_over_to_another_worker():
    here, there = EvictionOrder(), EvictionOrder()
    history = add(here, "actor", [0, 7, 20])
    there.add("actor", history, atespace="a", size=64 * MIB)
    assert list(here.victims(21)) == list(there.victims(21))


def test_priority_counts_only_within_an_atespace():
    order = EvictionOrder()
    add(order, "cold", [0], priority=9)
    add(order, "hot", range(100))
    add(order, "neighbour", [80], atespace="b", priority=-9)
    assert names(order, 100) == ["hot", "neighbour", "cold"]
    assert names(order, 100, lambda name: name != "hot") == ["cold", "neighbour"]


def test_the_first_victim_is_found_without_looking_at_the_others():
    order, asked = EvictionOrder(), []
    for name in range(2000):
        add(order, name, [name], priority=name % 2)
    next(order.victims(3000, lambda name: asked.append(name) or True))
    assert len(asked) <= 2


@pytest.mark.parametrize("seed", range(10))
def test_any_changes_leave_a_complete_order_in_which_priorities_cost_no_other_atespace(seed):
    rng, now = random.Random(seed), 0.0
    order, plain, residents = EvictionOrder(), EvictionOrder(), {}  # `plain` is told of no priority.
    for step in range(600):
        now += rng.expovariate(1)
        name = rng.randrange(60)
        size, priority = rng.randrange(1, 2000 * MIB), rng.randrange(3)
        if name not in residents:
            residents[name] = {"atespace": rng.choice("abc"), "size": size, "priority": priority}
            order.add(name, History(), **residents[name])
            plain.add(name, History(), **residents[name] | {"priority": 0})
        elif (kind := rng.random()) < 0.1:
            del residents[name]
            order.remove(name), plain.remove(name)
        elif kind < 0.3:
            residents[name] |= {"size": size, "priority": priority}
            order.update(name, size=size, clean=kind < 0.2, priority=priority)
            plain.update(name, size=size, clean=kind < 0.2)
        elif kind < 0.4:
            order.expect_idle(name, now + kind * 200), plain.expect_idle(name, now + kind * 200)
        else:
            order.use(name, now), plain.use(name, now)
        if step % 50:
            continue
        free = {name for name in residents if rng.random() < 0.8}
        scores = [score for score, _ in order.victims(now, free.__contains__)]
        victims, without = names(order, now, free.__contains__), names(plain, now, free.__contains__)
        assert sorted(victims) == sorted(free) and scores == sorted(scores) and len(order) == len(residents)
        for atespace in "abc":
            priorities = [residents[n]["priority"] for n in victims if residents[n]["atespace"] == atespace]
            assert priorities == sorted(priorities)
            # Before an atespace gives up anything, the others have freed as much as without priorities.
            assert freed_before(atespace, victims, residents) >= freed_before(atespace, without, residents)


def freed_before(atespace, victims, residents):
    freed = 0
    for name in victims:
        if residents[name]["atespace"] == atespace:
            break
        freed += residents[name]["size"]
    return freed


def test_part_of_a_loop_that_does_not_fit_stays_resident():
    order, histories, hits = EvictionOrder(), [History() for _ in range(20)], 0
    for step in range(400):
        name = step % 20
        hits += name in order
        if name not in order:
            if len(order) == 10:
                order.remove(names(order, step)[0])
            order.add(name, histories[name], atespace="a", size=64 * MIB)
        order.use(name, step)
    assert hits > 140  # The best is about 180, and least recently used has none.
