import asyncio
import os

import pytest
from redis.asyncio import Redis

from snapshot import Location, NewerFormat, Publication, StoreError
from substrate.storage.catalog import RedisCatalog


@pytest.fixture
async def redis(redis_url):
    async with Redis.from_url(redis_url) as client:
        yield client


@pytest.fixture
async def catalog(redis):
    catalog = RedisCatalog(redis)
    await catalog.bind("store")
    return catalog


def pack(serial):
    return b"\xff\x00writer" + serial.to_bytes(4, "big")


async def save(catalog, snapshot, home, inherited=None, sources=()):
    await catalog.register("store", home, 100_000, [snapshot], 0)
    packs = {home: 100_000, **(inherited or {})}
    (accepted,) = await catalog.publish([Publication(snapshot, Location(home, 4, 99), packs, sources)])
    return accepted


async def test_repeated_calls_count_once(catalog, redis):
    for _ in range(2):
        assert await save(catalog, "parent", pack(1))
        assert await save(catalog, "child", pack(2), {pack(1): 90_000}, ["parent"])
    assert await catalog.locate("child") == Location(pack(2), 4, 99)
    for _ in range(2):
        await catalog.forget(["parent", "never-registered"])
    assert await catalog.condemned(0, 10) == []
    await catalog.forget(["child"])
    assert (await catalog.condemned(60, 10), sorted(await catalog.condemned(0, 10))) == (
        [],
        [pack(1), pack(2)],
    )
    await catalog.deleted([pack(1), pack(2)])
    assert sorted(await redis.keys()) == [b"{ax}:store:state", b"{ax}:store:writers"]


async def test_publishing_refuses_condemned_packs_lost_sources_and_used_ids(catalog):
    await save(catalog, "gone", pack(1))
    await save(catalog, "kept", pack(2))
    await catalog.forget(["gone"])
    assert not await save(catalog, "a", pack(3), {pack(1): 1})
    assert not await save(catalog, "b", pack(4), {pack(2): 1}, ["gone"])
    assert not await save(catalog, "kept", pack(5))
    assert [await catalog.locate(name) for name in ("a", "b", "kept")] == [None, None, (pack(2), 4, 99)]


async def test_a_half_dead_pack_is_offered_only_with_all_its_users(catalog):
    await save(catalog, "parent", pack(1))
    children = [f"child-{n}" for n in range(40)]
    for n, child in enumerate(children):
        await save(catalog, child, pack(2 + n), {pack(1): 100}, ["parent"])
    await catalog.forget(["parent", *children[2:-1]])
    assert await catalog.take_sparse(0, 1) is None
    await catalog.forget(children[-1:])
    assert await catalog.take_sparse(0, 1) == (pack(1), children[:2])
    assert await catalog.take_sparse(0, 1) is None


async def test_a_snapshot_of_three_packs_takes_under_500_bytes(catalog, redis):
    async def actor(number):
        snapshot, packs = os.urandom(8).hex(), {pack(3 * number + n): 1_000_000 for n in (1, 2, 3)}
        for name in packs:
            await catalog.register("store", name, 1_000_000, [snapshot], 0)
        await catalog.publish([Publication(snapshot, Location(name, 999_000, 1000), packs, [])])

    await asyncio.gather(*map(actor, range(1000)))
    assert len({name async for batch in catalog.snapshots() for name in batch}) == 1000
    assert sum([await redis.memory_usage(key, samples=0) for key in await redis.keys()]) / 1000 < 500


async def test_it_outlives_a_script_flush_and_refuses_newer_records(catalog, redis):
    await redis.script_flush()
    assert (await catalog.state()).binding == "store"
    await redis.hset("{ax}:store:state", "version", 2)
    with pytest.raises(NewerFormat):
        await catalog.forget(["any"])


async def test_an_unreachable_redis_is_a_store_error(tmp_path):
    async with Redis.from_url(f"unix://{tmp_path}/absent") as redis:
        with pytest.raises(StoreError, match="Redis"):
            await RedisCatalog(redis).locate("any")
