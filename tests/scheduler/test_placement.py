"""Placement by memory: starts in flight, pressure, the reserve, priorities, and the cost of a decision."""

import asyncio
import sys
from contextlib import AsyncExitStack
from random import Random

import pytest

from scheduler import NoWorkerFits, State, Timeout
from scheduler.placement.queue import FairQueue
from scheduler.placement.ranking import Ranking
from tests.scheduler.fakes import clock
from tests.scheduler.fakes.clock import now, virtual_time
from tests.scheduler.fakes.rescan import miscounts
from tests.scheduler.fakes.world import MIB, World, cluster


async def with_room_for(*counts, slots=4, **policy):
    """A world with workers whose memory holds these many actors."""
    world = World(**policy)
    for number, count in enumerate(counts):
        world.add_worker(f"w{number}", 4096, memory=count * world.sandbox_memory, slots=slots)
    return world, await world.lead()


async def used(world, count, prefix="a", **fields):
    ids = [await world.create(f"{prefix}{number}", **fields) for number in range(count)]
    for id in ids:
        await world.write(id, 1)
    return ids


def parked(world, ids):
    return [id for id in ids if world.state(id) is State.SUSPENDED]


@virtual_time
async def test_far_more_actors_than_slots_stay_resident_and_start_a_few_at_a_time():
    world, scheduler = await with_room_for(100, 100, slots=3)
    ids = [await world.create(f"a{number}") for number in range(150)]
    await asyncio.gather(*(world.write(id) for id in ids))
    assert (parked(world, ids), world.happened("suspended")) == ([], [])
    assert [worker.most_starting for worker in world.workers.values()] == [3, 3]
    assert all(60 < view.resident_count < 90 for view in scheduler.workers())


@virtual_time
async def test_a_slow_start_makes_way_for_the_next():
    world, scheduler = await with_room_for(10, slots=1)
    slow, next_one = await world.create("slow"), await world.create("next")
    world.start_seconds = 1000
    world.spawn(scheduler.resume(slow, timeout=2000))
    await asyncio.sleep(1)
    world.start_seconds = 0.05
    with pytest.raises(Timeout, match="a few at a time"):
        await world.write(next_one, timeout=1)
    await world.write(next_one, timeout=world.policy.slow_after)
    assert world.state(slow) is State.RESUMING


@virtual_time
async def test_a_slow_eviction_makes_way_for_the_next():
    world, _ = await with_room_for(2, slots=1)
    slow, _ = await used(world, 2)
    await world.sandbox(slow).lock.acquire()
    waits = [world.spawn(world.write(await world.create(name))) for name in "xy"]
    await asyncio.wait(waits, timeout=world.policy.slow_after + 1, return_when=asyncio.FIRST_COMPLETED)
    assert waits[0].done() and world.state(slow) is State.SUSPENDING


@virtual_time
async def test_nobody_is_evicted_while_another_worker_has_free_memory():
    world, scheduler = await with_room_for(4, 40, slots=1)
    settled = [await world.create(f"s{number}") for number in range(4)]
    for id in settled:
        await scheduler.resume(id, worker="w0")
    ids = [await world.create(f"a{number}") for number in range(30)]
    await asyncio.gather(*(world.write(id) for id in ids))
    assert parked(world, settled + ids) == []


@virtual_time
async def test_a_worker_of_the_first_release_holds_one_actor_for_each_slot():
    world = World()
    world.add_worker("old", max_residents=0, slots=2)
    await world.lead()
    assert len(parked(world, await used(world, 5))) == 3


@virtual_time
async def test_pressure_on_the_node_evicts_and_delays_but_refuses_nobody():
    world, scheduler = await with_room_for(10)
    (worker,), ids = world.workers.values(), await used(world, 10)
    worker.memory = 40 * MIB
    await asyncio.sleep(1)
    assert (len(parked(world, ids)), scheduler.stats().memory) == (6, 40 * MIB)
    large = await world.create("large", memory=80 * MIB)
    with pytest.raises(Timeout, match=r"other programs need the node's memory.*40 MiB"):
        await world.write(large, timeout=2)
    assert len(parked(world, ids)) == 6
    with pytest.raises(NoWorkerFits, match="the largest has 100 MiB"):
        await world.write(await world.create("huge", memory=101 * MIB))
    waiting = world.spawn(world.write(large, 1))
    worker.memory = worker.info.memory
    assert await waiting == (1,)


