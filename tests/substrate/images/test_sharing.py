"""Layers that images share: in a registry, in the store, and on a node's disk."""

import gzip
import os
import random
import stat
import time

import pytest

from snapshot.transfer.images import _PART_BYTES
from substrate.errors import ImageError
from substrate.images import ImageCache, eviction, image_folders, layers
from substrate.images import manifest as manifests
from substrate.images.image import host_path
from substrate.images.limits import Limits
from substrate.images.manifest import MAX_LAYERS, ImageConfig, Manifest
from substrate.images.pulling import pull
from substrate.images.tree import Change, Node, Tree
from tests.support.images import FolderStore, folder, format_1, hard_link, link, mounted
from tests.support.registry import build_image, entry, layer, run_registry


@pytest.fixture
def store(tmp_path):
    return FolderStore(tmp_path / "store")


@pytest.fixture
def cache(tmp_path, store):
    return ImageCache(tmp_path / "cache", store=store)


@pytest.fixture
def load(tmp_path, cache):
    return lambda *stack: pull(cache, build_image(stack).save(tmp_path / "image.tar"))


def test_a_shared_layer_is_downloaded_stored_and_unpacked_once(cache, store, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    base = layer({"base": b"shared"})
    built = [build_image([base, layer({"own": b"%d" % number})]) for number in range(2)]
    (blob,) = (digest for digest, (_, content) in built[0].blobs.items() if content == base)
    with run_registry(tmp_path) as registry:
        references = [registry.push(f"app{number}", each) for number, each in enumerate(built)]
        first, second = (pull(cache, reference) for reference in references)
        assert f"GET /v2/app0/blobs/{blob}" in registry.log.read_text()
        assert f"GET /v2/app1/blobs/{blob}" not in registry.log.read_text()
        assert first.lowers[-1] == second.lowers[-1] and len(store.sent) == len(set(store.sent)) == 5
        assert mounted(second) == {"base": "shared", "own": "1"}

        # Under another name it is another registry, whose word that it has the layer counts for nothing.
        pull(cache, references[1].replace("127.0.0.1", "localhost"))
        assert f"GET /v2/app1/blobs/{blob}" in registry.log.read_text()

        # The cache keeps no tars, so a cluster with a new store pulls again.
        pull(ImageCache(cache.directory, store=(new := FolderStore(tmp_path / "new"))), references[1])
        assert len(new.sent) == 3

    node = ImageCache(tmp_path / "node", store=store)
    node.get(first.digest), node.get(second.digest)
    assert sorted(store.fetched) == sorted(store.sent)


def test_a_hard_link_to_a_lower_layer_changes_nothing_there(load):
    lower = layer({"dir/a": b"x"})
    below, image = load(lower), load(lower, layer({}, hard_link("b", "dir/a")))
    assert host_path(image, "/b").samefile(host_path(image, "/dir/a"))
    assert host_path(below, "/dir/a").stat().st_nlink == 1


def test_a_folder_that_a_layer_only_implies_keeps_its_attributes(load):
    image = load(layer({}, folder("tmp", mode=0o1777, mtime=77)), layer({"tmp/file": b""}))
    info = image_folders(image, "/tmp")[0].stat()
    assert (stat.S_IMODE(info.st_mode), info.st_mtime) == (0o1777, 77)


def test_a_folder_that_is_deleted_and_made_again_is_empty(load):
    image = load(layer({"d/old": b""}), layer({".wh.d": b""}), layer({"d/new": b""}))
    assert len(image_folders(image, "/d")) == 1 and mounted(image) == {"d": None, "d/new": ""}


def merged_in_memory(stack):
    tree = Tree(Limits())
    for members in stack:
        changes = []
        for member, content in members:
            kind = stat.S_IFDIR if member.isdir() else stat.S_IFLNK if member.issym() else stat.S_IFREG
            node = Node(kind, target=f"{member.linkname}" if member.issym() else content.decode())
            changes.append(
                Change(member.name, link_to=member.linkname) if member.islnk() else Change(member.name, node)
            )
        tree.apply(changes)
    shown = {stat.S_IFDIR: lambda _: None, stat.S_IFLNK: "-> {}".format, stat.S_IFREG: str}
    return {path[1:]: shown[stat.S_IFMT(node.mode)](node.target) for path, node in tree.root.walk("") if path}


@pytest.mark.parametrize(("seed", "height"), [*((seed, 12) for seed in range(5)), (5, 135)])
def test_the_kernel_shows_what_merging_the_layers_gives(load, seed, height):
    rng, stack = random.Random(seed), []

    def path(*last):
        return "/".join([*rng.choices("abc", k=rng.randint(0, 2)), rng.choice(last or "abc")])

    def member():
        text = str(rng.random()).encode()
        files = [entry(path(), text), entry(path("f", "g"), text), hard_link(path("h"), path("f", "g"))]
        hiding = entry(path(".wh.a", ".wh.f", ".wh..wh..opq"))
        return rng.choice([*files, hiding, folder(path()), folder(path()), link(path(), "/" + path())])

    while len(stack) < height:
        stack.append([member() for _ in range(5)])
        try:
            expected = merged_in_memory(stack)
        except ImageError:
            stack.pop()
    assert mounted(load(*(layer({}, *members) for members in stack))) == expected


def test_the_highest_image_can_be_mounted(tmp_path, cache):
    with (tar := tmp_path / "tar").open("w+b") as file:
        file.write(gzip.decompress(layer({"a": b"x"})))
        file.seek(0)
        same = layers.compress(file, tmp_path / "archive", Limits())
    image = cache.add(Manifest(ImageConfig(), (same,) * MAX_LAYERS), {same: tar})
    assert mounted(image) == {"a": "x"}
    with pytest.raises(ImageError, match="512 layers"):
        cache.add(Manifest(ImageConfig(), (same,) * (MAX_LAYERS + 1)), {})


def test_a_manifest_that_collection_could_not_read_is_not_stored(cache, store):
    assert manifests.MAX_BYTES <= _PART_BYTES
    with pytest.raises(ImageError, match="4 MiB"):
        cache.add(Manifest(ImageConfig(labels={"long": "x" * manifests.MAX_BYTES})), {})
    assert not store.sent


def test_limits_count_all_layers(tmp_path):
    stack = [layer({f"{number}-{each}": b"" for each in range(6)}) for number in range(2)]
    with pytest.raises(ImageError, match="10 files"):
        pull(
            ImageCache(tmp_path / "cache", Limits(entries=10)),
            build_image(stack).save(tmp_path / "image.tar"),
        )


def test_an_emptied_layer_is_fetched_again(load, cache):
    image = load(layer({"a": b"1"}), layer({"b": b"2"}))
    host_path(image, "/a").unlink()
    assert mounted(cache.get(image.digest)) == {"a": "1", "b": "2"}


def idle_for(seconds, *images):
    for image in images:
        os.utime(image.folder / eviction.USED, (time.time() - seconds,) * 2)


def present(*images):
    return [image.folder.exists() and all(lower.exists() for lower in image.lowers) for image in images]


def test_long_unused_images_leave_a_node_and_come_back(load, cache, monkeypatch):
    monkeypatch.setattr(eviction, "RESERVE_BYTES", 0)
    old, running, recent, spared = images = [
        load(layer({"base": b""}), layer({"own": b"%d" % n})) for n in range(4)
    ]
    release = eviction.keep(running.folder)
    idle_for(eviction.MAX_IDLE_SECONDS + 1, old, running, spared)
    idle_for(3600, recent)
    with eviction.unpacking(cache.directory):
        eviction.evict(cache.directory, {spared.digest}, lambda *_: False)
    assert all(present(*images))
    eviction.evict(cache.directory, {spared.digest}, lambda *_: False)
    assert present(*images) == [False, True, True, True] and not old.lowers[0].exists()
    assert cache.get(old.digest) == old and all(present(old))

    release()
    monkeypatch.setattr(eviction, "RESERVE_BYTES", 1 << 60)
    eviction.evict(cache.directory, (), lambda *_: False)
    assert present(*images) == [True, True, False, False], "a full disk spares only what was just used"
    idle_for(3600, old, running)
    eviction.evict(cache.directory, (), lambda *_: False)
    assert not list(cache.directory.rglob("own")) and not list(cache.directory.rglob("base"))


def test_an_image_of_format_1_is_a_base_and_stays_while_it_is_one(tmp_path, store, cache):
    old = format_1(tmp_path, {"kept": b"1", "gone": b"2"})
    ImageCache(old.folder.parent, store=store).share(old)
    (tar := tmp_path / "tar").write_bytes(layer({".wh.gone": b"", "new": b"3"}))
    with tar.open("rb") as file:
        top = layers.compress(file, tmp_path / "archive", Limits())
    image = cache.add(Manifest(old.config, (top,), base=old.digest), {top: tmp_path / "archive"})
    idle_for(3600, base := cache.get(old.digest))
    eviction.evict(cache.directory, (), lambda *_: True)
    assert all(present(base)) and mounted(image) == {"kept": "1", "new": "3"}
