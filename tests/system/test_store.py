"""Checking, collection, backups and upgrades, on one private cluster. The last test restarts it."""

import os
from contextlib import ExitStack, contextmanager

import pytest
import redis

import substrate
from bench.joined.node import copy_runsc
from substrate.cluster.redis_server import RedisServer
from substrate.provision.cache import remove_tree
from substrate.provision.programs import runsc
from tests.support.cluster import Cluster, ax
from tests.support.runsc import build_under, use_cache_without_runsc

DATA = os.urandom(300_000)


@pytest.fixture(scope="module")
def lifetime():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def cluster(lifetime, tmp_path_factory):
    home = tmp_path_factory.mktemp("store")
    yield lifetime.enter_context(Cluster(home, workers=1))
    lifetime.close()
    remove_tree(home)


def objects(home, folder="packs"):
    return set((home / "store" / folder).iterdir())


def stored(client, name):
    box = client.create(name)
    box.write_file("data", DATA)
    box.suspend()
    return box


def altered(data):
    """Every frame, but for the last one, which is all that a quick check reads."""
    return bytes(
        byte ^ (1 if 100 < at < len(data) - 5000 and at % 997 == 0 else 0) for at, byte in enumerate(data)
    )


def spoil_cache(cluster):
    copies = [path for path in (cluster.home / "cache").rglob("data") if path.is_file()]
    assert copies
    for path in copies:
        path.write_bytes(bytes(len(DATA)))


@contextmanager
def changed(paths, change):
    originals = {path: path.read_bytes() for path in paths}
    for path, data in originals.items():
        path.write_bytes(change(data))
    try:
        yield
    finally:
        for path, data in originals.items():
            path.write_bytes(data)


def test_gc_removes_a_deleted_actors_files_from_the_cache(cluster):
    def copies():
        return [folder for folder, _, names in os.walk(cluster.home / "cache") if "private-notes" in names]

    with cluster.connect() as client, client.create() as box:
        box.write_file("private-notes", "secret")
        with box.fork(1)[0] as child:
            child.exec(["touch", "private-notes"])
            child.suspend()
            box.suspend()
            assert copies()
    cluster.ax("gc")
    assert copies() == []


def test_damage_is_named_and_never_served_and_deleting_everything_leaves_only_images(cluster):
    with cluster.connect() as client:
        intact = stored(client, "intact")
        earlier = objects(cluster.home)
        box = stored(client, "box")
        client.create_template("golden", golden=True)
        with changed(objects(cluster.home) - earlier, altered):
            spoil_cache(cluster)
            assert intact.read_file("data") == DATA
            with pytest.raises(substrate.Corrupt):
                box.read_file("data")
            check = cluster.ax("check", "--read-data", check=False)
        assert check.returncode == 1 and "intact" not in check.stdout
        assert (
            "actor default/box: packs/" in check.stdout and "template default/golden: packs/" in check.stdout
        )
        assert box.read_file("data") == DATA

        with changed(
            [part for part in objects(cluster.home, "images") if part.suffix], lambda data: data[:-1]
        ):
            check = cluster.ax("check", check=False)
        assert check.returncode == 1 and "actor default/intact: images/" in check.stdout
        assert f"runsc build {runsc().build_id}: images/" in check.stdout

        for actor in client.actors():
            actor.delete()
        client.delete_template("golden")
        client.create_template("half-deleted", golden=True)
    with redis.Redis.from_url(RedisServer(cluster.home / "redis").url) as records:
        # As a crash leaves it between removing a template and releasing its snapshot.
        assert records.hdel("{ax}:templates", "default/half-deleted")
    cluster.ax("gc")
    assert objects(cluster.home) == set() and objects(cluster.home, "images")


def test_a_backup_outlives_collection_and_restores_under_a_newer_runsc(
    cluster, lifetime, tmp_path, monkeypatch
):
    home, file = cluster.home, tmp_path / "backup"
    with cluster.connect() as client:
        box = client.create("box")
        box.write_file("/tmp/in-ram", "x")
        box.write_file("data", DATA)
        box.suspend()
        client.put_secret("key", {"k": "hunter2"})
        token = cluster.ax("token", "create", "ci").stdout.strip()
        name = cluster.ax("backup", file).stdout.split()[2]
        box.write_file("data", "later")
        box.suspend()
        box.delete()
        stored(client, "newer")
        cluster.ax("gc")
    lifetime.close()

    packs = objects(home)
    assert "already holds" in ax(home, "restore", file, check=False).stderr
    for folder in ("redis", "cache"):
        remove_tree(home / folder)
    with pytest.raises(substrate.SetupError, match="records are empty"), Cluster(home):
        pass
    ax(home, "restore", file)

    older, newer = runsc(), copy_runsc(tmp_path / "gvisor")
    with open(newer, "ab") as binary:
        binary.write(b"\0")
    monkeypatch.setenv("AX_RUNSC", str(newer))
    use_cache_without_runsc(tmp_path / "other-cache", monkeypatch)  # Only the store has the older build now.
    with Cluster(home, workers=1, no_auth=True, allow_loopback=False) as restored:
        assert "--help" in restored.ax("gc", check=False).stderr and objects(home) == packs
        with substrate.connect(restored.endpoint.server, token=token) as client:
            (box,) = client.actors()
            for _ in range(2):  # The second wake shows which build the save recorded.
                assert box.read_file("/tmp/in-ram") == b"x"
                assert build_under(restored, box) == older.build_id
                box.suspend()
            restored.ax("resume", "actor", "box", "--boot")
            assert box.read_file("data") == DATA and box.exec(["ls", "/tmp"]).stdout == b""
            assert build_under(restored, box) == runsc().build_id != older.build_id
            assert (
                client.create(secret_env={"K": ("key", "k")}).exec(["printenv", "K"]).stdout == b"hunter2\n"
            )
        with substrate.connect(restored.endpoint.server, home=tmp_path) as anonymous:
            with pytest.raises(substrate.Unauthenticated):
                anonymous.get("box").request("GET", "/")
            for actor in anonymous.actors():
                actor.delete()
        restored.ax("gc", "--adopt")
        assert set() < objects(home) < packs
        restored.ax("backup", "--drop", name)
        assert objects(home) == set()