@virtual_time
async def test_a_reserve_is_freed_from_idle_actors_so_that_a_wake_waits_for_no_save():
    world, _ = await with_room_for(40)
    ids = await used(world, 40)
    assert parked(world, ids) == []
    await asyncio.sleep(10)
    assert len(parked(world, ids)) == 2
    world.save_seconds = 30
    await world.write(await world.create("new"), timeout=1)


@virtual_time
async def test_no_reserve_is_taken_from_a_few_actors_or_from_ones_in_use():
    world, _ = await with_room_for(8)
    ids = await used(world, 8)
    await asyncio.sleep(100)
    assert parked(world, ids) == []

    world, _ = await with_room_for(40)
    ids = await used(world, 40)
    for _ in range(10):
        await asyncio.gather(*(world.write(id) for id in ids))
        await asyncio.sleep(2)
    assert not world.happened("suspended")


@virtual_time
async def test_with_room_for_few_the_next_victim_is_saved_ahead_so_that_a_wake_waits_for_no_save():
    world, _ = await with_room_for(4)
    ids = await used(world, 5)
    await asyncio.sleep(5)
    assert len(parked(world, ids)) == 1 and len(world.saves) == 2
    world.save_seconds = 30
    await world.write(await world.create("new"), timeout=1)
    assert len(parked(world, ids)) == 2


@virtual_time
async def test_timer_wakes_and_the_reserve_do_not_take_turns():
    world, scheduler = await with_room_for(40, checkpoint_every=5)
    servers, sleepers = await used(world, 4), await used(world, 36, "s", spec=b"sleeper")
    await asyncio.sleep(15)
    assert (len(parked(world, servers)), parked(world, sleepers)) == (2, [])

    await scheduler.suspend(sleepers[0], explicit=False)
    await world.until(sleepers[0], State.RUNNING, within=35)
    starts = world.calls["start"]
    await asyncio.sleep(70)
    assert world.calls["start"] == starts


@virtual_time
async def test_timer_wakes_fill_free_memory_up_to_the_reserve():
    world, scheduler = await with_room_for(40)
    sleepers = await used(world, 45, "s", spec=b"sleeper")
    for id in [id for id in sleepers if world.sandbox(id)][:5]:
        await scheduler.delete(id)
    await asyncio.sleep(5)
    assert scheduler.stats().residents == 38


@virtual_time
async def test_a_clean_actor_leaves_before_a_dirty_one_and_costs_no_save():
    world, scheduler = await with_room_for(2)
    dirty, clean = await used(world, 2)
    await scheduler.checkpoint(clean, keep=False)
    await asyncio.sleep(3)
    await world.write(await world.create("new"))
    assert (parked(world, [dirty, clean]), len(world.saves)) == ([clean], 1)
    assert await world.write(clean) == (1,)


@pytest.mark.parametrize("taken_back", [False, True])
@virtual_time
async def test_an_actor_that_waits_for_a_model_leaves_first(taken_back):
    world, scheduler = await with_room_for(2)
    (old,) = await used(world, 1)
    await asyncio.sleep(2)
    (agent,) = await used(world, 1, "agent")
    scheduler.expect_idle(agent, 40)
    if taken_back:
        scheduler.expect_idle(agent, 0)
    await world.write(await world.create("new"))
    assert parked(world, [old, agent]) == [old if taken_back else agent]


@virtual_time
async def test_a_higher_priority_leaves_last_but_only_within_its_atespace():
    world, scheduler = await with_room_for(3)
    (high,), (low,) = await used(world, 1, "high"), await used(world, 1, "low")
    await scheduler.update(high, priority=5)
    await asyncio.sleep(3)
    (other,) = await used(world, 1, atespace="other", priority=-9)
    await used(world, 1, "x", atespace="third")
    assert parked(world, [high, low, other]) == [low]
    await used(world, 1, "y", atespace="third")
    assert parked(world, [high, low, other]) == [high, low]


@virtual_time
async def test_a_higher_priority_is_woken_first_but_delays_no_other_atespace():
    world, scheduler = await cluster(1)
    blocker = await world.create("blocker")
    priorities = {"a-low": 0, "a-raised": 0, "a-high": 9, "b-first": -5, "b-second": -5}
    ids = {name: await world.create(name, atespace=name[0], priority=p) for name, p in priorities.items()}
    async with scheduler.acquire(blocker):
        waits = []
        for id in ids.values():
            waits.append(world.spawn(world.write(id)))
            await asyncio.sleep(0.05)
        await scheduler.update(ids["a-raised"], priority=5)
    await asyncio.gather(*waits)
    order = [launch.name for _, launch in world.launches[1:]]
    assert order == ["a-high", "b-first", "a-raised", "b-second", "a-low"]


