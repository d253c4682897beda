"""Suspends, checkpoints, forks, reboots and deletes, and the references that they keep."""

import asyncio

import pytest

from scheduler import AlreadyExists, Invalid, NewActor, NotFound, State, SuspendFailed
from tests.scheduler.fakes.clock import now, virtual_time
from tests.scheduler.fakes.world import cluster


@virtual_time
async def test_a_failed_suspend_leaves_the_actor_running():
    world, scheduler = await cluster(1)
    id = await world.create("a")
    await world.write(id, 1)
    world.store_down_until = now() + 5
    with pytest.raises(SuspendFailed, match="still running: the store is down"):
        await scheduler.suspend(id)
    assert await world.write(id) == (1,)
    assert not world.records.references


@virtual_time
async def test_a_suspend_outlives_its_caller():
    world, scheduler = await cluster(1)
    id = await world.create("a")
    await world.write(id, 1)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(scheduler.suspend(id), 0.01)
    await world.until(id, State.SUSPENDED, within=1)
    assert world.store[world.records.actors[id].snapshot] == (1,)


@virtual_time
async def test_only_a_changed_save_replaces_and_releases_the_snapshot():
    world, scheduler = await cluster(1)
    id = await world.create("a")
    seen = []
    for values in ((1,), (), (2,)):
        await world.write(id, *values)
        await scheduler.suspend(id)
        seen.append(await scheduler.get_by_id(id))
    assert [actor.generation for actor in seen] == [1, 1, 2]
    assert seen[0].snapshot in await scheduler.released(10)
    assert await scheduler.referenced(actor.snapshot for actor in seen) == {seen[2].snapshot}
    with pytest.raises(NotFound, match="nothing refers to it"):
        await scheduler.pin("template", seen[0].snapshot)


@virtual_time
async def test_rollback_returns_to_a_checkpoint_as_a_new_incarnation():
    world, scheduler = await cluster(1)
    id = await world.create("a")
    empty = await scheduler.checkpoint(id)
    await world.write(id, 1)
    mark = await scheduler.checkpoint(id)
    await world.write(id, 2)
    await scheduler.rollback(id, mark)
    assert await world.write(id, 3) == (1, 3)
    assert world.sandbox(id).launch.shared
    await scheduler.drop_checkpoint(id, empty)
    with pytest.raises(NotFound, match="not a checkpoint"):
        await scheduler.rollback(id, empty)
    actor = await scheduler.get_by_id(id)
    assert (actor.incarnation, actor.rollbacks, await world.write(id)) == (2, 0, (1, 3))


@virtual_time
async def test_a_fork_is_one_snapshot_and_children_outlive_the_parent():
    world, scheduler = await cluster(2)
    parent = await world.create("parent")
    await world.write(parent, 1)
    writes = world.connection.calls["write"]
    children = await scheduler.fork(parent, [f"c{n}" for n in range(1000)], labels={"run": "7"})
    assert (world.calls["save"], world.connection.calls["write"] - writes) == (1, 3)
    await scheduler.delete(parent)
    assert [await world.write(child.id, child.name) for child in children[:2]] == [(1, "c0"), (1, "c1")]
    with pytest.raises(AlreadyExists, match="default/c5"):
        await scheduler.fork(children[0].id, ["fresh", "c5"])
    assert len(world.records.actors) == 1000


@virtual_time
async def test_a_parent_that_never_ran_forks_without_running():
    world, scheduler = await cluster(1)
    (child,) = await scheduler.fork(await world.create("parent", b"its spec"), ["child"])
    assert (child.spec, child.snapshot, world.calls["start"]) == (b"its spec", None, 0)


@virtual_time
async def test_a_pinned_golden_snapshot_outlives_the_actor_that_made_it():
    world, scheduler = await cluster(1)
    maker = await world.create("maker")
    await world.write(maker, "warm")
    golden = await scheduler.checkpoint(maker)
    await scheduler.pin("template", golden)
    await scheduler.delete(maker)
    id = await world.create("a", snapshot=golden)
    assert await scheduler.snapshots_in_use() == ({golden: ["template", "default/a"]}, "")
    assert await world.write(id) == ("warm",)
    await scheduler.unpin("template")
    await scheduler.delete(id)
    assert golden in await scheduler.released(10)


