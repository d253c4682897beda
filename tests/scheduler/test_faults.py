"""Lost sandboxes, workers, leaders and Redis."""

import asyncio

import pytest
from msgspec.structs import replace

from scheduler import StartFailed, State, SuspendFailed, Unavailable, Unreachable
from tests.scheduler.fakes.clock import now, virtual_time
from tests.scheduler.fakes.world import cluster


async def with_unsaved_work(world, spec=b"server"):
    id = await world.create("a", spec)
    await world.write(id, "saved")
    await world.scheduler.checkpoint(id, keep=False)
    await world.write(id, "unsaved")
    return id, world.sandbox(id).launch.activation_id


@pytest.mark.parametrize("fault", ["death", "stall", "reported death"])
@virtual_time
async def test_a_lost_workers_actors_come_back_and_say_so(fault):
    world, scheduler = await cluster(1, 1)
    id, activation_id = await with_unsaved_work(world)
    worker = world.workers[activation_id.worker]
    if fault == "stall":
        worker.stalled_until = now() + 30
    else:
        worker.die()
    if fault == "reported death":
        scheduler.worker_lost(activation_id.worker)
    await asyncio.sleep(1 if fault == "reported death" else 10)
    actor = await scheduler.get_by_id(id)
    assert (actor.state, actor.rollbacks, actor.incarnation) == (State.RUNNING, 1, 2)
    assert "was lost" in actor.last_error
    assert not scheduler.is_current(activation_id)
    assert await world.write(id) == ("saved",)
    assert len(world.happened("rolled-back")) == 1


@virtual_time
async def test_a_worker_that_renews_but_never_answers_is_given_up():
    world, scheduler = await cluster(1, 1)
    id, activation_id = await with_unsaved_work(world)
    world.workers[activation_id.worker].deaf_until = 1e9
    await asyncio.sleep(80)
    assert world.workers[activation_id.worker].dead
    assert (await scheduler.resume(id)).activation_id.worker != activation_id.worker


@pytest.mark.parametrize(("spec", "state"), [(b"server", State.SUSPENDED), (b"sleeper", State.RUNNING)])
@virtual_time
async def test_a_crashed_sandbox_restarts_by_itself_only_if_it_needs_timer_wakes(spec, state):
    world, scheduler = await cluster(1)
    id, activation_id = await with_unsaved_work(world, spec)
    scheduler.sandbox_lost(activation_id, "out of memory")
    await asyncio.sleep(0.5)
    assert world.state(id) is State.SUSPENDED
    await asyncio.sleep(2)
    scheduler.sandbox_lost(activation_id, "old news")
    await asyncio.sleep(0.5)
    actor = await scheduler.get_by_id(id)
    assert (actor.state, actor.rollbacks, actor.last_error) == (state, 1, "out of memory")


@pytest.mark.parametrize("seconds", [2, 120])
@virtual_time
async def test_a_redis_outage_loses_nothing(seconds):
    world, scheduler = await cluster(1)
    id, _ = await with_unsaved_work(world)
    world.redis_down_until = now() + seconds
    suspend = asyncio.create_task(scheduler.suspend(id))
    await asyncio.sleep(8)
    assert isinstance(suspend.exception(), Unavailable) == (seconds > 8)
    await world.until(id, State.SUSPENDED, within=seconds + 2)
    await asyncio.sleep(1)
    assert await world.write(id) == ("saved", "unsaved")
    assert world.records.actors[id].rollbacks == 0


@pytest.mark.parametrize("operation", ["suspend", "checkpoint", "delete", "reboot"])
@pytest.mark.parametrize("delay", [0.001, 0.003, 0.02, 0.2])
@virtual_time
async def test_a_new_leader_settles_what_the_old_one_left(operation, delay):
    world, old = await cluster(1)
    id, _ = await with_unsaved_work(world)
    under_way = asyncio.create_task(getattr(old, operation)(id, *[b"new"] * (operation == "reboot")))
    await asyncio.sleep(delay)
    world.connection.cut_until = now() + 10
    await world.lead()
    assert not any(box.saved_as for box in world.workers["w0.0"].sandboxes.values())
    assert not any(actor.pending for actor in world.records.actors.values())
    await asyncio.wait_for(old.deposed(), 10)
    await asyncio.gather(under_way, return_exceptions=True)
    with pytest.raises(Unavailable):
        await old.resume(id)
    if id in world.records.actors:
        assert await world.write(id) == ("saved", "unsaved")
    else:
        assert (operation, world.sandbox(id)) == ("delete", None)


