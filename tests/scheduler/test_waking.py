"""Wakes, packing, eviction and the queue, on virtual time."""

import asyncio
import itertools

import pytest

from scheduler import Invalid, NoCapacity, NotFound, NoWorkerFits, StartFailed, State, Timeout
from tests.scheduler.fakes.clock import now, virtual_time
from tests.scheduler.fakes.worker import FakeWorker
from tests.scheduler.fakes.world import MIB, World, cluster


async def tier_of(scheduler, id):
    async with scheduler.acquire(id) as grant:
        return grant.tier


@virtual_time
async def test_many_requests_cause_one_start_and_all_learn_its_tier():
    world, scheduler = await cluster(2)
    id = await world.create("a")
    assert await asyncio.gather(*(tier_of(scheduler, id) for _ in range(100))) == ["new"] * 100
    assert world.calls["start"] == 1


@virtual_time
async def test_an_idle_actor_descends_the_tiers():
    world, scheduler = await cluster(2, idle_timeout=10)
    id = await world.create("a")
    await world.write(id, 1)
    assert await tier_of(scheduler, id) == "running"
    await asyncio.sleep(2)
    assert world.sandbox(id).frozen
    assert await tier_of(scheduler, id) == "frozen"
    await world.until(id, State.SUSPENDED, within=11)
    assert await tier_of(scheduler, id) == "cached"


@virtual_time
async def test_reaching_a_running_actor_does_no_io():
    world, scheduler = await cluster(2)
    id = await world.create("a")
    await world.write(id, 1)
    began = now()
    assert await tier_of(scheduler, await scheduler.lookup("default", "a")) == "running"
    assert now() == began


@virtual_time
async def test_250_actors_share_room_for_8_and_the_leader_forgets_the_rest():
    world, scheduler = await cluster(4, 4, recent_actors=10)
    ids = [await world.create(f"a{n}") for n in range(250)]
    for round in (1, 2):
        histories = await asyncio.gather(*(world.write(id, id) for id in ids))
        assert histories == [(id,) * round for id in ids]
    assert world.calls["start"] <= 500
    assert world.calls["save"] == world.calls["start"] - 8
    assert scheduler.stats().actors_in_memory <= 18
    assert scheduler.stats().states[State.SUSPENDED] == 242
    assert not world.violations


@virtual_time
async def test_the_least_recently_wanted_idle_actor_leaves():
    world, scheduler = await cluster(3)
    pinned, old, touched, new = [await world.create(name) for name in "abcd"]
    async with scheduler.acquire(pinned):
        await world.write(touched)
        await world.write(old)
        await asyncio.sleep(0.1)
        scheduler.touch(touched)
        await world.write(new)
    assert [id for id in (pinned, old, touched, new) if world.state(id) is State.SUSPENDED] == [old]


@virtual_time
async def test_a_busy_actor_is_parked_soon_after_it_stops_working():
    world, _ = await cluster(1)
    busy, other = await world.create("a"), await world.create("b")
    await world.write(busy, 1)
    done = world.sandbox(busy).busy_until = now() + 0.1
    await world.write(other)
    assert done < world.launches[-1][0] < done + 0.2


@virtual_time
async def test_a_failed_eviction_tries_another_actor():
    world, _ = await cluster(2)
    stuck, other, new = (
        await world.create("a", b"unsavable"),
        await world.create("b"),
        await world.create("c"),
    )
    for id in (stuck, other, new):
        await world.write(id, 1)
    assert (world.state(other), await world.write(stuck)) == (State.SUSPENDED, (1,))
    assert len(world.happened("suspend-failed")) == 1


@virtual_time
async def test_the_last_node_is_preferred_but_not_waited_for():
    world, scheduler = await cluster(1, 3)
    id, other = await world.create("a"), await world.create("b")
    await scheduler.resume(id, worker="w0")
    await scheduler.suspend(id)
    assert (await scheduler.resume(id)).worker.name == "w0"
    await scheduler.suspend(id)
    await scheduler.resume(other, worker="w0")
    assert (await scheduler.resume(id)).worker.name == "w1"
    assert world.state(other) is State.RUNNING


