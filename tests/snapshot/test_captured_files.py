"""Saves during which the sandbox runs on."""

import asyncio
import mmap
import os
import random
import shutil
from types import SimpleNamespace

import pytest

from snapshot import Limits, StoreError, TooLarge
from snapshot.content import change_detection
from snapshot.local import captured_files
from snapshot.maintenance.checking import check
from tests.snapshot.rig import files_in, picture

DATA = random.Random(0).randbytes(20_000)
LARGE = random.Random(1).randbytes(1 << 20)


async def settle():
    """Wait until the stamps of the files written so far can be trusted."""
    await asyncio.sleep(1.2 * change_detection._TICK / 1e9)


def disturb(rng, root):
    folders = [root, *sorted(path for path in root.rglob("*") if path.is_dir() and not path.is_symlink())]
    files = sorted(path for path in root.rglob("*") if path.is_file() and not path.is_symlink())
    new = rng.choice(folders) / f"{rng.getrandbits(48):x}"
    action = rng.randrange(12) if files else 0
    file = rng.choice(files) if files else None
    if action < 3:
        new.write_bytes(rng.randbytes(rng.choice([0, 10, 5000, 200_000])))
    elif action < 6:
        with open(file, "r+b") as opened:  # In place, at the end, or past a hole.
            size = file.stat().st_size
            opened.seek([rng.randint(0, size), size, size + 70_000][action - 3])
            opened.write(rng.randbytes(9))
    elif action == 6:
        os.truncate(file, rng.randrange(100_000))
    elif action == 7:
        rng.choice([os.link, os.rename])(file, new)
    elif action == 8:
        new.mkdir()
        os.setxattr(rng.choice([new, file]), "user.note", rng.randbytes(4))
    elif action == 9:
        file.unlink()
        rng.choice([os.mkfifo, lambda path: path.symlink_to("nowhere"), lambda path: None])(file)
    elif action == 10:
        file.chmod(rng.choice([0o600, 0o755]))
    elif len(folders) > 1:
        shutil.rmtree(rng.choice(folders[1:]))


def seen(checkout):
    logs = picture(checkout.logs_dir)
    del logs["."]
    return picture(checkout.layers["/w"].upper), logs


@pytest.mark.parametrize("seed", range(4))
async def test_what_is_restored_is_what_was_captured(rig, seed):
    rng = random.Random(seed)
    checkout, snapshot = await rig.node.fresh(["/w"]), None

    def run():
        for _ in range(rng.randrange(6)):
            disturb(rng, rng.choice([checkout.logs_dir, *[checkout.layers["/w"].upper] * 3]))

    for _ in range(14):
        run()
        if rng.random() < 0.7:
            await settle()
        if rng.random() < 0.2:
            assert await checkout.capture_files()
            run()
            checkout.abandon_save()
        expected, ram = seen(checkout), {"ram": rng.randbytes(5000)}
        snapshot = await rig.save(checkout, ram, replaces=snapshot, then=run if rng.random() < 0.8 else None)
        await rig.collect()
        restored = await rig.cold(snapshot)
        assert (seen(restored), files_in(restored.ram_dir)) == (expected, ram)


async def saved_file(rig, data=DATA):
    checkout = await rig.node.fresh(["/w"])
    (file := checkout.layers["/w"].upper / "file").write_bytes(data)
    await settle()
    return checkout, file, await rig.save(checkout)


async def restored_files(rig, snapshot):
    return files_in((await rig.cold(snapshot)).layers["/w"].upper)


async def test_only_changed_files_are_copied_and_only_changed_chunks_uploaded(rig, monkeypatch):
    checkout, file, _ = await saved_file(rig, LARGE)
    copied, copy = [], captured_files._copy_range
    monkeypatch.setattr(captured_files, "_copy_range", lambda *args: copied.append(copy(*args)) or copied[-1])
    await rig.save(checkout, then=lambda: None, skip_unchanged=True)
    assert (copied, rig.stats.changed) == ([], False)
    with open(file, "r+b") as opened:
        opened.write(b"new")
        opened.truncate(1 << 30)
    await rig.save(checkout, then=file.unlink)
    assert sum(copied) == len(LARGE)
    assert rig.stats.uploaded_bytes < 150_000