async def stop_during_wake(leader, id):
    waking = asyncio.create_task(leader.resume(id))
    await asyncio.sleep(0.2)
    await leader.stop()
    await asyncio.gather(waking, return_exceptions=True)


async def left_waking(seconds, reaches_the_worker=True, **policy):
    """An actor whose wake takes `seconds`, and whose leader stops during it. Returns its earlier record."""
    world, old = await cluster(1, **policy)
    id, worker = await world.create("a"), world.workers["w0.0"]
    await world.write(id, "saved")
    await old.suspend(id)
    before, world.start_seconds = world.records.actors[id], seconds
    worker.deaf_until = 0 if reaches_the_worker else now() + 0.5
    await stop_during_wake(old, id)
    assert (world.records.actors[id].state, bool(worker.sandboxes)) == (State.RESUMING, reaches_the_worker)
    return world, before


@pytest.mark.parametrize(("seconds", "reaches_the_worker"), [(3, True), (3, False), (60, True), (300, True)])
@virtual_time
async def test_a_wake_that_a_leader_left_unfinished_resets_no_connection(seconds, reaches_the_worker):
    world, before = await left_waking(seconds, reaches_the_worker)
    await world.lead()
    assert await world.write(before.id, timeout=2 * seconds) == ("saved",)
    after = world.records.actors[before.id]
    assert (after.incarnation, after.rollbacks, after.last_error) == (before.incarnation, 0, "")


@virtual_time
async def test_a_new_leader_gives_up_a_wake_that_passes_the_deadline_for_starts():
    world, before = await left_waking(1000, start_deadline=100)
    world.start_seconds = 1
    await world.lead()
    await asyncio.sleep(90)
    assert world.records.actors[before.id].incarnation == before.incarnation
    assert await world.write(before.id, timeout=60) == ("saved",)


@virtual_time
async def test_a_new_leader_does_not_wait_long_for_a_boot_that_it_must_repeat():
    world, old = await cluster(1)
    id, world.start_seconds = await world.create("a"), 1000
    await stop_during_wake(old, id)
    world.start_seconds = 1
    await world.lead()
    assert await world.write(id, "first", timeout=30) == ("first",)


@virtual_time
async def test_a_leader_that_finds_its_successors_work_steps_down():
    world, old = await cluster(1, leader_lease=500)
    id = await world.create("a")
    await world.records.resign(world.records.term)
    await world.lead()
    await world.write(id, "new")
    with pytest.raises(Unavailable):
        await old.get_by_id(id)
    await asyncio.wait_for(old.deposed(), 1)


@pytest.mark.parametrize("lasting", [True, False])
@virtual_time
async def test_a_drain_outlives_its_leader_only_if_it_is_lasting(lasting):
    world, old = await cluster(1)
    await old.drain("w0", lasting=lasting)
    assert old.workers()[0].draining
    await old.stop()
    assert (await world.lead()).workers()[0].draining == lasting


@virtual_time
async def test_records_that_went_back_depose_the_leader():
    world, scheduler = await cluster(1)
    id = await world.create("a")
    old = world.records.actors[id]
    await world.write(id)
    world.records.actors[id] = old
    with pytest.raises(Unavailable):
        await scheduler.suspend(id)
    await asyncio.wait_for(scheduler.deposed(), 1)


@virtual_time
async def test_an_actor_that_ran_while_its_record_stayed_at_resuming_counts_one_rollback():
    world, scheduler = await cluster(1)
    id = await world.create("a")
    writing = asyncio.create_task(world.write(id, 1))
    await world.until(id, State.RESUMING, 1)
    resuming = world.records.actors[id]
    await writing
    await scheduler.stop()
    world.records.actors[id] = resuming
    world.workers[resuming.worker].die()

    scheduler = await world.lead()
    await asyncio.sleep(1)
    await world.until(id, State.SUSPENDED, 30)
    for _ in range(2):
        assert await scheduler.went_back(id, resuming.epoch, "lost")
        assert world.records.actors[id].rollbacks == 1


