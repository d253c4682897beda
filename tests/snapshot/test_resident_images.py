"""The RAM image that a resident keeps on disk between its periodic saves."""

import os
import random

import pytest

from tests.snapshot.rig import PAGE, files_in

HEAP = random.Random(0).randbytes(400 * PAGE)


def run_on():
    pass


def changed(rng, data):
    data = bytearray(data)
    for _ in range(rng.randrange(8)):
        at, size = rng.randrange(len(data) // PAGE + 1) * PAGE, rng.randrange(1, 12) * PAGE
        other = rng.randrange(len(data) // PAGE + 1) * PAGE
        new = rng.choice([rng.randbytes(size), bytes(size), data[other : other + size], b""])
        data[at : at + rng.choice([0, size])] = new
        data[other : other + 3] = rng.randbytes(3)
    return bytes(data) + rng.randbytes(rng.choice([0, 0, 100]))


def images(checkout):
    checkout._image.settle()
    return list(checkout.logs_dir.parent.glob("ram*"))


@pytest.mark.parametrize("seed", range(3))
async def test_any_history_of_a_residents_ram_comes_back_from_store_and_cache(rig, seed):
    rng = random.Random(seed)
    checkout, snapshot, ram = await rig.node.fresh([]), None, {"pages": HEAP, "kernel": b"k", "empty": b""}
    for _ in range(25):
        ram = {**ram, "pages": changed(rng, ram["pages"]), "kernel": rng.randbytes(rng.choice([0, 9, 9000]))}
        if rng.random() < 0.1 and not ram.pop("extra", None):
            ram["extra"] = b"x"
        snapshot = await rig.save(checkout, ram, replaces=snapshot, then=run_on)
        assert files_in((await rig.cold(snapshot)).ram_dir) == ram
        if rng.random() < 0.2:
            await checkout.close(keep=True)
            checkout = await rig.node.checkout(snapshot, shared=False)
            assert (checkout.tier, files_in(checkout.ram_dir)) == ("cached", ram)


async def test_a_periodic_save_leaves_only_its_changed_pages_to_be_written_to_disk(rig, monkeypatch):
    checkout = await rig.node.fresh([])
    await rig.save(checkout, {"pages": HEAP}, then=run_on)
    first, written, write = images(checkout), [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *args: written.append(write(*args)) or written[-1])
    for count in (1, 2):
        await rig.save(checkout, {"pages": os.urandom(count * PAGE) + HEAP}, then=run_on)
        assert images(checkout) == first
        assert rig.stats.uploaded_bytes < 4 * PAGE
    assert sum(written) == 3 * PAGE


async def test_the_image_that_a_sandbox_started_from_is_never_changed(rig):
    checkout = await rig.node.checkout(await rig.stored({"pages": HEAP}), shared=False)
    with open(checkout.ram_dir / "pages", "rb") as held:
        for count in (1, 2, 3):
            await rig.save(checkout, {"pages": os.urandom(count * PAGE) + HEAP[PAGE:]}, then=run_on)
        await checkout.close(keep=True)
        assert held.read() == HEAP


@pytest.mark.parametrize("failing", ["update", "eviction"])
async def test_a_full_disk_costs_at_most_a_download(rig, monkeypatch, failing):
    checkout, ram = await rig.node.fresh([]), {"pages": b"n" * PAGE + HEAP}
    await rig.save(checkout, {"pages": HEAP}, then=run_on)
    with monkeypatch.context() as patch:
        if failing == "update":
            patch.setattr(os, "pwrite", lambda *_: 0)
        snapshot = await rig.save(checkout, ram, then=run_on)
        (image,) = images(checkout)
    if failing == "eviction":
        image.with_name(image.name + "-ordered").mkdir()
    await checkout.close(keep=True)
    woken = await rig.node.checkout(snapshot, shared=False)
    assert (woken.tier, files_in(woken.ram_dir)) == ("cached" if failing == "update" else "stored", ram)


async def test_residents_give_up_as_many_images_as_a_full_disk_needs(rig):
    starting = await rig.node.checkout(await rig.stored({"pages": HEAP}), shared=False)
    residents = {}
    for _ in range(3):
        checkout = await rig.node.fresh([])
        residents[checkout] = await rig.save(checkout, {"pages": HEAP}, then=run_on)
    await rig.node.drop_ram_images(len(HEAP) + PAGE * 10)
    saved, evicted = [checkout for checkout in residents if not images(checkout)]
    assert files_in(starting.ram_dir) == {"pages": HEAP}
    await evicted.close(keep=True)
    for snapshot in (await rig.save(saved, {"pages": HEAP}, then=run_on), residents[evicted]):
        assert files_in((await rig.node.checkout(snapshot, shared=False)).ram_dir) == {"pages": HEAP}