@virtual_time
async def test_reboot_boots_the_new_spec_until_a_snapshot_of_it_exists():
    world, scheduler = await cluster(1)
    id = await world.create("a")
    await world.write(id, 1)
    with pytest.raises(NotFound):
        await scheduler.reboot(id, b"new", pins=["missing"])
    assert world.calls["terminate"] == 0
    await scheduler.reboot(id, b"new")
    for _ in range(2):
        assert await world.write(id) == (1,)
        await scheduler.suspend(id)
    launches = [(launch.spec, launch.boot, launch.incarnation) for _, launch in world.launches]
    assert launches == [(b"server", False, 1), (b"new", True, 2), (b"new", False, 2)]


@virtual_time
async def test_a_reboot_and_a_rollback_are_each_one_write():
    """A caller that leaves, or a change of leader, cannot part them from their annotations."""
    world, scheduler = await cluster(1)
    id = await world.create("a")
    mark = await scheduler.checkpoint(id)
    await scheduler.suspend(id, explicit=False)
    before = await scheduler.get_by_id(id)
    await scheduler.rollback(id, mark, annotations={"after": "rollback"})
    rolled_back = await scheduler.get_by_id(id)
    await scheduler.reboot(id, b"new", annotations={"after": "reboot"}, pause=True)
    rebooted = await scheduler.get_by_id(id)
    assert (rolled_back.revision, rolled_back.annotations) == (before.revision + 1, {"after": "rollback"})
    assert (rebooted.revision, rebooted.annotations) == (before.revision + 2, {"after": "reboot"})
    assert rebooted.explicitly_suspended


@virtual_time
async def test_suspending_a_parked_actor_is_told_once():
    world, scheduler = await cluster(1)
    id = await world.create("a")
    for _ in range(2):
        await scheduler.suspend(id)
    assert [event.kind for event in world.events] == ["created", "paused"]


@pytest.mark.parametrize("state", [State.SUSPENDED, State.RESUMING, State.RUNNING, State.SUSPENDING])
@virtual_time
async def test_delete_is_prompt_from_any_state(state):
    world, scheduler = await cluster(1)
    world.start_seconds = world.save_seconds = 60
    id = await world.create("a")

    async def cycle():
        await scheduler.resume(id)
        await asyncio.sleep(0.5)
        await scheduler.suspend(id)

    under_way = asyncio.create_task(cycle())
    await world.until(id, state, within=200)
    await asyncio.wait_for(scheduler.delete(id), 1)
    with pytest.raises(NotFound):
        await under_way
    assert (world.sandbox(id), scheduler.stats().residents, world.records.references) == (None, 0, {})
    assert await world.create("a") != id


@virtual_time
async def test_periodic_checkpoints_skip_actors_that_did_nothing():
    world, _ = await cluster(2, checkpoint_every=10)
    for id in (await world.create("quiet"), await world.create("sleeper", b"sleeper")):
        await world.write(id, 1)
    await asyncio.sleep(45)
    names = [event.actor.name for event in world.happened("checkpointed")]
    assert (names.count("quiet"), names.count("sleeper")) == (1, 4)


@pytest.mark.parametrize(
    "fields",
    [
        {"name": ""},
        {"name": "a\0b"},
        {"name": "\ud800"},
        {"ttl": -1},
        {"labels": {"a": 1}},
        {"memory": 2**70},
    ],
)
@virtual_time
async def test_a_record_that_cannot_be_stored_is_refused(fields):
    world, scheduler = await cluster(1)
    with pytest.raises(Invalid):
        await scheduler.create(NewActor(**{"atespace": "s", "name": "a", "spec": b"", "memory": 0} | fields))
    assert not world.records.actors


@virtual_time
async def test_an_actor_serves_during_the_upload_of_the_one_save_that_its_worker_asked_for():
    world, scheduler = await cluster(1)
    id = await world.create("a")
    await world.write(id, 1)
    world.save_seconds, box = 4, world.sandbox(id)
    for _ in range(3):
        scheduler.save_due(box.id)
    await asyncio.sleep(0.1)
    assert await world.write(id, 2) == (1, 2)
    assert world.records.actors[id].pending
    await asyncio.sleep(10)
    assert world.store[world.records.actors[id].snapshot] == (1,)
    assert [event.detail for event in world.happened("checkpointed")] == ["periodic"]
    await scheduler.suspend(id)
    assert await world.write(id) == (1, 2)
