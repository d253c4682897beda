"""Layers as builders write them and as they never should, read from OCI archives."""

import os
import random
import stat
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import zstandard

from substrate.errors import ImageError, InvalidArgument
from substrate.images import ImageCache, image_folders
from substrate.images.archive import digest_of
from substrate.images.cache import ARCHIVE
from substrate.images.image import host_path
from substrate.images.limits import Limits
from substrate.images.pulling import pull
from tests.support.images import FolderStore, folder, format_1, hard_link, link, listing, mounted
from tests.support.registry import build_image, entry, layer, tar_of


@pytest.fixture
def load(tmp_path):
    def load(*layers, limits=None, **config):
        reference = build_image(layers, **config).save(tmp_path / "image.tar")
        return pull(ImageCache(tmp_path / "cache", limits, FolderStore(tmp_path / "store")), reference)

    return load


@pytest.fixture
def outside(tmp_path):
    """A folder beside the cache, which must end as it began."""
    path = tmp_path / "outside"
    path.mkdir()
    (path / "file").write_bytes(b"untouched")
    before = listing(path)
    yield path
    assert listing(path) == before


def names(image):
    return sorted(mounted(image))


def test_whiteouts_hide_lower_layers_only(load):
    lower = layer(
        {"gone": b"", "old/a": b"", "opaque/a": b"", "opaque/sub/a": b"", "again": b"1", "kept": b""}
    )
    upper = {"opaque/sub/b": b"", "opaque/.wh..wh..opq": b"", "again": b"2"}
    image = load(
        lower, layer(upper | {".wh.gone": b"", "./.wh.old": b"", ".wh.again": b"", "no/.wh.such": b""})
    )
    assert names(image) == ["again", "kept", "opaque", "opaque/sub", "opaque/sub/b"]
    assert host_path(image, "/again").read_bytes() == b"2"


def test_an_opaque_folder_over_a_link_spares_the_links_target(load):
    image = load(
        layer({"real/a": b""}, link("alias", "real")), layer({}, folder("alias"), entry("alias/.wh..wh..opq"))
    )
    assert names(image) == ["alias", "real", "real/a"]


def test_files_go_through_links_inside_the_tree(load):
    image = load(layer({}, folder("usr/bin"), link("bin", "/usr/bin")), layer({"bin/tool": b""}))
    assert names(image) == ["bin", "usr", "usr/bin", "usr/bin/tool"]
    assert image_folders(image, "/bin/../bin/") == tuple(lower / "usr/bin" for lower in image.lowers)
    assert image_folders(image, "/../..") == image.lowers
    assert image_folders(image, "/bin/tool") == image_folders(image, "/missing") == ()


def test_replacing_one_name_of_a_hard_link_leaves_the_others(load):
    image = load(layer({"a": b"old"}, hard_link("b", "a"), hard_link("c", "./a")), layer({"a": b"new"}))
    assert [host_path(image, name).read_bytes() for name in "abc"] == [b"new", b"old", b"old"]
    assert host_path(image, "b").samefile(host_path(image, "c"))


def test_plain_zstd_and_empty_layers(load):
    image = load(tar_of({"plain": b"1"}), zstandard.compress(tar_of({"zstd": b"2"})), layer({}))
    assert names(image) == ["plain", "zstd"]


def test_nothing_leaves_the_tree(load, outside):
    climb = "../" * 12 + str(outside)
    image = load(
        layer(
            {f"{climb}/climbed": b"x", f"{outside}/absolute": b"x"}, link("up", climb), link("out", outside)
        ),
        layer({"up/through": b"x", "out/.wh.file": b""}, link("direct", outside / "file")),
        layer({"direct": b"x"}, folder("out", mode=0o777)),
    )
    found = [name for each in image_folders(image, "/up") for name in os.listdir(each)]
    assert sorted(found) == ["absolute", "climbed", "through"]
    with pytest.raises(ImageError, match="hard link"):
        load(layer({}, link("out", outside), hard_link("stolen", "out/file")))


