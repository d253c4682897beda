"""Timer wakes, alarms, wakes for data, and times to live."""

import asyncio
import itertools
from collections import defaultdict

from scheduler import State
from tests.scheduler.fakes.clock import WALL_START, now, virtual_time, wall
from tests.scheduler.fakes.world import cluster


async def parked(world, name="a"):
    id = await world.create(name)
    await world.write(id, 1)
    await world.scheduler.suspend(id, explicit=False)
    return id


async def sleepers(world, count):
    ids = [await world.create(f"s{n}", b"sleeper") for n in range(count)]
    await asyncio.gather(*(world.write(id) for id in ids))
    return ids


@virtual_time
async def test_sleepers_get_a_timer_wake_each_interval_across_a_restart():
    world, scheduler = await cluster(4)
    ids = await sleepers(world, 12)
    await scheduler.stop()
    scheduler = await world.lead()
    await asyncio.sleep(200)
    ends = {
        (event.actor.id, event.actor.epoch): event.actor.timer_wake_from
        for event in world.happened("suspended")
    }
    waits = defaultdict(list)
    for at, launch in world.launches:
        if parked_at := ends.get((launch.activation_id.actor, launch.activation_id.epoch - 1)):
            waits[launch.activation_id.actor].append(WALL_START + at - parked_at)
    running = {id for id in ids if world.state(id) is State.RUNNING}
    assert all(len(waits[id]) >= 3 for id in set(ids) - running)
    assert all(30 <= wait < 37 for wait in itertools.chain(*waits.values()))
    assert scheduler.stats().late_timer_wakes == 0


@virtual_time
async def test_500_sleepers_keep_within_their_share_and_none_is_stranded():
    world, scheduler = await cluster(4)
    world.start_seconds = world.save_seconds = 0.02
    ids = await sleepers(world, 500)
    began, waiting = now(), {id for id in ids if world.state(id) is State.SUSPENDED}
    await asyncio.sleep(340)
    woken = [launch.activation_id.actor for at, launch in world.launches if at > began]
    assert waiting <= set(woken)
    assert len(woken) * world.policy.min_residency <= 340 * 4 / 4
    assert scheduler.stats().late_timer_wakes > 0
    assert scheduler.stats().timer_wake_delay > 30


@virtual_time
async def test_a_sleeper_takes_free_room_and_ignores_the_idle_timeout():
    world, scheduler = await cluster(1, idle_timeout=5)
    (sleeper,) = await sleepers(world, 1)
    other = await world.create("other")
    await world.write(other)
    await scheduler.suspend(other)
    await world.until(sleeper, State.RUNNING, within=0.5)
    calls = world.calls["save"]
    await asyncio.sleep(100)
    assert world.state(sleeper) is State.RUNNING
    assert world.calls["save"] - calls < 20


@virtual_time
async def test_an_explicit_suspend_stops_timer_wakes_alarms_and_wakes_for_data():
    world, scheduler = await cluster(1)
    (id,) = await sleepers(world, 1)
    await scheduler.set_alarm(id, wall() + 5)
    await scheduler.suspend(id)
    scheduler.wake_for_data(id)
    await asyncio.sleep(100)
    assert world.calls["start"] == 1


@virtual_time
async def test_every_alarm_fires_on_time_across_a_restart():
    world, scheduler = await cluster(1, idle_timeout=2)
    id = await parked(world)
    for at in (50, 20):
        await scheduler.set_alarm(id, WALL_START + at)
    await scheduler.stop()
    await world.lead()
    await asyncio.sleep(100)
    assert [int(at) for at, _ in world.launches[1:]] == [20, 50]


@virtual_time
async def test_an_alarm_thaws_a_frozen_actor():
    world, scheduler = await cluster(1)
    id = await world.create("a")
    await world.write(id)
    await scheduler.set_alarm(id, wall() + 5)
    await asyncio.sleep(4.9)
    assert world.sandbox(id).frozen
    await asyncio.sleep(0.5)
    assert not world.sandbox(id).frozen
    assert not (await scheduler.get_by_id(id)).alarms


@virtual_time
async def test_a_wake_for_data_is_retried_until_the_store_is_back():
    world, scheduler = await cluster(1)
    id = await parked(world)
    world.store_down_until = now() + 10
    scheduler.wake_for_data(id)
    await world.until(id, State.RUNNING, within=20)
    assert world.calls["start"] <= 7


@virtual_time
async def test_a_trickle_neither_thrashes_nor_keeps_others_out():
    world, scheduler = await cluster(1)
    ids = [await parked(world, name) for name in "ab"]
    starts = world.calls["start"]
    for _ in range(200):
        for id in ids:
            scheduler.wake_for_data(id)
        await asyncio.sleep(0.1)
    assert 3 <= world.calls["start"] - starts <= 5


@virtual_time
async def test_actors_expire_running_or_not():
    world, scheduler = await cluster(1)
    running, keeper = await world.create("running", ttl=10), await world.create("keeper")
    await scheduler.fork(keeper, [f"c{n}" for n in range(600)], ttl=10)
    await world.write(running)
    await asyncio.sleep(9)
    assert len(world.records.actors) == 602
    await asyncio.sleep(2)
    assert (list(world.records.actors), world.sandbox(running)) == ([keeper], None)


@virtual_time
async def test_an_idle_leader_reads_no_actors():
    world, _ = await cluster(1)
    await world.create("a", ttl=1000)
    await asyncio.sleep(1)
    world.connection.calls.clear()
    await asyncio.sleep(60)
    assert set(world.connection.calls) == {"extend", "registrations"}


@virtual_time
async def test_a_wake_event_names_its_reason():
    world, scheduler = await cluster(1)
    id = await parked(world)
    scheduler.wake_for_data(id)
    await world.until(id, State.RUNNING, within=1)
    await scheduler.suspend(id, explicit=False)
    await scheduler.set_alarm(id, wall() + 1)
    await world.until(id, State.RUNNING, within=5)
    (sleeper,) = await sleepers(world, 1)
    await world.write(id)
    await scheduler.suspend(id)
    await world.until(sleeper, State.RUNNING, within=5)
    details = [event.detail for event in world.happened("woke")]
    assert details == ["request", "poke", "timer", "request", "request", "turn"]


@virtual_time
async def test_an_expiry_can_suspend_an_actor_once_and_keep_it():
    world, scheduler = await cluster(1)
    id = await world.create("a")
    await world.write(id, 1)
    await scheduler.set_ttl(id, 10, suspend=True)
    await asyncio.sleep(15)
    actor = await scheduler.get_by_id(id)
    assert (actor.state, actor.explicitly_suspended, actor.expires_at) == (State.SUSPENDED, True, None)
    await scheduler.resume(id)
    await asyncio.sleep(1)
    assert world.state(id) is State.RUNNING
