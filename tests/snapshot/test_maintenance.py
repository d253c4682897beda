import asyncio
import random
import threading

import pytest

from snapshot import Collector, Corrupt, Repository, StoreError, WrongCatalog
from snapshot.maintenance.checking import check
from substrate.storage.catalog import RedisCatalog
from tests.snapshot.rig import KEY, PAGE, files_in

both_stores = pytest.mark.parametrize("store", ["directory", "s3"], indirect=True)


def noise(seed, size=400_000):
    return random.Random(seed).randbytes(size)


@both_stores
async def test_collection_beside_saves_forks_and_checkouts(rig):
    async def actor(seed):
        rng = random.Random(seed)
        files, ram = {"0": noise(seed, 30_000)}, bytearray(noise(seed, rng.choice([9, 300]) * PAGE))
        snapshot = await rig.stored({"ram": ram}, files)
        for cycle in range(6):
            checkout = await rig.cold(snapshot, shared=rng.random() < 0.3)
            layer, seen = checkout.layers["/w"], {}
            for folder in reversed([layer.upper, *layer.lowers]):
                seen |= files_in(folder)
            assert (files_in(checkout.ram_dir), seen) == ({"ram": ram}, files)
            name = str(cycle % 3)
            files[name] = rng.randbytes(30_000)
            (layer.upper / name).write_bytes(files[name])
            ram[: len(ram) * 2 // 3] = rng.randbytes(len(ram) * 2 // 3)
            snapshot = await rig.save(checkout, {"ram": ram}, replaces=snapshot)
            await checkout.close(keep=False)

    async def collector():
        repacked = 0
        while not actors.done():
            report = await rig.collect(thorough=True)
            assert report.refused is None
            repacked += report.repacked_packs
        return repacked

    actors = asyncio.gather(*map(actor, range(5)))
    _, *repacked = await asyncio.gather(actors, collector(), collector())
    assert sum(repacked) > 0
    assert await check(rig.repository, list(rig.pinned), read_data=True) == []
    await rig.release(*rig.pinned)
    await rig.collect()
    assert rig.packs() == {}


@both_stores
async def test_a_repacked_parent_still_serves_its_running_child(rig):
    files = {"kept": noise(0)}
    seed = await rig.stored({"ram": noise(1, 2 << 20)}, files)
    child = await rig.node.fresh(["/w"], {"/w": seed})
    snapshot = await rig.save(child)
    await rig.release(seed)
    assert (await rig.collect(grace=60)).repacked_packs == 0
    assert (await rig.collect()).repacked_packs == 1
    assert sum(rig.packs().values()) < 410_000
    snapshot = await rig.save(child, replaces=snapshot)
    assert files_in((await rig.cold(snapshot)).layers["/w"].lowers[0]) == files


async def test_a_thorough_pass_repacks_what_a_quick_one_passed_over(rig):
    seed = await rig.stored({"ram": noise(1, 80_000)}, {"kept": noise(0, 5000)})
    await rig.save(await rig.node.fresh(["/w"], {"/w": seed}))
    await rig.release(seed)
    assert (await rig.collect()).repacked_packs == 0
    assert (await rig.collect(thorough=True)).repacked_packs == 1


async def test_an_upload_that_lands_after_its_snapshot_was_given_up_is_refused_and_swept(rig):
    uploading, go_on = threading.Event(), threading.Event()
    rig.store.before_put = lambda key: (uploading.set(), go_on.wait(10))
    saving = asyncio.create_task(rig.stored({"ram": b"late"}))
    await asyncio.to_thread(uploading.wait)
    rig.pinned.clear()
    assert (await rig.collect(thorough=True)).forgotten_snapshots == 1
    go_on.set()
    with pytest.raises(StoreError, match="given up"):
        await saving
    await rig.collect(thorough=True, grace=60)
    assert len(rig.packs()) == 1
    await rig.collect(thorough=True)
    assert rig.packs() == {}


async def test_an_empty_or_foreign_catalog_deletes_nothing(rig, redis):
    await rig.stored({"ram": b"precious"})
    packs = rig.packs()
    rig.pinned.clear()
    await redis.flushall()
    for _ in ("empty", "foreign"):
        assert (await rig.collect(thorough=True)).refused
        with pytest.raises(WrongCatalog):
            await Repository.open(rig.store, RedisCatalog(redis), KEY)
        with pytest.raises(WrongCatalog):
            await rig.stored({"ram": b"more"})
        await RedisCatalog(redis).bind("another:store")
    assert rig.packs() == packs


@pytest.mark.parametrize("then", ["same process", "new process", "more saves"])
async def test_an_outdated_catalog_deletes_nothing_until_it_is_adopted(rig, redis, then):
    old = await rig.stored({"ram": noise(0)})
    backup = {key: await redis.dump(key) for key in await redis.keys()}
    await rig.stored({"ram": noise(1)})
    await rig.collect()
    await redis.flushall()
    for key, value in backup.items():
        await redis.restore(key, 0, value)
    collector = rig.collector
    if then == "new process":
        collector = Collector(await Repository.open(rig.store, RedisCatalog(redis), KEY))
    elif then == "more saves":
        await rig.release(await rig.stored(), await rig.stored())
    await rig.release(old)
    packs = rig.packs()
    for thorough in (False, True):
        assert "newer snapshots" in (await rig.collect(thorough, collector)).refused
    assert rig.packs() == packs
    await collector.adopt()
    await rig.collect(True, collector)
    assert rig.packs() == {}


@both_stores
@pytest.mark.parametrize("harm", ["missing", "cut off", "altered", "swapped"])
async def test_damage_is_named_and_never_restored(rig, harm):
    parent = await rig.stored({"ram": noise(0, 1 << 20)})
    (key,) = rig.packs()
    child = await rig.save(await rig.cold(parent), {"ram": noise(0, 1 << 20) + b"more"})
    before = rig.packs()
    bystander = await rig.stored({"ram": noise(1, 1 << 20)})
    (other,) = rig.packs().keys() - before
    data = rig.store.get(key)
    if harm == "missing":
        rig.store.delete([key])
    else:
        altered = data[:99] + bytes([data[99] ^ 1]) + data[100:]
        rig.store.put(
            key, {"cut off": data[:5000], "altered": altered, "swapped": rig.store.get(other)}[harm]
        )
    damage = await check(rig.repository, [parent, child, bystander], read_data=harm == "altered")
    assert [(found.snapshot, found.object) for found in damage] == [(parent, key), (child, key)]
    for shared in (False, True):
        with pytest.raises(Corrupt, match=key):
            await rig.cold(child, shared)


async def test_an_unknown_snapshot_is_damage(rig):
    assert [found.snapshot for found in await check(rig.repository, ["absent"], read_data=False)] == [
        "absent"
    ]
    with pytest.raises(Corrupt, match="absent"):
        await rig.cold("absent")