@virtual_time
async def test_resume_moves_a_running_actor_with_its_state():
    world, scheduler = await cluster(1, 1)
    id = await world.create("a")
    for n in range(4):
        grant = await scheduler.resume(id, worker=f"w{n % 2}")
        assert (grant.worker.name, grant.incarnation) == (f"w{n % 2}", 1)
        assert await world.write(id, n) == tuple(range(n + 1))
    with pytest.raises(NotFound, match="worker w9"):
        await scheduler.resume(id, worker="w9")


@virtual_time
async def test_a_timer_wake_does_not_pull_a_moving_actor_back(monkeypatch):
    world, scheduler = await cluster(2, 2)
    release = FakeWorker.release

    async def slow_release(*args):
        await asyncio.sleep(1)  # The actor is Suspended meanwhile, and due a timer wake.
        await release(*args)

    monkeypatch.setattr(FakeWorker, "release", slow_release)
    id = await world.create("a", b"sleeper")
    for name in ("w0", "w1", "w0"):
        assert (await scheduler.resume(id, worker=name, timeout=5)).worker.name == name


@virtual_time
async def test_memory_limits_packing_and_growth_evicts():
    world = World()
    world.add_worker("w", max_residents=8, memory=25 * MIB)
    scheduler = await world.lead()
    first, second, third = [await world.create(name) for name in "abc"]
    for id in (first, second, third):
        await world.write(id)
    assert world.state(first) is State.SUSPENDED
    async with scheduler.acquire(third) as grant:
        world.sandbox(third).memory = 40 * MIB
        scheduler.report_memory(grant.activation_id, 40 * MIB)
        await world.until(second, State.SUSPENDED, within=1)
    await scheduler.suspend(third)
    assert await tier_of(scheduler, third) == "cached", "outgrowing every worker must not strand it"
    with pytest.raises(NoWorkerFits, match="100 MiB and the largest has 25 MiB"):
        await scheduler.resume(await world.create("huge", memory=100 * MIB))


@virtual_time
async def test_ram_that_no_worker_can_restore_is_named_and_a_boot_works():
    world, scheduler = await cluster(1)
    world.ram_needs = frozenset({"runsc-old"})
    id = await world.create("a")
    await world.write(id, 1)
    await scheduler.suspend(id)
    with pytest.raises(NoWorkerFits, match=r"needs runsc-old.*boot"):
        await scheduler.resume(id)
    assert (await scheduler.resume(id, boot=True)).incarnation == 2
    assert world.sandbox(id).launch.boot


@virtual_time
async def test_a_failed_start_keeps_its_code_and_is_no_rollback():
    world, scheduler = await cluster(1)
    id = await world.create("a", b"broken")
    with pytest.raises(StartFailed, match="no such command") as failure:
        await scheduler.resume(id)
    await asyncio.sleep(10)
    actor = await scheduler.get_by_id(id)
    assert (failure.value.code, actor.state, actor.rollbacks) == ("code-7", State.SUSPENDED, 0)
    assert (scheduler.stats().residents, world.calls["start"]) == (0, 1)


@virtual_time
async def test_a_full_queue_refuses_at_once_but_makes_room_for_another_atespace():
    world, scheduler = await cluster(1, queue_limit=6)
    blocker, has_data = await world.create("blocker"), await world.create("data", atespace="third")
    greedy = [await world.create(f"g{n}", atespace="greedy") for n in range(8)]
    modest = await world.create("m", atespace="modest")
    async with scheduler.acquire(blocker):
        waits = [asyncio.create_task(world.write(id)) for id in greedy]
        await asyncio.sleep(0.05)
        assert sum(wait.done() for wait in waits) == 2
        waits.append(asyncio.create_task(world.write(modest)))
        scheduler.wake_for_data(has_data)
        await asyncio.sleep(0.05)
        assert await tier_of(scheduler, blocker) == "running"
    results = await asyncio.gather(*waits, return_exceptions=True)
    assert [type(result) for result in results].count(NoCapacity) == 3
    assert {launch.name for _, launch in world.launches[2:4]} == {"m", "data"}


