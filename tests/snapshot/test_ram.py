import asyncio
import random

import numpy as np
import pytest

from snapshot import StoreError
from snapshot.content import pages
from tests.snapshot.rig import PAGE, files_in


def mutate(rng, data):
    at = rng.randrange(len(data) // PAGE + 1) * PAGE
    span = rng.choice([1, 3, 150]) * PAGE
    match rng.randrange(11):
        case 0:
            data[at : at + span] = rng.randbytes(span)
        case 1:
            data[at:at] = rng.randbytes(span)
        case 2:
            del data[at : at + span]
        case 3:
            data[at : at + span] = bytes(span)
        case 4:
            data[at:at] = data[:span]
        case 5:
            data += rng.randbytes(rng.randrange(PAGE))
        case _ if data:
            for _ in range(rng.choice([1, 30, 700])):
                data[rng.randrange(len(data))] ^= 0x80


@pytest.mark.parametrize(
    ("store", "seed"), [("s3", 0), *(("directory", n) for n in (1, 2, 3))], indirect=["store"]
)
async def test_any_history_of_ram_comes_back(rig, seed):
    rng = random.Random(seed)
    ram = {"pages.img": bytearray(rng.randbytes(seed << 20)), "small": bytearray(b"x"), "empty": bytearray()}
    checkout, snapshot = await rig.node.fresh([]), None
    for cycle in range(20):
        for _ in range(rng.randrange(4)):
            mutate(rng, ram[rng.choice(["pages.img", "pages.img", "small"])])
        snapshot = await rig.save(checkout, ram, replaces=snapshot, meta=b"%d" % cycle)
        await rig.collect(thorough=cycle % 5 == 0)
        cold = await rig.cold(snapshot, shared=rng.random() < 0.3)
        assert (cold.tier, cold.meta, files_in(cold.ram_dir)) == ("stored", b"%d" % cycle, ram)
        if cycle % 3 == 0:
            checkout, cold = cold, checkout
        await cold.close(keep=False)


async def test_moved_and_zero_pages_cost_nothing_and_go_in_one_put(rig, monkeypatch):
    monkeypatch.setattr(pages, "_SEGMENT", 512)
    rng = random.Random(0)
    heap = [rng.randbytes(PAGE) for _ in range(2000)]
    checkout = await rig.cold(await rig.stored({"pages.img": b"".join(heap)}))
    heap[700:700] = [rng.randbytes(PAGE), *[bytes(PAGE)] * 500]
    heap[:300] = reversed(heap[:300])
    puts = rig.store.puts
    snapshot = await rig.save(checkout, {"pages.img": b"".join(heap)})
    assert rig.stats.uploaded_bytes < 2 * PAGE
    assert rig.stats.held_bytes == len(heap) * PAGE
    assert rig.store.puts == puts + 1
    assert files_in((await rig.cold(snapshot)).ram_dir) == {"pages.img": b"".join(heap)}


async def test_small_changes_to_many_pages_upload_little_and_are_never_taken_for_none(rig):
    rng = random.Random(0)
    heap = bytearray(rng.randbytes(1000 * PAGE))
    snapshot = await rig.stored({"pages.img": heap})
    spots = [page * PAGE + rng.randrange(PAGE) for page in rng.sample(range(1000), 250)]
    for cycle in range(4):
        checkout = await rig.cold(snapshot)
        for spot in spots[: 250 - 50 * cycle]:
            heap[spot] ^= 1
        snapshot = await rig.save(checkout, {"pages.img": heap}, skip_unchanged=True)
        assert rig.stats.changed and rig.stats.uploaded_bytes < 10 * PAGE
        assert files_in((await rig.cold(snapshot)).ram_dir) == {"pages.img": heap}
    await rig.save(await rig.cold(snapshot), {"pages.img": heap}, skip_unchanged=True)
    assert not rig.stats.changed


async def test_equal_fingerprints_do_not_make_equal_pages(rig, monkeypatch):
    monkeypatch.setattr(pages, "_fingerprint", lambda block: np.zeros(len(block), np.uint64))
    checkout = await rig.cold(await rig.stored({"a": random.Random(0).randbytes(60 * PAGE)}))
    ram = {"a": random.Random(1).randbytes(60 * PAGE)}
    assert files_in((await rig.cold(await rig.save(checkout, ram))).ram_dir) == ram


async def test_storage_and_object_count_stay_bounded_under_scattered_writes(rig):
    rng = random.Random(0)
    heap = [rng.randbytes(PAGE) for _ in range(512)]
    checkout, snapshot = await rig.node.fresh([]), None
    for _ in range(80):
        for index in rng.sample(range(len(heap)), 24):
            heap[index] = rng.randbytes(PAGE)
        snapshot = await rig.save(checkout, {"pages.img": b"".join(heap)}, replaces=snapshot)
        await rig.collect()
        assert sum(rig.packs().values()) <= 2 * len(heap) * PAGE
        assert len(rig.packs()) <= 10


@pytest.mark.parametrize("size", [70_000, 700_000])
async def test_an_unchanged_actor_uploads_nothing_if_asked(rig, size):
    ram = {"state": b"x" * size}
    checkout = await rig.cold(await rig.stored(ram, {"file": b"1"}))
    puts = rig.store.puts
    await rig.save(checkout, ram, skip_unchanged=True)
    assert (rig.stats.changed, rig.store.puts) == (False, puts)
    upper = checkout.layers["/w"].upper
    for change in ((upper / "file").unlink, lambda: upper.chmod(0o700), (checkout.logs_dir / "log").touch):
        change()
        await rig.save(checkout, ram, skip_unchanged=True)
        assert rig.stats.changed
    await rig.save(checkout, {"state": b"y" * size}, skip_unchanged=True)
    assert rig.stats.changed
    for new_ram, meta in ((ram, b"new"), ({"state": ram["state"] + b"\0"}, b"new"), (None, b"new")):
        await rig.save(checkout, new_ram, meta=meta, skip_unchanged=True)
        assert rig.stats.changed


async def test_small_saves_share_puts_within_an_atespace_only(rig):
    checkouts = [await rig.node.fresh([]) for _ in range(24)]
    snapshots = await asyncio.gather(
        *(rig.save(c, {"state": b"%d" % n * 9999}, atespace="ab"[n % 2]) for n, c in enumerate(checkouts))
    )
    homes = [(await rig.repository.catalog.locate(snapshot)).pack for snapshot in snapshots]
    assert len(set(homes)) < 24
    assert not set(homes[::2]) & set(homes[1::2])
    for n, snapshot in enumerate(snapshots):
        assert files_in((await rig.cold(snapshot)).ram_dir) == {"state": b"%d" % n * 9999}


@pytest.mark.parametrize(("store", "size"), [("directory", PAGE), ("s3", 30 << 20)], indirect=["store"])
async def test_a_failed_save_leaves_the_checkout_usable_and_no_garbage(rig, size):
    def fail(key):
        raise StoreError("the store is full")

    ram = {"pages.img": random.Random(0).randbytes(size)}
    checkout = await rig.node.fresh([])
    rig.store.before_put = fail
    with pytest.raises(StoreError, match="full"):
        await rig.save(checkout, ram)
    await rig.release(*rig.pinned)
    rig.store.before_put = lambda key: None
    snapshot = await rig.save(checkout, ram)
    assert files_in((await rig.cold(snapshot)).ram_dir) == ram
    await rig.release(snapshot)
    await rig.collect()
    assert rig.packs() == {}


async def test_an_uncommitted_snapshot_is_nobodys_parent(rig):
    old, new = (random.Random(seed).randbytes(99 * PAGE) for seed in (0, 1))
    checkout = await rig.cold(await rig.stored({"a": old}))
    ram_dir = checkout.new_ram_dir()
    (ram_dir / "a").write_bytes(old + new)
    await checkout.save("uncommitted", atespace="default", ram_dir=ram_dir, meta=b"")
    checkout.finish_save(False)
    await rig.collect(thorough=True)
    snapshot = await rig.save(checkout, {"a": old + new})
    assert rig.stats.uploaded_bytes < len(new) + PAGE
    assert files_in((await rig.cold(snapshot)).ram_dir) == {"a": old + new}


async def test_a_save_outlives_the_loss_of_its_parent(rig):
    ram, files = {"a": random.Random(0).randbytes(99 * PAGE)}, {"f": random.Random(1).randbytes(300_000)}
    parent = await rig.stored(ram, files)
    checkout = await rig.node.checkout(parent, shared=True)
    await rig.release(parent)
    await rig.collect()
    snapshot = await rig.save(checkout, ram)
    cold = await rig.cold(await rig.save(checkout, ram, replaces=snapshot))
    assert (files_in(cold.ram_dir), files_in(cold.layers["/w"].lowers[0])) == (ram, files)