@pytest.mark.parametrize("seed", range(30))
def test_random_layers_stay_inside_and_rebuild_exactly(seed, load, outside, tmp_path):
    rng = random.Random(seed)

    def path():
        return "/".join(
            rng.choices(["a", "b", "c", "..", "file", ".wh.a", ".wh..wh..opq"], k=rng.randint(1, 2))
        )

    def member():
        return rng.choice([entry(path(), b"x"), folder(path()), link(path(), outside), link(path(), path())])

    try:
        image = load(*(layer({}, *(member() for _ in range(4))) for _ in range(2)))
    except ImageError as error:
        assert "not a folder" in str(error) or "loop of links" in str(error)
    else:
        copy = ImageCache(tmp_path / "other", store=FolderStore(tmp_path / "store")).get(image.digest)
        assert [*map(listing, copy.lowers)] == [*map(listing, image.lowers)]


def test_attributes_are_kept_but_devices_are_not(load):
    image = load(
        layer(
            {},
            folder("closed", mode=0o555, mtime=1234),
            entry("closed/su", b"x", mode=0o6755, uid=1000, gid=50, mtime=99),
            entry(os.fsdecode(b"caf\xe9")),
            entry("disk", type=tarfile.BLKTYPE),
            hard_link("disk2", "disk"),
            entry("pipe", type=tarfile.FIFOTYPE),
        )
    )
    found = listing(image.rootfs)
    owner = (1000, 50) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    assert names(image) == ["caf\udce9", "closed", "closed/su"]
    assert found["closed/su"] == (stat.S_IFREG | 0o6755, *owner, 99, 1, b"x")
    assert (found["closed"][0], found["closed"][3]) == (stat.S_IFDIR | 0o555, 1234)
    assert stat.S_IMODE(image.rootfs.parent.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layer({"zeros": bytes(9 << 20)}), "larger than the limit"),
        (lambda: layer({str(n): b"" for n in range(101)}), "100 files"),
        (lambda: layer({"a/" * 101 + "b": b""}), "100 files"),
        (lambda: layer({}, entry("a", pax_headers={"comment": "x" * (5 << 20)})), "header"),
        (lambda: layer({}, link("a", "a"), entry("a/b")), "loop of links"),
        (lambda: layer({"x" * 300: b""}), "too long"),
        (lambda: tar_of({"a": bytes(5000)})[:2000], "end of data"),
        (lambda: b"not a tar" * 100, "header"),
    ],
)
def test_a_bad_layer_is_refused_and_leaves_nothing(load, tmp_path, make, message):
    with pytest.raises(ImageError, match=message):
        load(make(), limits=Limits(size=8 << 20, entries=100))
    assert [
        path
        for path in (tmp_path / "cache").rglob("*")
        if path.name not in ("sources", "layers") and path.suffix != ".lock"
    ] == []


def test_a_bad_oci_archive_is_refused(tmp_path):
    cache, path = ImageCache(tmp_path / "cache"), tmp_path / "image.tar"
    reference = build_image([tar_of({"a": b"original"})]).save(path, tag="v1")
    with pytest.raises(ImageError, match=r"no image tagged 'v2', only \['v1'\]"):
        pull(cache, f"{reference}:v2")
    damaged = path.read_bytes().replace(b"original", b"tampered")
    for content, message in (
        (damaged, "damaged"),
        (b"text", "not a tar"),
        (tar_of({"a": b""}), "lacks index"),
    ):
        path.write_bytes(content)
        with pytest.raises(ImageError, match=message):
            pull(cache, f"{reference}:v1")
    with pytest.raises(ImageError, match="no file at"):
        pull(cache, f"oci-archive:{tmp_path}/missing.tar")


