import io
import os
import random
import subprocess
import sys
import tarfile
from contextlib import suppress
from itertools import pairwise

import pytest

import substrate
from substrate.client import archive
from substrate.guest import archive as guests
from substrate.guest.tar_reader import open_stream


def tar(*entries):
    """Entries are (name, type, content or link target)."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as out:
        for name, kind, body in entries:
            member = tarfile.TarInfo(name)
            member.type, member.mode = kind, 0o4777
            if kind == tarfile.REGTYPE:
                member.size = len(body)
                out.addfile(member, io.BytesIO(body))
            else:
                member.linkname = body
                out.addfile(member)
    return data.getvalue()


def test_nothing_lands_or_leads_outside_the_destination(tmp_path):
    (tmp_path / "private").write_text("mine")
    unsafe = [
        ("top/../escaped", tarfile.REGTYPE, b"x"),
        (str(tmp_path / "absolute"), tarfile.REGTYPE, b"x"),
        ("sibling", tarfile.REGTYPE, b"x"),
        ("top/up", tarfile.SYMTYPE, "../private"),
        ("top/root", tarfile.SYMTYPE, str(tmp_path)),
        ("top/hard", tarfile.LNKTYPE, "top/../private"),
        ("top/pipe", tarfile.FIFOTYPE, ""),
        ("top/later", tarfile.SYMTYPE, "here/../private"),
    ]
    data = tar(
        ("top", tarfile.DIRTYPE, ""),
        *unsafe,
        ("top/here", tarfile.SYMTYPE, "."),
        ("top/here/through", tarfile.REGTYPE, b"x"),
        ("top/good", tarfile.REGTYPE, b"good"),
    )
    skipped = archive.unpack(iter([data]), tmp_path / "out", "top")
    assert set(skipped) == {name for name, _, _ in unsafe} | {"top/here/through"}
    assert sorted(os.listdir(tmp_path)) == ["out", "private"]
    assert sorted(os.listdir(tmp_path / "out")) == ["good", "here"]
    assert (tmp_path / "out/good").stat().st_mode & 0o7777 == 0o755


def test_the_sandbox_does_not_choose_a_files_name(tmp_path):
    archive.unpack(iter([tar((".bashrc", tarfile.REGTYPE, b"x"))]), tmp_path, "asked")
    assert os.listdir(tmp_path) == ["asked"]


def test_a_cut_off_download_keeps_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(substrate.Corrupt):
        archive.unpack(iter([tar(("file", tarfile.REGTYPE, bytes(5000)))[:2000]]), tmp_path / "file", "file")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def tree(folder):
    """Each entry's type, mode and content or target, and a file's names and time."""
    found = {}
    for path in folder.rglob("*"):
        status = path.lstat()
        if path.is_symlink() or path.is_dir():
            details = path.is_symlink() and os.readlink(path)
        else:
            details = path.read_bytes(), status.st_nlink, round(status.st_mtime, 3)
        found[path.relative_to(folder)] = status.st_mode, details
    return found


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    (deep := folder / ("d" * 90) / "caf\xe9 \n").mkdir(parents=True)
    (folder / "empty").mkdir()
    # The length of a name's pax record gains a digit in this range.
    for size in (0, 1, 511, 512, 513, 300_000, *range(80, 105)):
        (deep / f"{size}").write_bytes(os.urandom(size))
        (folder / ("n" * min(size + 1, 250))).write_bytes(bytes(size))
    (folder / os.fsdecode(b"\xff" * 120)).write_text("not UTF-8")
    (folder / "hard").hardlink_to(deep / "1")
    (folder / "link").symlink_to((deep / "513").relative_to(folder))
    (folder / ("l" * 92)).symlink_to("n" * 92)
    (deep / "1").chmod(0o755)
    for name, time in (("0", -1.5), ("511", 1_700_000_000), ("512", 9e9)):
        os.utime(deep / name, (time, time))
    return folder


def unpack_as_the_guest(data, folder):
    command = [sys.executable, "-I", "-S", guests.__file__, "unpack", folder]
    return subprocess.run(command, input=data, capture_output=True)


def test_a_packed_folder_comes_out_the_same_by_every_reader(source, tmp_path):
    data = b"".join(guests.pack(str(source), "top"))
    for _ in range(2):  # The second time over the first copy.
        assert archive.unpack(iter([data]), tmp_path / "client", "top") == []
        assert unpack_as_the_guest(data, tmp_path / "guest").stderr == b""
    subprocess.run(["tar", "-x"], input=data, cwd=tmp_path, check=True, capture_output=True)
    assert tree(tmp_path / "client") == tree(tmp_path / "guest/top") == tree(tmp_path / "top") == tree(source)


def test_an_upload_sets_modes_and_writes_through_no_link_that_leads_out(tmp_path):
    (tmp_path / "private").write_text("mine")
    (tmp_path / "out/sub").mkdir(parents=True)
    (tmp_path / "out/sub/second").symlink_to(tmp_path / "private")
    (tmp_path / "out/via").symlink_to("sub")
    data = tar(
        *((f"via/{name}", tarfile.REGTYPE, b"new") for name in ("first", "second", "third")),
        ("via", tarfile.SYMTYPE, str(tmp_path)),
        ("via/private", tarfile.REGTYPE, b"new"),
    )
    assert b"outside the destination" in unpack_as_the_guest(data, tmp_path / "out").stderr
    assert (tmp_path / "private").read_text() == "mine"
    written = [(path.lstat().st_mode, path.read_text()) for path in (tmp_path / "out/sub").iterdir()]
    assert written == [(0o100777, "new")] * 3


def test_a_file_does_not_replace_a_folder_nor_a_folder_a_file(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").write_text("old")
    for entry in (("top/folder", tarfile.REGTYPE, b""), ("top/file", tarfile.DIRTYPE, "")):
        data = tar(("top", tarfile.DIRTYPE, ""), ("top/a", tarfile.REGTYPE, b""), entry)
        with pytest.raises(substrate.InvalidArgument, match="nothing was copied"):
            archive.unpack(iter([data]), tmp_path, "top")
    assert sorted(os.listdir(tmp_path)) == ["file", "folder"]


@pytest.mark.parametrize("with_folder", [True, False])
def test_an_upload_over_hard_links_changes_only_the_names_that_it_has(tmp_path, with_folder):
    (tmp_path / "top").mkdir()
    (tmp_path / "outside").write_text("old")
    for name in "ab":
        (tmp_path / "top" / name).hardlink_to(tmp_path / "outside")
    files = [(f"top/{name}", tarfile.REGTYPE, name.encode()) for name in "ab"]
    assert (
        unpack_as_the_guest(tar(*[("top", tarfile.DIRTYPE, "")] * with_folder, *files), tmp_path).stderr
        == b""
    )
    assert [(tmp_path / name).read_text() for name in ("top/a", "top/b", "outside")] == ["a", "b", "old"]


def members_of(open_archive):
    fields = "name", "type", "mode", "size", "mtime", "linkname", "offset_data"
    with suppress(tarfile.ReadError), open_archive() as members:
        return [[getattr(member, field) for field in fields] for member in members]
    return "damaged"


@pytest.mark.parametrize("seed", range(20))
def test_the_reader_agrees_with_tarfile_on_any_chunks_and_any_damaged_header(source, seed):
    chance = random.Random(seed)
    data = bytearray(b"".join(guests.pack(str(source), "top")))

    def by_tarfile():
        return tarfile.open(fileobj=io.BytesIO(data), mode="r|")

    def by_ours():
        cuts = [0, *sorted(chance.sample(range(len(data)), 40)), len(data)]
        return open_stream(bytes(data[start:end]) for start, end in pairwise(cuts))

    if seed % 2:
        *_, content_at = chance.choice(members_of(by_tarfile))
        data[content_at - 1 - chance.randrange(guests.BLOCK)] ^= 1
    assert members_of(by_ours) == members_of(by_tarfile)


def test_an_upload_leaves_nothing_of_an_earlier_file_whichever_is_longer(tmp_path):
    sizes = (0, 10, 11, guests.PIECE, guests.PIECE + 1)
    pairs = {f"top/{old}-{new}": (old, new) for old in (*sizes, None) for new in sizes}
    (tmp_path / "top").mkdir()
    for name, (old, _) in pairs.items():
        if old is not None:
            (tmp_path / name).write_bytes(b"o" * old)
    wanted = {name: b"n" * new for name, (_, new) in sorted(pairs.items(), key=lambda pair: pair[1][1])}
    files = [(name, tarfile.REGTYPE, content) for name, content in wanted.items()]
    assert unpack_as_the_guest(tar(("top", tarfile.DIRTYPE, ""), *files), tmp_path).stderr == b""
    assert {name: (tmp_path / name).read_bytes() for name in wanted} == wanted


def test_a_cut_off_upload_does_not_mix_a_file_with_the_earlier_one(tmp_path):
    (tmp_path / "top").mkdir()
    (tmp_path / "top/file").write_bytes(b"o" * 1000)
    data = tar(("top", tarfile.DIRTYPE, ""), ("top/file", tarfile.REGTYPE, b"n" * 1000))
    assert unpack_as_the_guest(data[: 2 * guests.BLOCK + 400], tmp_path).returncode
    assert (tmp_path / "top/file").read_bytes() == b"o" * 1000


@pytest.mark.parametrize("size", [-2048, -512, 2**62, 2**70])
@pytest.mark.parametrize("kind", [b"Z", tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_an_impossible_size_is_refused(tmp_path, kind, size):
    top, member = tarfile.TarInfo("top"), tarfile.TarInfo("top/entry")
    top.type, member.type, member.size = tarfile.DIRTYPE, kind, size
    data = b"".join(each.tobuf(tarfile.GNU_FORMAT) for each in (top, member)) + bytes(2048)
    with suppress(substrate.Corrupt):  # A later tarfile takes a negative size for the archive's end.
        archive.unpack(iter([data]), tmp_path / "out", "top")
    assert list(tmp_path.rglob("entry")) == []


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_a_link_that_cannot_be_made_fails_the_upload_and_spoils_no_later_file(tmp_path, kind):
    (tmp_path / "top/link").mkdir(parents=True)
    (tmp_path / "top/later").write_text("old")
    files = [(f"top/{name}", tarfile.REGTYPE, b"new") for name in ("first", "later")]
    data = tar(("top", tarfile.DIRTYPE, ""), files[0], ("top/link", kind, "top/first"), files[1])
    assert b"is a folder, so a link cannot replace it" in unpack_as_the_guest(data, tmp_path).stderr
    assert (tmp_path / "top/later").read_text() == "old"
