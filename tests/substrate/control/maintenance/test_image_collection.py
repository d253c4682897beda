"""Collecting images from a real store, with records in a real Redis."""

import asyncio
import os
import random
import time
from types import SimpleNamespace

import pytest
from redis.asyncio import Redis

from scheduler.records.scripts import KEY
from snapshot import Corrupt, Repository, open_store
from substrate.control.actors.templates import StoredTemplate
from substrate.control.maintenance.image_collection import ImageCollection
from substrate.errors import ImageError, NotFound, Unavailable
from substrate.images import ImageCache, eviction
from substrate.images.image import host_path
from substrate.proto import control_pb2 as pb
from substrate.storage import keys
from substrate.storage.backups.pins import Backups
from substrate.storage.catalog import RedisCatalog
from substrate.storage.image_catalog import ImageCatalog
from substrate.storage.images import StoredImages
from substrate.storage.table import Table
from tests.support.images import format_1
from tests.support.registry import layer

CACHE_KEY = "c" * 64


async def call(work):
    """As a call to the server runs: in a task of its own, whose end releases what it held."""
    result = await asyncio.create_task(work)
    await asyncio.sleep(0)  # For the task's callbacks.
    return result


@pytest.fixture
async def rig(redis_url, tmp_path):
    async with Redis.from_url(redis_url) as redis:
        await redis.hset(KEY["term"], "number", 1)
        repository = await Repository.open(
            open_store(str(tmp_path / "store")), RedisCatalog(redis), bytes(32)
        )
        catalog = ImageCatalog(redis, images := StoredImages(repository, redis, tmp_path / "cache"), "0" * 64)
        collection = ImageCollection(
            redis, repository, catalog, backups := Backups(redis, bytes(32)), lambda: 1, None
        )

        async def make(content, parent=None, name=None):
            (tar := tmp_path / f"{id(asyncio.current_task())}.tar").write_bytes(layer({content: b"x"}))
            image = await catalog.derive("team", parent, [await images.put_layer(tar)])
            if name:
                await catalog.name("team", name, image)
            return image

        async def is_stored(image):
            try:
                await StoredImages(repository, redis).check(image.digest, True, set())
            except Corrupt:
                return False
            return True

        async def back_up():
            async with backups.taking() as (backup, pieces):
                async for _ in pieces:
                    pass
            return backup.name

        def objects():
            return list((tmp_path / "store" / "images").iterdir())

        yield SimpleNamespace(**locals(), collect=collection.collect)


def spec_of(image):
    return pb.ActorSpec(image_digest=image.digest).SerializeToString()


def age(paths, seconds):
    for path in paths:
        os.utime(path, (time.time() - seconds,) * 2)


async def test_each_kind_of_record_keeps_its_image_and_its_layers(rig):
    base = await call(rig.make("base"))
    named = await call(rig.make("named", base.digest, "app:latest"))
    of_actor, of_template, unused = [await call(rig.make(name, base.digest)) for name in "abc"]
    await rig.redis.hset(KEY["blobs"], "spec", spec_of(of_actor))
    templates = Table(rig.redis, "template", StoredTemplate)
    await templates.put("team", "template", StoredTemplate(b"", spec_of(of_template), 0))
    backup = await rig.back_up()
    assert await rig.collect(grace=3600) == 0

    async def survivors():
        await rig.collect()
        return [await rig.is_stored(each) for each in (named, of_actor, of_template, unused)]

    assert await survivors() == [True, True, True, False]
    await rig.catalog.names.remove("team", "app:latest")
    await rig.redis.delete(KEY["blobs"])
    await templates.remove("team", "template")
    assert await survivors() == [True, True, True, False]
    await rig.backups.drop(backup)
    assert not any(await survivors()) and rig.objects() == []
    with pytest.raises(ImageError, match="has no image"):
        await rig.catalog.require("team", named.digest)


async def test_steps_stay_during_a_build_and_while_an_image_has_their_layers(rig):
    shared, own = await call(rig.make("shared")), await call(rig.make("own"))
    await call(rig.make("top", shared.digest, "app:latest"))
    await rig.catalog.keep_step("team", CACHE_KEY, shared)
    await rig.catalog.keep_step("team", "d" * 64, own)
    with rig.catalog.building("team"):
        assert await rig.collect() == 0
    with rig.catalog.building("other"):
        assert await rig.collect() > 0
    assert await rig.catalog.find_step("team", CACHE_KEY) == shared
    with pytest.raises(NotFound):
        await rig.catalog.find_step("team", "d" * 64)


async def test_what_release_0_1_0_stored_opens_and_goes_only_when_no_backup_may_need_it(rig, tmp_path):
    old = format_1(tmp_path, {"file": b"old"})
    await rig.images.file(old.digest).put(old.folder / "image.tar.zst")
    await rig.images.file("runsc:build").put(old.folder / "image.json")
    await rig.redis.hset(keys.RUNSC_BUILDS, "build", "binary")
    assert await rig.collect() == 0, "another process may be about to record it"
    age(rig.objects(), 86400)
    await rig.redis.hset(keys.BACKUPS, "old", time.time() - 7200)
    assert await rig.collect() == 0
    await rig.backups.drop("old")

    image = await call(rig.make("new", old.digest, "app:latest"))
    await rig.collect()
    node = await StoredImages(rig.repository, rig.redis, tmp_path / "node").get(image.digest)
    assert host_path(node, "/file").read_bytes() == b"old"
    await rig.catalog.names.remove("team", "app:latest")
    await rig.collect()
    assert not await rig.is_stored(old) and await rig.images.file("runsc:build").exists()


async def test_an_image_that_is_wanted_as_its_deletion_begins_is_made_again(rig, monkeypatch):
    image, delete, loop = await call(rig.make("a")), rig.repository.store.delete, asyncio.get_running_loop()
    again = []

    async def begin():
        again.append(asyncio.create_task(rig.make("a", name="app:latest")))
        while not any(rig.images.holds._by_task.values()):
            await asyncio.sleep(0.001)

    def delete_late(names):
        if not again:
            asyncio.run_coroutine_threadsafe(begin(), loop).result()
        delete(names)

    monkeypatch.setattr(rig.repository.store, "delete", delete_late)
    await rig.collect()
    assert await again[0] == image and await rig.is_stored(image)


async def test_images_that_come_and_go_beside_collection_are_whole_while_named(rig):
    async def churn(seed):
        rng, name = random.Random(seed), f"app:{seed}"
        for _ in range(10):
            image = await call(rig.make(rng.choice("ab"), name=name))
            assert await rig.is_stored(image)
            await rig.catalog.names.remove("team", name)
            await asyncio.sleep(rng.random() / 50)

    users, freed = asyncio.gather(*map(churn, range(3))), 0
    while not users.done():
        freed += await rig.collect()
    await users
    assert freed + await rig.collect() and rig.objects() == []


async def test_a_deposed_leader_deletes_nothing(rig):
    image = await call(rig.make("a"))
    await rig.redis.hset(KEY["term"], "number", 2)
    with pytest.raises(Unavailable):
        await rig.collect()
    assert await rig.is_stored(image)


async def test_an_image_that_left_the_store_leaves_the_node(rig, monkeypatch):
    monkeypatch.setattr(eviction, "RESERVE_BYTES", 0)
    named, unused = await call(rig.make("a", name="app:latest")), await call(rig.make("b"))
    await rig.collect()
    age([each.folder / eviction.USED for each in (named, unused)], eviction.MIN_IDLE_SECONDS + 1)
    await rig.images.evict()
    assert ImageCache(named.folder.parent).find(named.digest) and not unused.lowers[0].exists()