async def test_a_write_through_an_old_mapping_just_after_the_capture_is_in_the_next_save(rig):
    checkout, file, _ = await saved_file(rig)
    with open(file, "r+b") as opened, mmap.mmap(opened.fileno(), 0) as mapping:
        mapping[:1] = b"1"
        await settle()
        first = await rig.save(checkout, then=lambda: mapping.write(b"2"))
        second = await rig.save(checkout, then=lambda: None)
    assert [(await restored_files(rig, each))["file"][:1] for each in (first, second)] == [b"1", b"2"]


@pytest.mark.parametrize("change", [os.unlink, lambda file: file.write_bytes(DATA[::-1])])
async def test_a_file_that_changes_before_it_leaves_a_retired_pack_stays_in_it(rig, change):
    checkout, file, parent = await saved_file(rig)  # So small that each save retires its packs.
    child = await rig.save(checkout, replaces=parent, then=lambda: change(file))
    await rig.collect(thorough=True)
    assert await check(rig.repository, [child], read_data=True) == []
    assert await restored_files(rig, child) == {"file": DATA}


async def test_a_lost_parent_is_made_up_for_or_else_the_next_save_is_paused(rig):
    checkout, file, parent = await saved_file(rig, LARGE)
    await rig.release(parent)
    child = await rig.save(checkout, then=lambda: file.with_name("later").touch())
    await rig.collect()
    assert await restored_files(rig, child) == {"file": LARGE}
    await rig.release(child)
    with pytest.raises(StoreError, match="given up"):
        await rig.save(checkout, then=lambda: file.write_bytes(DATA))
    assert not await checkout.capture_files()
    assert await restored_files(rig, await rig.save(checkout)) == {"file": DATA, "later": b""}
    assert await checkout.capture_files()


async def test_a_failed_save_leaves_neither_its_files_nor_its_image_to_the_next(rig):
    checkout, file, _ = await saved_file(rig)

    def fail(key):
        raise StoreError("down")

    rig.store.before_put = fail
    with pytest.raises(StoreError, match="down"):
        await rig.save(checkout, {"ram": b"old"}, then=lambda: file.write_bytes(b"later"))
    assert list(checkout.logs_dir.parent.glob("ram-*")) == []
    rig.store.before_put = lambda key: None
    assert await restored_files(rig, await rig.save(checkout)) == {"file": b"later"}


@pytest.mark.parametrize("limits", [Limits(layer_bytes=1000), Limits(layer_files=0)])
async def test_files_past_a_limit_are_not_captured_and_the_save_says_why(rig, limits):
    checkout = await rig.new_node(limits=limits).fresh(["/w"])
    (checkout.layers["/w"].upper / "file").write_bytes(DATA)
    assert not await checkout.capture_files()
    with pytest.raises(TooLarge):
        await rig.save(checkout)


async def test_a_disk_with_no_room_for_copies_still_saves(rig, monkeypatch):
    checkout, file, _ = await saved_file(rig)
    file.write_bytes(LARGE)
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_bavail=len(LARGE), f_frsize=1))
    assert not await checkout.capture_files()
    assert await restored_files(rig, await rig.save(checkout)) == {"file": LARGE}


@pytest.mark.parametrize("saves", [1, 2])
async def test_an_actor_that_has_not_run_since_its_capture_leaves_a_whole_cache_entry(rig, saves):
    checkout, file, _ = await saved_file(rig)
    file.write_bytes(LARGE)
    snapshot = await rig.save(checkout, {"ram": LARGE}, then=lambda: None)
    for _ in range(saves - 1):
        await rig.save(checkout, {"ram": LARGE}, then=lambda: None, skip_unchanged=True)
        assert not rig.stats.changed
    await checkout.close(keep=True)
    woken = await rig.node.checkout(snapshot, shared=False)
    assert (woken.tier, files_in(woken.ram_dir)) == ("cached", {"ram": LARGE})
    assert files_in(woken.layers["/w"].upper) == {"file": LARGE}