@virtual_time
async def test_a_priority_is_kept_by_forks_and_changed_by_a_reboot():
    world, scheduler = await cluster(1)
    id = await world.create("a", priority=3)
    (child,) = await scheduler.fork(id, ["child"])
    await scheduler.reboot(id, b"new")
    kept = world.records.actors[id].priority
    await scheduler.reboot(id, b"new", priority=0)
    assert (child.priority, kept, world.records.actors[id].priority) == (3, 3, 0)


@virtual_time
async def test_views_follow_the_workers_reports():
    world, scheduler = await with_room_for(10)
    saved, unsaved = await used(world, 2)
    world.sandbox(unsaved).memory = 25 * MIB
    await scheduler.checkpoint(saved, keep=False)
    await asyncio.sleep(3)
    stats, (view,) = scheduler.stats(), scheduler.workers()
    assert (stats.residents, stats.frozen, stats.clean, stats.slots_used) == (2, 2, 1, 0)
    assert (stats.memory_used, view.memory_used, scheduler.usage(unsaved).memory) == (
        35 * MIB,
        35 * MIB,
        25 * MIB,
    )
    assert [(each.id, each.frozen, each.clean) for each in view.residents] == [
        (saved, True, True),
        (unsaved, True, False),
    ]
    assert 2.5 < stats.oldest_unsaved == view.oldest_unsaved < 3.5
    assert len(world.happened("frozen")) == 2
    await world.write(unsaved)
    assert (scheduler.stats().frozen, scheduler.stats().slots_used) == (1, 1)


@virtual_time
async def test_a_new_leader_asks_each_worker_once_and_reads_records_together():
    world, old = await with_room_for(100)
    await used(world, 50)
    others = [await world.create(f"b{number}") for number in range(50)]
    await old.stop()
    world.calls.clear()
    scheduler = await world.lead()
    assert (world.calls["residents"], scheduler.stats().residents) == (1, 50)
    world.connection.calls.clear()
    await asyncio.gather(*map(scheduler.get_by_id, others))
    assert world.connection.calls["load"] == 1


@pytest.mark.parametrize("seed", range(4))
@virtual_time
async def test_the_running_sums_and_indexes_equal_a_rescan(seed):
    random = Random(seed)
    world, scheduler = await with_room_for(24, 3, 6, idle_timeout=6, checkpoint_every=4, reserve_after=1)
    specs = random.choices([b"server", b"sleeper", b"unsavable", b"broken"], [20, 3, 1, 1], k=45)
    ids = [await world.create(f"a{n}", spec, random.choice("ab")) for n, spec in enumerate(specs)]

    async def hold(id):
        async with scheduler.acquire(id, timeout=3):
            await asyncio.sleep(random.choice([0, 0.1, 7]))

    async def disturb(id):
        worker = random.choice(list(world.workers.values()))
        worker.memory = min(worker.info.memory, random.choice([20, 500, 500]) * MIB)
        scheduler.expect_idle(id, random.choice([0, 5]))
        if box := world.sandbox(id):
            box.memory, box.busy_until = random.choice([5, 10, 30]) * MIB, now() + random.random()
            box.unsaveable = random.random() < 0.2

    async def prioritize(id):
        await scheduler.update(id, priority=random.randrange(3))

    actions = [world.write, hold, disturb, prioritize, scheduler.suspend, scheduler.checkpoint]
    tasks = []
    for step in range(400):
        (action,) = random.choices(actions, [12, 3, 3, 1, 1, 1])
        tasks.append(world.spawn(action(ids[int(len(ids) * random.random() ** 1.5)])))
        await asyncio.sleep(random.choice([0.001, 0.02, 0.2]))
        if step == 300:
            scheduler.worker_lost(random.choice(list(world.workers)))
        assert miscounts(scheduler) == [], f"at step {step}"
    await asyncio.gather(*tasks, return_exceptions=True)
    assert {"evicted", "memory"} <= {event.detail for event in world.happened("suspended")}


def calls_for_placements(workers, each):
    """How many of the scheduler's functions are called for 20 placements that evict, and for statistics."""
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        calls += event == "call" and frame.f_globals["__name__"].startswith("scheduler.")

    async def place():
        # The polls are so rare that nothing periodic is counted.
        world, scheduler = await with_room_for(*[each] * workers, slots=1000, poll_every=60)
        world.start_seconds = world.save_seconds = 0
        ids = [await world.create(f"a{number}") for number in range(workers * each + 40)]
        await asyncio.gather(*map(scheduler.resume, ids[40:]))
        await asyncio.sleep(6)
        for number, id in enumerate(ids[:40]):
            sys.setprofile(count if number >= 20 else None)
            await scheduler.resume(id)
            scheduler.stats()
        sys.setprofile(None)
        assert len(world.happened("suspended")) >= 40

    try:
        clock.run(place())
    finally:
        sys.setprofile(None)
    return calls