@virtual_time
async def test_a_waiter_that_gives_up_leaves_the_queue():
    world, scheduler = await cluster(1)
    blocker, id = await world.create("a"), await world.create("b")
    async with scheduler.acquire(blocker):
        with pytest.raises(Timeout, match="no worker has room"):
            await world.write(id, timeout=1)
    await asyncio.sleep(1)
    assert (scheduler.stats().queue_depth, world.state(id)) == (0, State.SUSPENDED)


@virtual_time
async def test_an_acquire_during_a_suspend_waits_and_wakes_it_again():
    world, scheduler = await cluster(1)
    id = await world.create("a")
    await world.write(id, 1)
    suspend = asyncio.create_task(scheduler.suspend(id))
    await world.until(id, State.SUSPENDING, within=1)
    assert await world.write(id, 2) == (1, 2)
    assert suspend.done()
    assert not (await scheduler.get_by_id(id)).explicitly_suspended


@virtual_time
async def test_drain_empties_a_worker_and_outlasts_the_leader():
    world, scheduler = await cluster(2, 2)
    id = await world.create("a")
    await scheduler.resume(id, worker="w0")
    await scheduler.drain("w0")
    await scheduler.stop()
    scheduler = await world.lead()
    assert [(view.draining, view.residents) for view in scheduler.workers()] == [(True, []), (False, [])]
    assert (await scheduler.resume(id)).worker.name == "w1"
    with pytest.raises(Invalid, match="drained"):
        await scheduler.resume(id, worker="w0")


@virtual_time
async def test_an_actor_in_demand_stays_while_others_come_and_go_but_starves_nobody():
    world, scheduler = await cluster(1, 3)
    busy, *others = [await world.create(f"a{n}") for n in range(12)]

    async def keep_calling(id, pause):
        while True:
            await world.write(id)
            await asyncio.sleep(pause)

    world.spawn(keep_calling(busy, 0.1))
    await asyncio.sleep(1)
    for _ in range(3):
        await asyncio.gather(*map(world.write, others))
    assert (await scheduler.get_by_id(busy)).epoch == 1

    for id in others[:2]:
        world.spawn(keep_calling(id, 0.1))
    await asyncio.sleep(3)
    await world.write(others[2], timeout=1)


@virtual_time
async def test_a_popular_actor_keeps_its_place_between_its_calls_until_they_end():
    world, scheduler = await cluster(3)
    popular, *others = [await world.create(f"a{n}") for n in range(40)]

    async def call_in_turn(ids):
        for id in itertools.cycle(ids):
            await world.write(id)
            await asyncio.sleep(0.25)

    async def wakes_in(calls):
        before = (await scheduler.get_by_id(popular)).epoch
        for _ in range(calls):
            await world.write(popular)
            await asyncio.sleep(1)
        return (await scheduler.get_by_id(popular)).epoch - before

    for lane in range(3):
        world.spawn(call_in_turn(others[lane::3]))
    assert await wakes_in(4) > 1
    assert await wakes_in(10) == 0
    await asyncio.sleep(10)
    assert await wakes_in(1) == 1


async def small_and_large(count):
    world = World()
    world.add_worker("w", max_residents=4, memory=40 * MIB)
    await world.lead()
    return (
        world,
        [await world.create(f"s{n}") for n in range(count)],
        await world.create("large", memory=40 * MIB),
    )


@pytest.mark.parametrize("seed", range(20))
@virtual_time
async def test_a_stream_of_small_actors_does_not_starve_a_large_one(seed):
    world, small, large = await small_and_large(12)
    world.random.seed(seed)

    async def keep_calling(id):
        while True:
            async with world.scheduler.acquire(id):
                await asyncio.sleep(world.random.uniform(0.2, 0.6))
            await asyncio.sleep(0.2)

    for id in small:
        world.spawn(keep_calling(id))
    await asyncio.sleep(2)
    assert await world.write(large, 1, timeout=5) == (1,)


@virtual_time
async def test_a_large_actor_behind_a_long_job_does_not_idle_the_worker():
    world, (job, small), large = await small_and_large(2)
    async with world.scheduler.acquire(job):
        waiting = asyncio.create_task(world.write(large))
        await asyncio.sleep(0.1)
        await world.write(small, timeout=6)
    await waiting
