"""The scheduler on a real Redis and a real clock."""

import asyncio
import socket

import pytest
from redis.asyncio import Redis

from scheduler import (
    Actor,
    Checkpoint,
    NewerRecords,
    RedisRecords,
    Scheduler,
    State,
    Unavailable,
    WorkerLease,
)
from scheduler.records import codec
from scheduler.records.scripts import KEY
from tests.scheduler.fakes.world import FakeFleet, World


@pytest.fixture
async def redis(redis_url):
    async with Redis.from_url(redis_url) as client:
        yield client


@pytest.fixture
async def world(redis):
    world = World(poll_every=0.02)
    world.start_seconds = world.save_seconds = 0.001
    for name in ("w0", "w1"):
        worker = world.add_worker(name, 4)
        worker.lease = WorkerLease(redis, worker.info, 8)
    world.scheduler = Scheduler(RedisRecords(redis), FakeFleet(world), world.policy, world)
    await world.scheduler.start("here")
    yield world
    await world.scheduler.stop()


async def test_actors_cycle_in_batched_writes_and_leave_nothing_behind(world, redis):
    ids = await asyncio.gather(*(world.create(f"a{n}", labels={"n": str(n)}, ttl=600) for n in range(200)))
    for round in (1, 2):
        assert await asyncio.gather(*(world.write(id, id) for id in ids)) == [(id,) * round for id in ids]
        await redis.script_flush()
    writes = sum([(await world.scheduler.get_by_id(id)).revision for id in ids])
    assert int(await redis.hget(KEY["batch"], "sequence")) < writes
    await asyncio.gather(*(world.scheduler.delete(id) for id in ids))
    await world.scheduler.acknowledge_released(await world.scheduler.released(1000))
    left = {key.decode() for key in await redis.keys()}
    assert left == {KEY[name] for name in ("format", "term", "leader", "batch", "workers", "beats")}
    assert not world.violations


async def test_a_standby_adopts_running_actors(world, redis):
    id = await world.create("a")
    await world.write(id, 1)
    standby = Scheduler(RedisRecords(redis), FakeFleet(world), world.policy)
    waiting = asyncio.create_task(standby.start("there"))
    await asyncio.sleep(0.1)
    assert (waiting.done(), await RedisRecords(redis).leader()) == (False, "here")
    await world.scheduler.stop()
    world.scheduler = standby
    await waiting
    assert (await world.write(id, 2), world.calls["start"]) == ((1, 2), 1)


async def test_a_suspended_actor_costs_under_500_bytes(world, redis):
    parent = await world.create("parent", b"an ordinary spec " * 60, kind="gvisor")
    await world.write(parent, 1)
    await world.scheduler.suspend(parent)
    await world.scheduler.fork(parent, [f"rollout-{n:07}" for n in range(3000)])
    used = sum([await redis.memory_usage(key, samples=0) for key in await redis.keys()])
    assert used / 3000 < 500


async def test_newer_records_are_refused(world, redis):
    id = await world.create("a")
    await redis.hset(KEY["actors"], id, bytes([codec.FORMAT + 1]) + b"unknown")
    with pytest.raises(NewerRecords, match="upgrade"):
        await world.scheduler.get("default", "a")
    await redis.set(KEY["format"], codec.FORMAT + 1)
    with pytest.raises(NewerRecords):
        await Scheduler(RedisRecords(redis), FakeFleet(world)).start()


async def test_an_unreachable_redis_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with Redis.from_url(f"redis://127.0.0.1:{closed.getsockname()[1]}") as redis:
            with pytest.raises(Unavailable, match="Redis is unavailable"):
                await RedisRecords(redis).leader()


def test_a_record_of_format_1_still_opens():
    record = bytes.fromhex(
        "0100000000000000040000000000000003d709aff9abc71daa15c291fcc54f385a567faf6274145b74dccaa5d8f26935"
        "82dc0025a0a57370616365a46e616d65c40040cb3ff8000000000000a081a16ca13181a16ea132cb4004000000000000"
        "a752756e6e696e67a177a46e6f64650000050607a172a165a173a170c39090909008090ac2c3cb400c00000000000091"
        "cb4012000000000000cb4016000000000000cb401a0000000000000b"
    )
    traits = bytes.fromhex("95a6677669736f7291a16191a16291a370696e9194a16391a178c3c2")
    assert codec.decode("id", record, b"spec", traits) == Actor(
        "id",
        "space",
        "name",
        b"spec",
        64,
        1.5,
        kind="gvisor",
        labels={"l": "1"},
        annotations={"n": "2"},
        expires_at=2.5,
        state=State.RUNNING,
        worker="w",
        node="node",
        revision=3,
        epoch=4,
        incarnation=5,
        generation=6,
        rollbacks=7,
        rollback_reason="r",
        last_error="e",
        snapshot="s",
        pending="p",
        boot=True,
        pins=("pin",),
        checkpoints=(Checkpoint("c", frozenset("x"), True, False),),
        needs=frozenset("a"),
        ram_needs=frozenset("b"),
        measured_memory=8,
        held_bytes=9,
        uploaded_bytes=10,
        needs_timer_wakes=True,
        timer_wake_from=3.5,
        alarms=(4.5,),
        wake_at=5.5,
        retry_at=6.5,
        failures=11,
    )


async def test_a_read_can_be_cancelled_at_any_moment(redis):
    records = RedisRecords(redis)
    await records.count()

    async def read_for_a_while():
        for _ in range(200):
            await records.count()

    for steps in range(1, 30):
        reading = asyncio.create_task(read_for_a_while())
        for _ in range(steps):
            await asyncio.sleep(0)
        reading.cancel()
        with pytest.raises(asyncio.CancelledError):
            await reading


async def test_names_that_are_looked_up_together_each_get_their_own_answer(world, redis):
    names = [f"a{n}" for n in range(600)]
    ids = await asyncio.gather(*map(world.create, names))
    records = RedisRecords(redis)
    leaving, *finds = (asyncio.create_task(records.find("default", n)) for n in ("a0", *names, "a", "a1"))
    await asyncio.sleep(0)
    leaving.cancel()
    assert await asyncio.gather(*finds) == [*ids, None, ids[1]]
