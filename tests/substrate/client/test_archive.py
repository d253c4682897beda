import io
import os
import tarfile

import pytest

import substrate
from substrate.client import archive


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
