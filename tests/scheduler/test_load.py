"""Background work is paced, and an actor that cannot be saved holds up nobody."""

import asyncio

import pytest

from scheduler import RamNotSaved, State, Timeout
from tests.scheduler.fakes.clock import now, virtual_time
from tests.scheduler.fakes.world import MIB, cluster


async def residents(world, count):
    ids = [await world.create(f"n{number}", memory=MIB) for number in range(count)]
    world.sandbox_memory = MIB
    await asyncio.gather(*(world.write(id, 1) for id in ids))
    return ids


async def unsaveable(world, name):
    id = await world.create(name)
    await world.write(id, 1)
    world.sandbox(id).unsaveable = True
    return id


@virtual_time
async def test_saves_that_fall_due_together_are_spread_over_the_interval():
    world, _ = await cluster(120)
    await residents(world, 120)
    dirtied = now()
    await asyncio.sleep(61)
    times = [at - dirtied for at, _ in world.saves]
    assert sorted(name for _, name in world.saves) == sorted(f"n{number}" for number in range(120))
    assert all(sum(start <= at < start + 10 for at in times) <= 30 for start in range(60))


@virtual_time
async def test_the_interval_counts_from_the_first_unsaved_change():
    world, _ = await cluster(1, idle_timeout=1000)
    (id,) = await residents(world, 1)
    await asyncio.sleep(200)
    await world.write(id, 2)
    await asyncio.sleep(55)
    assert len(world.saves) == 1
    await asyncio.sleep(6)
    assert len(world.saves) == 2


@virtual_time
async def test_stuck_periodic_saves_make_way_for_the_others():
    world, _ = await cluster(10, checkpoint_every=10)
    ids = await residents(world, 10)
    for id in ids[:3]:
        await world.sandbox(id).lock.acquire()
    await asyncio.sleep(25)
    assert {name for _, name in world.saves} == {f"n{number}" for number in range(3, 10)}


@virtual_time
async def test_recovery_is_paced_and_a_caller_goes_first():
    world, scheduler = await cluster(100)
    ids = await residents(world, 100)
    world.start_seconds, (lost,) = 1, world.workers.values()
    lost.die()
    scheduler.worker_lost(lost.info.id)
    worker = world.add_worker("w0", 100)
    await asyncio.sleep(3)
    assert sum(box.starting for box in worker.sandboxes.values()) == 2
    waiting = next(id for id in ids if not world.sandbox(id))
    assert "a few at a time" in scheduler.why_waiting(waiting)
    await world.write(waiting, timeout=1.6)
    await asyncio.sleep(60)
    assert {world.state(id) for id in ids} == {State.RUNNING}


@virtual_time
async def test_actors_that_fall_idle_together_leave_a_few_at_a_time():
    world, _ = await cluster(50, idle_timeout=5)
    ids = await residents(world, 50)
    world.save_seconds = 0.5
    for _ in range(300):
        await asyncio.sleep(0.1)
        assert sum(world.state(id) is State.SUSPENDING for id in ids) <= 2
    assert {world.state(id) for id in ids} == {State.SUSPENDED}


@virtual_time
async def test_actors_that_cannot_be_saved_leave_room_for_others_and_keep_their_state():
    world, scheduler = await cluster(2)
    stuck = [await unsaveable(world, name) for name in "abcd"]
    assert await world.write(await world.create("new"), 7, timeout=2) == (7,)
    assert [await world.write(id, 2) for id in stuck] == [(1, 2)] * 4
    assert not world.violations and not world.happened("rolled-back")
    for id in stuck:
        world.sandbox(id).unsaveable = False
    await asyncio.sleep(70)
    assert not any(world.records.actors[id].unsaveable for id in stuck)
    await world.write(await world.create("last"))
    assert scheduler.stats().residents == 2


@virtual_time
async def test_files_are_stored_each_interval_and_the_last_whole_snapshot_is_kept():
    world, scheduler = await cluster(1)
    id = await world.create("a")
    await world.write(id, 1)
    whole = await scheduler.checkpoint(id, keep=False)
    world.sandbox(id).unsaveable = True
    for value in range(2, 9):
        history = await world.write(id, value)
        await asyncio.sleep(61)
        actor = world.records.actors[id]
        assert (world.store[actor.snapshot], actor.boot, actor.state) == (history, True, State.RUNNING)
        assert actor.unsaveable == "it holds something"
    scheduler.sandbox_lost(world.sandbox(id).launch.activation_id, "it crashed")
    await world.until(id, State.SUSPENDED, within=1)
    assert whole in world.records.actors[id].rollback_reason
    assert await world.write(id) == history and world.sandbox(id).launch.boot
    await scheduler.suspend(id)
    await scheduler.rollback(id, whole)
    assert await world.write(id) == (1,) and not world.sandbox(id).launch.boot


@virtual_time
async def test_a_whole_save_drops_the_checkpoint_that_stood_in_for_it():
    world, scheduler = await cluster(1)
    id = await world.create("a")
    await world.write(id, 1)
    await scheduler.checkpoint(id, keep=False)
    world.sandbox(id).unsaveable = True
    with pytest.raises(RamNotSaved, match=r"still running.*files are stored"):
        await scheduler.suspend(id)
    assert len(world.records.references) == 2
    world.sandbox(id).unsaveable = False
    await scheduler.suspend(id)
    actor = world.records.actors[id]
    assert (list(world.records.references), actor.boot, actor.unsaveable) == ([actor.snapshot], False, "")


@virtual_time
async def test_a_reboot_needs_only_the_files():
    world, scheduler = await cluster(1)
    id = await unsaveable(world, "a")
    await scheduler.reboot(id, b"other")
    assert await world.write(id) == (1,) and world.sandbox(id).launch.spec == b"other"


@virtual_time
async def test_a_queued_call_can_say_why_it_waits():
    world, scheduler = await cluster(2)
    busy, working, queued = [await world.create(name) for name in "abc"]
    await world.write(working)
    world.sandbox(working).busy_until = now() + 100
    async with scheduler.acquire(busy):
        assert scheduler.why_waiting(queued) == scheduler.why_waiting(busy) == ""
        call = asyncio.create_task(world.write(queued, timeout=5))
        reasons = []
        for _ in range(10):
            await asyncio.sleep(0.33)
            reasons.append(scheduler.why_waiting(queued))
        assert any("1 in a call" in reason and "1 using CPU" in reason for reason in reasons)
        with pytest.raises(Timeout, match="1 in a call"):
            await call


@virtual_time
async def test_only_a_request_ends_an_explicit_suspend():
    world, scheduler = await cluster(1)
    (id,) = await residents(world, 1)
    await scheduler.suspend(id)
    scheduler.wake_for_data(id)
    await asyncio.sleep(5)
    assert world.state(id) is State.SUSPENDED
    scheduler.wake_for_data(id, request=True)
    await world.until(id, State.RUNNING, within=1)