def test_many_callers_adopt_one_verified_image(tmp_path):
    image = format_1(tmp_path, {"a": b"1"}, env={"A": "b"}, user="5", cwd="/w")
    other = ImageCache(tmp_path / "other")
    assert other.find(image.digest) is None
    with pytest.raises(ImageError, match="damaged"):
        other.adopt("0" * 64, image.folder / ARCHIVE)
    (tmp_path / "cut").write_bytes((image.folder / ARCHIVE).read_bytes()[:-20])
    with pytest.raises(ImageError):
        other.adopt(image.digest, tmp_path / "cut")
    with pytest.raises(InvalidArgument):
        other.find("../cache")
    reports = []
    with ThreadPoolExecutor(4) as pool:
        (copy,) = set(
            pool.map(lambda _: other.adopt(image.digest, image.folder / ARCHIVE, reports.append), range(4))
        )
    assert len(reports) == 1
    assert copy == other.find(image.digest)
    assert (copy.env, copy.user, copy.cwd) == (image.env, "5", "/w")


@pytest.mark.parametrize("lost", ["archive", "rootfs", "everything"])
def test_a_damaged_copy_is_dropped_and_can_be_adopted_again(tmp_path, lost):
    image, other = format_1(tmp_path, {"a": b"1"}), ImageCache(tmp_path / "other")
    copy = other.adopt(image.digest, image.folder / ARCHIVE)
    everything = [path for path in copy.rootfs.parent.rglob("*") if path.is_file()]
    for path in {"archive": [copy.folder / ARCHIVE], "rootfs": [copy.rootfs / "a"], "everything": everything}[
        lost
    ]:
        path.unlink()
    assert other.find(image.digest) is None
    assert listing(other.adopt(image.digest, image.folder / ARCHIVE).rootfs) == listing(image.rootfs)


@pytest.mark.parametrize(
    "case", ["climb", "through link", "onto link", "hard link", "device", "newer format"]
)
def test_adopt_does_not_trust_an_archive_for_matching_its_digest(case, tmp_path, outside):
    members = {
        "climb": [entry("rootfs/../../../outside/file", b"x")],
        "through link": [link("rootfs/a", outside), entry("rootfs/a/file", b"x")],
        "onto link": [link("rootfs/a", outside / "file"), entry("rootfs/a", b"x")],
        "hard link": [hard_link("rootfs/a", outside / "file")],
        "device": [entry("rootfs/a", type=tarfile.CHRTYPE)],
        "newer format": [],
    }[case]
    config = b'{"env": {}, "user": "", "cwd": "/", "format": %d}' % (1 if members else 2)
    archive = tmp_path / "archive"
    archive.write_bytes(zstandard.compress(tar_of({"image.json": config}, folder("rootfs"), *members)))
    with pytest.raises(ImageError, match="rootfs/" if members else "upgrade"):
        ImageCache(tmp_path / "cache").adopt(digest_of(archive, Limits()), archive)


def test_a_link_in_the_image_is_not_followed_out_of_it(load, outside):
    image = load(layer({"data/real": b"x"}, link("in", "/data/real"), link("out", outside / "file")))
    assert host_path(image, "/in").read_bytes() == b"x" and host_path(image, "/out") is None


def test_users_attributes_outlast_upper_layers_and_the_overlays_own_are_dropped(load):
    given = {"user.a": "\udcff\0é", "user.overlay.opaque": "y", "trusted.a": "", "security.selinux": "x"}
    headers = {f"SCHILY.xattr.{name}": value for name, value in given.items()}
    lower = layer({}, folder("d", pax_headers=headers), entry("d/file", mode=0o444, pax_headers=headers))
    image = load(lower, layer({}, hard_link("d/again", "d/file")))
    for path in (top / name for top in image.lowers for name in ("d", "d/file")):
        assert {name: os.getxattr(path, name) for name in given.keys() & os.listxattr(path)} == {
            "user.a": b"\xff\0\xc3\xa9"
        }


def test_extended_attributes_count_against_the_limit_of_files(load):
    large = entry("file", pax_headers={"SCHILY.xattr.user.a": "x" * 3000})
    with pytest.raises(ImageError, match="limit of 5 files"):
        load(layer({}, large), limits=Limits(entries=5))
