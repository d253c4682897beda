"""Atespaces' quotas of running actors, memory, actors and storage."""

import asyncio
import sys

import pytest

from scheduler import NoCapacity, Quota, QuotaExceeded, State, Timeout
from scheduler.leader.stored_quotas import ALWAYS_KEPT
from tests.scheduler.fakes.clock import now, virtual_time, wall
from tests.scheduler.fakes.records import Connection
from tests.scheduler.fakes.world import MIB, cluster


def residents(world, atespace="default"):
    return [a.name for a in world.records.actors.values() if a.atespace == atespace and a.worker]


async def hold(world, id, seconds):
    async with world.scheduler.acquire(id, timeout=1000):
        await asyncio.sleep(seconds)


@pytest.mark.parametrize("quota", [Quota(running=2), Quota(memory=25 * MIB)])
@virtual_time
async def test_work_past_the_quota_waits_its_turn_and_others_do_not(quota):
    world, scheduler = await cluster(16)
    scheduler.set_quota("default", quota)
    ids = [await world.create(f"a{n}") for n in range(8)]
    calls = asyncio.gather(*(hold(world, id, 5) for id in ids))
    await asyncio.sleep(1)
    assert residents(world) == ["a0", "a1"]
    limit = "2 running actors, and uses 2" if quota.running else "25 MiB of memory, and uses 20 MiB"
    assert scheduler.why_waiting(ids[7]) == f'atespace "default" has a quota of {limit}, with 6 waiting'
    assert (scheduler.stats().queue_depth, scheduler.stats().waiting_for_quota) == (0, 6)
    await world.write(await world.create("other", atespace="other"), timeout=0.2)
    while not calls.done():
        assert len(residents(world)) <= 2
        await asyncio.sleep(0.01)
    await calls
    assert now() < 24
    assert [e.actor.id for e in world.happened("woke") if e.actor.id in ids] == ids
    assert {event.detail for event in world.happened("suspended")} == {"quota"}


@virtual_time
async def test_priority_decides_who_enters_and_who_leaves():
    world, scheduler = await cluster(8)
    scheduler.set_quota("default", Quota(running=2))
    high, low = await world.create("high", priority=5), await world.create("low")
    await world.write(high)
    await world.write(low)
    await world.write(await world.create("next"))
    assert residents(world) == ["high", "next"]
    scheduler.set_quota("default", Quota(running=0))
    await asyncio.sleep(2)
    calls = asyncio.gather(hold(world, low, 1), hold(world, high, 1))
    await asyncio.sleep(1)
    assert residents(world) == []
    scheduler.set_quota("default", Quota(running=1))
    await asyncio.sleep(0.5)
    assert residents(world) == ["high"]
    await calls


@virtual_time
async def test_a_wait_ends_with_its_reason_or_is_refused_and_removing_the_quota_serves_the_rest():
    world, scheduler = await cluster(8, queue_limit=2)
    scheduler.set_quota("default", Quota(running=0, memory=15 * MIB))
    a, b, c = [await world.create(name) for name in "abc"]
    with pytest.raises(Timeout, match="a quota of 0 running actors"):
        await world.write(a, timeout=1)
    with pytest.raises(QuotaExceeded, match=r"asks for 20 MiB, and .* a quota of 15 MiB"):
        await world.write(await world.create("large", memory=20 * MIB))
    waiting = asyncio.gather(world.write(a), world.write(b))
    await asyncio.sleep(1)
    with pytest.raises(NoCapacity, match="with 2 waiting"):
        await world.write(c)
    scheduler.set_quota("default", None)
    await waiting
    assert scheduler.quota_refusals == {"memory": 1}


@virtual_time
async def test_an_actor_that_outgrew_the_quota_keeps_its_state_and_runs_alone():
    world, scheduler = await cluster(8)
    world.sandbox_memory = 40 * MIB
    scheduler.set_quota("default", Quota(memory=30 * MIB))
    a, b = await world.create("a"), await world.create("b")
    for turn in range(3):
        for id in (a, b):
            assert await world.write(id, turn) == tuple(range(turn + 1))
            assert len(residents(world)) == 1


@virtual_time
async def test_timers_that_wait_for_a_quota_hold_up_no_other_atespace_and_all_fire():
    world, scheduler = await cluster(8)
    world.start_seconds = world.save_seconds = 0.01
    scheduler.set_quota("default", Quota(running=0))
    ids = [await world.create(f"a{n}") for n in range(300)]
    other = await world.create("other", atespace="other")
    for id in ids:
        await scheduler.set_alarm(id, wall() + 10)
    await scheduler.set_alarm(other, wall() + 10)
    await asyncio.sleep(10.5)
    assert residents(world, "other") == ["other"] and residents(world) == []
    await scheduler.stop()  # The postponed wakes are in the records.
    scheduler = await world.lead()
    scheduler.set_quota("default", Quota(running=6))
    await asyncio.sleep(90)
    assert {event.actor.id for event in world.happened("woke")} == {*ids, other}


