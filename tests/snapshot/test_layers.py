import mmap
import os
import random
import stat
import sys
import time

import pytest

from snapshot import Limits, TooLarge
from snapshot.content import change_detection, chunking
from snapshot.content.walk import Cursor, remove_tree, walk
from snapshot.local.saving import DEEPEST_STACK
from snapshot.stored_files import log_sizes, read_log
from snapshot.transfer.reader import Reader
from tests.snapshot.rig import files_in, in_overlay, picture

NAMES = ["a", "b", "a b", "é", os.fsdecode(b"\xff\xfe"), "-\n", ".wh.x", "n" * 255]


def disturb(rng, root):
    everything = sorted(root.rglob("*"))
    folders = [root, *(path for path in everything if stat.S_ISDIR(path.lstat().st_mode))]
    files = [path for path in everything if stat.S_ISREG(path.lstat().st_mode)]
    path = rng.choice(folders) / rng.choice(NAMES)
    if path in folders:
        os.setxattr(path, "user.overlay.opaque", b"y")
        path.chmod(rng.choice([0o700, 0o1777, 0o2750]))
        return
    if path in files and rng.random() < 0.7:
        with open(path, "r+b") as file:
            file.seek(rng.randrange(400_000))
            file.write(rng.choice([b"!", bytes(200_000)]))
        return
    path.unlink(missing_ok=True)
    match rng.randrange(9):
        case 0 | 1:
            path.mkdir()
        case 2 | 3:
            path.write_bytes(rng.randbytes(rng.choice([0, 10, 70_000, 700_000])))
            os.setxattr(path, "user.note", rng.randbytes(3))
            path.chmod(rng.choice([0o644, 0o4755, 0o600]))
            os.utime(path, ns=(0, rng.randrange(-(10**18), 2 * 10**18)))
        case 4:
            path.symlink_to(rng.choice(["nowhere", os.fsdecode(b"../\xff")]))
        case 5 if others := [file for file in files if file != path]:
            path.hardlink_to(rng.choice(others))
        case 6:
            os.mknod(path, rng.choice([stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFCHR]) | 0o640, 0)


@pytest.mark.parametrize("seed", range(4))
async def test_any_history_of_files_comes_back(rig, seed):
    rng = random.Random(seed)
    checkout, snapshot = await rig.node.fresh(["/w", "/other"]), None
    for cycle in range(10):
        for _ in range(12):
            disturb(rng, checkout.layers[rng.choice(["/w", "/w", "/other"])].upper)
        snapshot = await rig.save(checkout, replaces=snapshot)
        await rig.collect(thorough=True)
        cold = await rig.cold(snapshot)
        for mount, layer in checkout.layers.items():
            assert picture(cold.layers[mount].upper) == picture(layer.upper)
        if cycle % 3 == 0:
            checkout = cold


async def test_a_real_overlay_looks_the_same_through_many_generations_of_forks(rig, tmp_path):
    base = tmp_path / "image"
    for name in "abc":
        (base / name / "a").mkdir(parents=True)
        (base / name / "a" / "from-image").write_text(name)
    look = "ls -R; find . -printf '%p %y %m %l\\n' | sort; find . -type f | sort | xargs -r cat"
    rng = random.Random(5)
    checkout, snapshot = await rig.node.fresh(["/w"]), None
    for generation in range(2 * DEEPEST_STACK + 3):
        steps = [f"echo {generation} > g{generation}; ln g{generation} h{generation}"]
        if generation < 2:  # leaves a whiteout in a folder that only the merged tree will have
            steps.append(f"mkdir -p own; rm -f own/*; touch own/{generation}")
        for _ in range(3):
            top, sub = rng.choice("abc"), rng.choice("ab")
            folder = (
                f"test -d {top} || rm -f {top}; mkdir -p {top}/{sub}; echo x >> {top}/{sub}/{generation % 3}"
            )
            steps.append(rng.choice([folder] * 4 + [f"rm -rf {top}", f"rm -rf {top}; echo file > {top}"]))
        expected = in_overlay(checkout.layers["/w"], base, "; ".join([*steps, look]))
        snapshot = await rig.save(checkout, replaces=snapshot)
        await checkout.close(keep=True)
        await rig.collect(thorough=True)
        assert in_overlay((await rig.cold(snapshot)).layers["/w"], base, look) == expected
        checkout = await rig.node.checkout(snapshot, shared=True)
        assert len(checkout.layers["/w"].lowers) <= DEEPEST_STACK


