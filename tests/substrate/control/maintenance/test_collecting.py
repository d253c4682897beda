from types import SimpleNamespace

import pytest
from redis.asyncio import Redis

from snapshot import Repository, open_store
from substrate.control.maintenance.checking import Check
from substrate.control.maintenance.collecting import (
    THOROUGH_SECONDS,
    Collection,
    Pass,
    is_thorough_due,
)
from substrate.storage import keys
from substrate.storage.backups.pins import Backups
from substrate.storage.catalog import RedisCatalog
from tests.snapshot.rig import KEY, Rig


@pytest.fixture
async def parts(redis_url, tmp_path):
    async with Redis.from_url(redis_url) as redis:
        rig = Rig(
            await Repository.open(open_store(str(tmp_path / "store")), RedisCatalog(redis), KEY), tmp_path
        )

        async def referenced(snapshots):
            return rig.pinned & set(snapshots)

        async def released(limit):
            return []

        async def release_strays():
            pass

        scheduler = SimpleNamespace(referenced=referenced, released=released)
        yield rig, redis, Collection(redis, scheduler, rig.repository, Backups(redis, KEY), release_strays)


def test_a_thorough_pass_needs_both_an_hour_and_a_write():
    assert is_thorough_due(Pass(0, 1), Pass(THOROUGH_SECONDS, 2))
    assert not is_thorough_due(Pass(0, 1), Pass(THOROUGH_SECONDS - 1, 2))
    assert not is_thorough_due(Pass(0, 1), Pass(100 * THOROUGH_SECONDS, 1))


async def test_a_snapshot_that_nobody_released_goes_in_the_pass_that_comes_by_itself(parts):
    rig, redis, collection = parts
    await rig.stored({"ram": b"x"})
    rig.pinned.clear()
    await collection.collect_as_due()
    assert rig.packs()
    await redis.set(keys.LAST_COLLECTION, b'{"at": 0, "registrations": 0}')
    await collection.collect_as_due()
    assert not rig.packs()


async def test_a_snapshot_that_is_replaced_during_a_check_is_no_damage(parts):
    rig, _, collection = parts
    replaced, lost = await rig.stored({"ram": b"x"}), await rig.stored({"ram": b"y"})
    await rig.release(replaced)
    await rig.repository.forget([lost])
    check = Check(None, rig.repository, None, None, None, collection, None, read_data=False)
    found = await check._snapshots({replaced: ["actor a"], lost: ["actor b"]})
    assert [damage.affects for damage in found] == ["actor b"]