@virtual_time
async def test_sleepers_take_turns_within_the_quota_without_thrashing():
    world, scheduler = await cluster(8)
    scheduler.set_quota("default", Quota(running=1))
    ids = [await world.create(f"s{n}", b"sleeper") for n in range(3)]
    await asyncio.gather(*(world.write(id) for id in ids))
    world.events.clear()
    await asyncio.sleep(200)
    wakes = [event.actor.id for event in world.happened("woke")]
    assert all(3 <= wakes.count(id) <= 7 for id in ids)
    for name in residents(world):
        await scheduler.delete(await scheduler.lookup("default", name))
    await asyncio.sleep(1)
    assert len(residents(world)) == 1


@virtual_time
async def test_concurrent_creates_and_forks_stop_at_the_quota_which_counts_earlier_actors():
    world, scheduler = await cluster(8)
    first = await world.create("first")
    await scheduler.stop()

    async def quotas():
        return {"default": Quota(actors=5)}

    scheduler = world.scheduler = world.new_scheduler(Connection(world))
    await scheduler.start("here", quotas)
    made = await asyncio.gather(*(world.create(f"a{n}") for n in range(20)), return_exceptions=True)
    assert [type(each) for each in made] == [str] * 4 + [QuotaExceeded] * 16
    assert "a quota of 5 actors, and uses 5" in str(made[-1])
    await scheduler.delete(made[0])
    with pytest.raises(QuotaExceeded, match="uses 4: there is no room for 2 more"):
        await scheduler.fork(first, ["x", "y"])
    await scheduler.fork(first, ["x"])
    assert (await scheduler.quota_use("default"))[0].actors == len(world.records.actors) == 5


@virtual_time
async def test_past_its_storage_an_atespace_saves_and_wakes_but_creates_nothing():
    world, scheduler = await cluster(8)
    scheduler.set_quota("default", Quota(storage=1))
    id = await world.create("a")
    for turn in range(2):
        await world.write(id, turn)
        await scheduler.checkpoint(id)
        await scheduler.suspend(id)
    assert (await scheduler.quota_use("default"))[0].storage == world.records.actors[id].stored_bytes >= 1
    for attempt in (world.create("b"), scheduler.fork(id, ["c"])):
        with pytest.raises(QuotaExceeded, match="a quota of 1 bytes of storage, and uses"):
            await attempt
    assert await world.write(id) == (0, 1) and world.state(id) is State.RUNNING
    await scheduler.delete(id)
    await world.create("b")


@virtual_time
async def test_checkpoints_and_what_is_stored_besides_actors_count_as_storage():
    async def used():
        return (await scheduler.quota_use("default"))[0].storage

    async def checkpoint(turn):
        await world.write(id, turn)
        return await scheduler.checkpoint(id)

    world, scheduler = await cluster(8)
    id = await world.create("a")
    scheduler.set_quota("default", Quota(storage=1 << 40, other_storage=1 << 40))
    kept = [await checkpoint(turn) for turn in range(ALWAYS_KEPT)]
    size = world.records.actors[id].held_bytes
    assert await used() == ALWAYS_KEPT * size > 0
    with pytest.raises(QuotaExceeded, match="of storage"):
        await checkpoint("one too many")
    await scheduler.suspend(id)
    assert await used() == (ALWAYS_KEPT + 1) * size
    await scheduler.drop_checkpoint(id, kept[0])
    await scheduler.rollback(id, kept[1])
    assert await used() == (ALWAYS_KEPT - 1) * size


def test_a_decision_costs_the_same_however_many_actors_run_and_wait():
    @virtual_time
    async def calls_made(count):
        world, scheduler = await cluster(count + 1, idle_timeout=1e6, checkpoint_every=1e6, audit_every=1e6)
        world.start_seconds = world.save_seconds = 0.001
        world.sandbox_memory = MIB
        scheduler.set_quota("default", Quota(running=count))
        ids = [await world.create(f"a{n}", memory=MIB) for n in range(2 * count)]
        holds = [world.spawn(hold(world, id, 1000)) for id in ids]
        await asyncio.sleep(10)
        made = 0

        def count_call(frame, event, _):
            nonlocal made
            made += event == "call" and frame.f_globals["__name__"].endswith(("placer", "quotas", "queue"))

        sys.setprofile(count_call)
        holds[0].cancel()
        await asyncio.sleep(0.1)
        sys.setprofile(None)
        assert world.state(ids[count]) is State.RUNNING
        outcomes.append(made)

    outcomes = []
    calls_made(10), calls_made(150)
    assert outcomes[1] < 1.5 * outcomes[0]