async def test_a_tree_deeper_than_any_path(rig):
    checkout = await rig.node.fresh(["/w"])
    with Cursor(checkout.layers["/w"].upper) as cursor:
        for _ in range(1200):
            os.mkdir("deep", dir_fd=cursor.descriptor)
            cursor.down(b"deep")
        os.symlink("bottom", "link", dir_fd=cursor.descriptor)
    cold = await rig.cold(await rig.save(checkout))
    assert [(found.depth, found.name) for found in walk(cold.layers["/w"].upper)][-1] == (1200, b"link")
    for each in (cold, checkout):
        remove_tree(each.layers["/w"].upper)
        assert not each.layers["/w"].upper.exists()


async def test_links_are_not_followed_and_holes_stay_holes(rig, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "secret").write_bytes(os.urandom(100_000))
    before = picture(outside)
    checkout = await rig.node.fresh(["/w"])
    upper = checkout.layers["/w"].upper
    (upper / "folder").symlink_to(outside)
    (upper / "file").symlink_to(outside / "secret")
    with open(upper / "sparse", "wb") as file:
        file.seek(1 << 39)
        file.write(b"middle")
        file.truncate(1 << 40)
    cold = await rig.cold(await rig.save(checkout))
    status = (cold.layers["/w"].upper / "sparse").stat()
    assert (status.st_size, status.st_blocks < 100, rig.stats.uploaded_bytes < 2000) == (1 << 40, True, True)
    await cold.close(keep=False)
    await rig.node.drop_unused()
    assert picture(outside) == before


@pytest.mark.parametrize("shared", [False, True])
async def test_an_insertion_into_a_big_file_uploads_little(rig, shared):
    data = random.Random(0).randbytes(6 << 20)
    checkout = await rig.node.checkout(await rig.stored(files={"big": data}), shared=shared)
    data = data[:1_000_000] + b"inserted" + data[1_000_000:]
    (checkout.layers["/w"].upper / "big").write_bytes(data)
    snapshot = await rig.save(checkout)
    assert rig.stats.uploaded_bytes < 300_000
    assert files_in((await rig.cold(snapshot)).layers["/w"].upper) == {"big": data}


async def test_only_changed_files_are_read_and_listed_again(rig, monkeypatch):
    rng = random.Random(0)
    snapshot = await rig.stored(files={f"file-{n}": rng.randbytes(100) for n in range(1500)})
    time.sleep(0.03)
    checkout = await rig.node.checkout(snapshot, shared=False)
    path = checkout.layers["/w"].upper / "file-7"
    status = path.stat()
    path.write_bytes(b"x" * 100)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    reads, split = [], chunking.split
    monkeypatch.setattr(chunking, "split", lambda *file: reads.append(file) or split(*file))
    snapshot = await rig.save(checkout)
    assert (len(reads), rig.stats.uploaded_bytes < 12_000) == (1, True)
    assert ((await rig.cold(snapshot)).layers["/w"].upper / "file-7").read_bytes() == b"x" * 100


async def test_a_write_through_an_old_mapping_is_saved(rig):
    checkout = await rig.node.fresh(["/w"])
    path = checkout.layers["/w"].upper / "db"
    path.write_bytes(b"0" * 4096)
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:1] = b"1"
        time.sleep(0.03)
        await rig.save(checkout)
        mapping[:1] = b"2"
    assert files_in((await rig.cold(await rig.save(checkout))).layers["/w"].upper)["db"][:1] == b"2"


