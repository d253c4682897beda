import asyncio
import json
import os
import random
import shutil
import socket
import stat
from pathlib import Path

import pytest

from snapshot import (
    Corrupt,
    NewerFormat,
    Repository,
    Snapshots,
    StoreError,
    WrongCatalog,
    WrongKey,
    open_store,
)
from snapshot.format.records import Manifest, decode_manifest, encode_manifest
from snapshot.maintenance.checking import check
from snapshot.transfer.images import StoredImage
from substrate.storage.catalog import RedisCatalog
from tests.snapshot.rig import KEY, PAGE, files_in

FIXTURES = Path(__file__).parent / "fixtures"


async def open_fixture(name, redis, tmp_path):
    shutil.copytree(FIXTURES / name / "store", tmp_path / "store")
    for key, value in json.loads((FIXTURES / name / "redis.json").read_text()).items():
        await redis.hset(key, mapping={bytes.fromhex(k): bytes.fromhex(v) for k, v in value.items()})
    return await Repository.open(open_store(str(tmp_path / "store")), RedisCatalog(redis), KEY)


async def test_edited_pages_of_format_1_still_open(redis, tmp_path):
    snapshots = Snapshots(
        await open_fixture("format-1-edits", redis, tmp_path), tmp_path / "cache", 1 << 30, "t"
    )
    heap = bytearray(b"".join(bytes([n]) * PAGE for n in range(30)))
    heap[5] = heap[9 * PAGE + 70] = 0xFF
    assert files_in((await snapshots.checkout("snapshot-0000003", shared=False)).ram_dir) == {
        "pages.img": heap
    }


async def test_format_1_still_opens(redis, tmp_path):
    repository = await open_fixture("format-1", redis, tmp_path)
    assert await check(repository, ["child"], read_data=True) == []
    checkout = await Snapshots(repository, tmp_path / "cache", 1 << 30, "test").checkout(
        "child", shared=False
    )
    layer = checkout.layers["/workspace"]
    (lower,) = layer.lowers
    assert checkout.meta == b"meta"
    assert files_in(checkout.ram_dir) == {"pages.img": b"a" * PAGE + bytes(PAGE) + b"tail"}
    assert files_in(checkout.logs_dir) == {"out": b"a line\n"}
    assert (lower / "folder/file").read_bytes() == b"sealed"
    assert (lower / "folder/file").samefile(lower / "hard")
    assert ((lower / "hard").stat().st_mode, (lower / "hard").stat().st_mtime_ns) == (0o100751, 10**18 + 1)
    assert os.readlink(lower / "soft") == "folder/file"
    assert stat.S_ISCHR((layer.upper / "hard").lstat().st_mode)
    assert os.getxattr(layer.upper / "folder", "user.overlay.opaque") == b"y"
    assert (layer.upper / os.fsdecode(b"\xff")).read_bytes() == bytes(1 << 20) + b"own"
    async with StoredImage(repository, "sha256:0").downloaded(tmp_path) as archive:
        assert archive.read_bytes() == b"archive"


async def test_a_wrong_key_or_store_or_a_newer_format_is_refused(rig, redis, tmp_path):
    await rig.stored()
    catalog = RedisCatalog(redis)
    for key in (b"another key of enough bytes", b""):
        with pytest.raises(WrongKey, match="key"):
            await Repository.open(rig.store, catalog, key)
    with pytest.raises(WrongCatalog, match="elsewhere"):
        await Repository.open(open_store(str(tmp_path / "elsewhere")), catalog, KEY)
    for header, error in ((b'{"format": 2}', NewerFormat), (b"\xff", Corrupt)):
        rig.store.put("header.json", header)
        with pytest.raises(error):
            await Repository.open(rig.store, catalog, KEY)
    with pytest.raises(NewerFormat):
        decode_manifest(b"\x02" + encode_manifest(Manifest())[1:])


async def test_processes_that_start_together_agree_on_the_header(store, redis):
    await asyncio.gather(*(Repository.open(store, RedisCatalog(redis), KEY) for _ in range(8)))
    header = json.loads(store.get("header.json"))
    assert (await RedisCatalog(redis).state()).binding == f"{header['id']}:{header['key_check']}"


async def test_the_store_holds_no_plain_text(rig):
    secret = random.Random(0).randbytes(32).hex()
    await rig.stored({secret: secret.encode()}, {secret: secret.encode()}, meta=secret.encode())
    (key,) = rig.packs()
    assert secret.encode() not in rig.store.get(key)
    assert b"\x28\xb5\x2f\xfd" not in rig.store.get(key)


@pytest.mark.parametrize("store", ["directory", "s3"], indirect=True)
async def test_images_come_back_whole_or_not_at_all(rig, tmp_path):
    archive, scratch, image = (
        tmp_path / "archive",
        tmp_path / "scratch",
        StoredImage(rig.repository, "sha256:ab"),
    )
    archive.write_bytes(random.Random(0).randbytes(9 << 20))
    assert not await image.exists()
    await image.put(archive)
    await rig.collect(thorough=True)
    assert await image.exists()
    async with image.downloaded(scratch) as copy:
        assert copy.read_bytes() == archive.read_bytes()
    _, first, second, _ = sorted(found.key for found in rig.store.list("images"))
    rig.store.put(first, rig.store.get(second))
    with pytest.raises(Corrupt):
        async with image.downloaded(scratch):
            pass
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("store", ["directory", "s3"], indirect=True)
def test_stores_agree_on_ranges_and_absence(store):
    store.put("packs/a", b"0123456789")
    assert [store.get("packs/a", *span) for span in ((), (2, 3), (8, 9), (20, 1))] == [
        b"0123456789",
        b"234",
        b"89",
        b"",
    ]
    assert [(found.key, found.size) for found in store.list("packs")] == [("packs/a", 10)]
    store.delete(["packs/a", "packs/b"])
    assert (store.get("packs/a"), store.get("packs/a", 1, 1), list(store.list("packs"))) == (None, None, [])


def test_a_store_that_cannot_be_used_says_why(s3_url, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    for url, cause in (("gs://x", "s3://"), ("s3://", "no bucket"), (str(tmp_path / "file"), "exists")):
        with pytest.raises(StoreError, match=cause):
            open_store(url)
    with pytest.raises(StoreError, match="'no-such-bucket' does not exist"):
        open_store("s3://no-such-bucket/x").get("header.json")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(StoreError, match="Could not connect"):
            open_store(s3_url).get("header.json")


def test_missing_keys_are_not_sought_from_a_metadata_service(s3_url, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as service:
        address = f"http://127.0.0.1:{service.getsockname()[1]}"
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", address)
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", address)
        monkeypatch.setenv("AWS_DEFAULTS_MODE", "auto")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
            monkeypatch.delenv(name)
        with pytest.raises(StoreError, match="AWS_ACCESS_KEY_ID"):
            open_store(s3_url)
        service.setblocking(False)
        with pytest.raises(BlockingIOError):
            service.accept()