def test_the_work_for_a_placement_grows_with_neither_residents_nor_workers():
    small = calls_for_placements(2, 16)
    assert calls_for_placements(2, 300) < 1.3 * small
    assert calls_for_placements(40, 16) < 1.3 * small


@pytest.mark.parametrize("seed", range(5))
def test_a_ranking_equals_a_sort(seed):
    random, keys = Random(seed), {}
    ranking = Ranking(keys.__getitem__)
    for _ in range(500):
        item = random.randrange(20)
        if random.random() < 0.2:
            keys.pop(item, None)
            ranking.remove(item)
        else:
            keys[item] = random.choice([None, (random.randrange(5),)])
            ranking.update(item)
        if random.random() < 0.3:
            assert [keys[each] for each in ranking] == sorted(filter(None, keys.values()), reverse=True)


class Waiting:
    def __init__(self, atespace, priority):
        self.atespace, self.priority, self.bounded, self.timer_wake = atespace, priority, True, False


@pytest.mark.parametrize("seed", range(5))
def test_priorities_never_change_which_atespace_is_served_next(seed):
    random, plain, ranked = Random(seed), FairQueue(30), FairQueue(30)
    for _ in range(300):
        if ranked and random.random() < 0.4:
            for queue in (plain, ranked):
                queue.serve(next(iter(queue)))
        else:
            atespace = random.choice("aaabc")
            plain.add(Waiting(atespace, 0))
            ranked.add(Waiting(atespace, random.randint(-9, 9)))
        assert [item.atespace for item in ranked] == [item.atespace for item in plain]
        priorities = [item.priority for item in ranked if item.atespace == "a"]
        assert priorities == sorted(priorities, reverse=True)


@virtual_time
async def test_an_actor_that_no_longer_fits_holds_up_no_other_timer_wake():
    world = World(timer_wake_interval=5.0)
    worker = world.add_worker("w", 4096, memory=100 * MIB, slots=4)
    scheduler = await world.lead()

    async def park_sleeper(name, size):
        world.sandbox_memory = size
        await world.write(sleeper := await world.create(name, b"sleeper"), 1)
        world.sandbox_memory = 10 * MIB
        await world.write(pusher := await world.create(f"{name}-pusher", memory=85 * MIB))
        worker.memory = 90 * MIB
        await asyncio.sleep(1)
        await scheduler.delete(pusher)
        return sleeper

    await park_sleeper("large", 95 * MIB)
    await asyncio.sleep(8)
    small = await park_sleeper("small", 10 * MIB)
    await asyncio.sleep(20)
    assert world.state(small) is State.RUNNING


@virtual_time
async def test_a_large_actor_that_long_calls_keep_out_does_not_empty_the_worker():
    world = World()
    world.add_worker("w", 4096, memory=400 * MIB, slots=4)
    scheduler = await world.lead()
    idle = [await world.create(f"idle-{number}") for number in range(30)]
    for id in idle:
        await world.write(id, 1)
    await asyncio.sleep(6)
    async with AsyncExitStack() as calls:
        for number in range(3):
            await calls.enter_async_context(scheduler.acquire(await world.create(f"busy-{number}")))
        with pytest.raises(Timeout):
            await world.write(await world.create("large", memory=380 * MIB), timeout=15)
    assert all(world.state(id) is State.RUNNING for id in idle)


@virtual_time
async def test_the_leader_times_the_periodic_saves_of_a_worker_of_the_first_release():
    world = World()
    worker = world.add_worker("w", max_residents=0, slots=2)
    worker.unsaved.interval = 1e9
    scheduler = await world.lead()
    await world.write(id := await world.create("a"), 1)
    await asyncio.sleep(62)
    assert (await scheduler.get_by_id(id)).generation == 1


@virtual_time
async def test_a_worker_of_the_first_release_takes_actors_only_when_no_other_has_room():
    world = World()
    world.add_worker("old", 0, memory=4096 * MIB, slots=4)
    world.add_worker("new", 2, offers=["peer-links"])
    scheduler = await world.lead()
    ids = await used(world, 1)
    await scheduler.resume(ids[0], worker="old")
    await scheduler.suspend(ids[0])
    ids += [await world.create(name) for name in "bc"]
    assert [(await scheduler.resume(id)).worker.name for id in ids] == ["new", "new", "old"]