async def test_a_mapping_through_an_overlay_shows_on_the_upper_file(rig, tmp_path):
    layer = (await rig.node.fresh(["/w"])).layers["/w"]
    (tmp_path / "image").mkdir()
    (tmp_path / "map.py").write_text(
        "import mmap, os, runpy\n"
        f"may_have_writer = runpy.run_path({change_detection.__file__!r})['may_have_writer']\n"
        f"upper = os.open('{layer.upper}/db', os.O_RDONLY)\n"
        "with open('db', 'r+b') as file, mmap.mmap(file.fileno(), 0):\n"
        "    print(may_have_writer(upper))\n"
        "print(may_have_writer(upper))\n"
    )
    script = f"echo 0 > db; {sys.executable} {tmp_path}/map.py"
    assert in_overlay(layer, tmp_path / "image", script).split() == ["True", "False"]


@pytest.mark.parametrize(("count", "size", "cause"), [(11, 1, "10 files"), (2, 60_000, "100,000 bytes")])
async def test_a_layer_past_a_limit_is_refused(rig, count, size, cause):
    checkout = await rig.new_node(limits=Limits(layer_bytes=100_000, layer_files=10)).fresh(["/w"])
    for n in range(count):
        (checkout.layers["/w"].upper / str(n)).write_bytes(b"x" * size)
    with pytest.raises(TooLarge, match=f"/w .* {cause}"):
        await rig.save(checkout)
    (checkout.layers["/w"].upper / "0").unlink()
    assert len(files_in((await rig.cold(await rig.save(checkout))).layers["/w"].upper)) == count - 1


async def test_a_seed_is_shared_and_outlived(rig):
    files = {"big": random.Random(0).randbytes(1 << 20)}
    seed = await rig.stored({"ram": b"unused"}, files)
    first = await rig.node.fresh(["/w", "/other"], {"/w": seed})
    second = await rig.node.checkout(await rig.stored(), shared=False, layers=["/w"], seeds={"/w": seed})
    assert (first.tier, first.ram_dir, first.layers["/other"].lowers) == ("new", None, [])
    assert first.layers["/w"].lowers == second.layers["/w"].lowers
    snapshot = await rig.save(second, skip_unchanged=True)
    assert 0 < rig.stats.uploaded_bytes < 1000
    await rig.release(seed)
    await rig.collect(thorough=True)
    assert files_in((await rig.cold(snapshot)).layers["/w"].lowers[0]) == files


async def test_a_seed_with_hard_links_can_be_saved(rig):
    data, prepared = random.Random(0).randbytes(1 << 20), await rig.node.fresh(["/w"])
    (prepared.layers["/w"].upper / "big").write_bytes(data)
    os.link(prepared.layers["/w"].upper / "big", prepared.layers["/w"].upper / "again")
    seed = await rig.save(prepared)
    snapshot = await rig.save(await rig.node.fresh(["/w"], {"/w": seed}))
    assert rig.stats.uploaded_bytes < 10_000
    await rig.release(seed)
    await rig.collect(thorough=True)
    assert files_in((await rig.cold(snapshot)).layers["/w"].upper) == {"big": data, "again": data}


async def test_logs_are_read_without_a_checkout(rig):
    log = random.Random(0).randbytes(2_500_000)
    checkout = await rig.node.fresh(["/w"])
    (checkout.logs_dir / "out").write_bytes(log[:-10])
    checkout = await rig.cold(await rig.save(checkout), shared=True)
    with open(checkout.logs_dir / "out", "ab") as file:
        file.write(log[-10:])
    snapshot = await rig.save(checkout, meta=b"meta")
    assert rig.stats.uploaded_bytes < 150_000
    manifest = await Reader(rig.repository).manifest(snapshot)
    assert (manifest.meta, manifest.ram, list(manifest.layers)) == (b"meta", None, ["/w"])
    assert await log_sizes(rig.repository, snapshot) == {"out": len(log)}
    for offset in (0, 1, 1_234_567, len(log), len(log) + 1):
        assert (
            b"".join([part async for part in read_log(rig.repository, snapshot, "out", offset)])
            == log[offset:]
        )
    assert [part async for part in read_log(rig.repository, snapshot, "absent", 0)] == []