@virtual_time
async def test_what_park_all_suspended_is_resumed_by_the_next_start():
    world, scheduler = await cluster(3)
    running, stuck, never = (
        await world.create("a"),
        await world.create("b", b"unsavable"),
        await world.create("c"),
    )
    await world.write(running, 1)
    await world.write(stuck)
    assert [actor.name for actor, _ in await scheduler.park_all()] == ["b"]
    scheduler.stay_closed()
    with pytest.raises(Unavailable, match="shutting down"):
        await scheduler.resume(running)
    scheduler.reopen()
    await world.until(running, State.RUNNING, within=1)
    await scheduler.delete(stuck)
    assert await scheduler.park_all() == []
    await scheduler.stop()
    await world.lead()
    await world.until(running, State.RUNNING, within=1)
    assert (await world.write(running), world.state(never)) == ((1,), State.SUSPENDED)


@virtual_time
async def test_a_worker_that_answers_late_behind_a_long_operation_is_kept():
    world, _ = await cluster(1)
    id, activation_id = await with_unsaved_work(world)
    async with world.workers[activation_id.worker].inbox:
        await asyncio.sleep(300)
    await asyncio.sleep(1)
    assert await world.write(id) == ("saved", "unsaved")


@virtual_time
async def test_a_sandbox_that_dies_while_starting_is_not_tried_again():
    world, scheduler = await cluster(1)
    id = await world.create("a")
    resume = asyncio.create_task(scheduler.resume(id))
    await asyncio.sleep(0.015)
    world.workers["w0.0"].sandboxes.clear()
    with pytest.raises(StartFailed):
        await resume
    await asyncio.sleep(10)
    assert (world.calls["start"], world.records.actors[id].rollbacks) == (1, 0)


@virtual_time
async def test_a_new_guest_whose_start_was_never_confirmed_is_not_adopted(monkeypatch):
    world, _ = await cluster(1)
    worker, id = world.workers["w0.0"], await world.create("a")
    start, residents = worker.start, worker.residents

    async def lose_the_first_answer(launch):
        started = await start(launch)
        if launch.activation_id.epoch == 1:
            raise Unreachable("the link broke")
        return started

    async def all_booted(name):
        return [replace(resident, booted=True) for resident in await residents(name)]

    monkeypatch.setattr(worker, "start", lose_the_first_answer)
    monkeypatch.setattr(worker, "residents", all_booted)
    await world.write(id, "first")
    assert [activation_id.epoch for activation_id in worker.sandboxes] == [2]
    assert world.records.actors[id].rollbacks == 0


@virtual_time
async def test_a_save_that_crosses_the_news_of_a_crash_gives_its_reason():
    world, scheduler = await cluster(1)
    id, activation_id = await with_unsaved_work(world, b"server")
    suspending = asyncio.create_task(scheduler.suspend(id))
    await asyncio.sleep(world.save_seconds / 4)
    del world.workers[activation_id.worker].sandboxes[activation_id]
    scheduler.sandbox_lost(activation_id, "out of memory")
    with pytest.raises(SuspendFailed, match="out of memory"):
        await suspending


@pytest.mark.parametrize("decision", ["reopen", "stay_closed", None])
@virtual_time
async def test_a_wake_during_a_shutdown_waits_to_see_whether_it_is_called_off(decision):
    world, scheduler = await cluster(1, recent_actors=1)
    resident, queued, late = [await world.create(name) for name in "abc"]
    async with scheduler.acquire(resident):
        waits = [world.spawn(world.write(queued, 1, timeout=10))]
        await asyncio.sleep(0.1)
        assert await scheduler.park_all() == []
    waits += [world.spawn(world.write(id, 1, timeout=10)) for id in (late, resident)]
    await asyncio.sleep(5)
    assert (any(wait.done() for wait in waits), world.calls["start"]) == (False, 1)
    if decision:
        getattr(scheduler, decision)()
    outcome = {"reopen": "(1,)", "stay_closed": "shutting down", None: "every actor is being suspended"}
    for result in await asyncio.gather(*waits, return_exceptions=True):
        assert outcome[decision] in str(result)
