"""Which files a COPY takes from the context, and where they land, with no cluster."""

import io
import os
import subprocess
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from substrate import InvalidArgument
from substrate.client.build.context import Context
from substrate.client.build.steps import Files
from substrate.guest.build import StepError, modes, placing, sources
from tests.support.registry import entry, tar_of

FILES = (
    "a.txt",
    "b.txt",
    ".env",
    "src/x.py",
    "src/deep/y.py",
    "src/deep/y.pyc",
    "logs/1",
    "logs/keep",
    "[id]",
)


@pytest.fixture
def root(tmp_path):
    for name in ("Dockerfile", *FILES):
        (path := tmp_path / "context" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("FROM a" if name == "Dockerfile" else name)
    return tmp_path / "context"


@pytest.fixture
def copy(root, tmp_path, monkeypatch):
    """Copies to a path in a folder, and lists the files that the folder then has."""
    monkeypatch.setattr(placing, "SCRATCH", str(tmp_path / "scratch"))
    (top := tmp_path / "image").mkdir()

    def run(patterns, destination, unpack=False, **options):
        members = Context(root, None).select(Files(None, tuple(patterns.split()), **options)).members()
        stream = io.BytesIO(b"".join(sources.pack(members)))
        placing.Placer(f"{top}/{destination}", (os.getuid(), os.getgid()), "", unpack).place(stream)
        return sorted(str(path.relative_to(top)) for path in top.rglob("*") if path.is_file())

    run.top = top
    return run


@pytest.mark.parametrize(
    ("patterns", "destination", "options", "expected"),
    [
        ("a.txt", "d/new", {}, ["d/new"]),
        ("/a.txt ../b.txt", "d/", {}, ["d/a.txt", "d/b.txt"]),
        ("src/deep", "d", {}, ["d/y.py", "d/y.pyc"]),
        ("[^b].txt none* .e?v", "", {}, [".env", "a.txt"]),
        ("[id]", "", {}, ["[id]"]),
        ("src", "", {"excludes": ("**/*.pyc", "x.py")}, ["deep/y.py"]),
        ("src/**/*.py", "", {"parents": True}, ["src/deep/y.py", "src/x.py"]),
        ("src/./deep/y.py", "", {"parents": True}, ["deep/y.py"]),
    ],
)
def test_where_files_land(copy, patterns, destination, options, expected):
    assert copy(patterns, destination, **options) == expected


def test_several_files_need_a_folder(copy):
    with pytest.raises(StepError, match="with a slash"):
        copy("*.txt", "one")
    (copy.top / "there").mkdir()
    assert copy("*.txt", "there")[-2:] == ["there/a.txt", "there/b.txt"]


def test_a_link_to_a_folder_in_the_image_stays(copy):
    (copy.top / "real").mkdir()
    (copy.top / "deep").symlink_to("real")
    assert copy("src", "") == ["real/y.py", "real/y.pyc", "x.py"]


@pytest.mark.parametrize("encoded", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_dockerignore(root, copy, encoded):
    (root / ".dockerignore").write_bytes(
        encoded(".*\n# no\n/logs\n!logs/keep\n**/*.pyc\n*.txt\nD*\n\\[id]\n")
    )
    (root / "alias").symlink_to(".env")
    assert copy(".", "") == ["logs/keep", "src/deep/y.py", "src/x.py"]
    for name in ("a.txt", "alias", "logs/1"):
        with pytest.raises(ValueError, match=r"left out by \.dockerignore"):
            copy(name, "")
    (root / "Dockerfile.dockerignore").write_text("src")
    assert "a.txt" in copy("a.txt", "")


def test_an_unreadable_dockerignore_is_not_taken_for_an_empty_one(root):
    (root / ".dockerignore").write_text(".env", "utf-16")
    with pytest.raises(InvalidArgument, match="not UTF-8"):
        Context(root, None)


def test_nothing_outside_the_context_is_read(root, copy):
    (root.parent / "private").write_text("private")
    (root / "src/out").symlink_to("../../private")
    (root / "up").symlink_to("..")
    for name in ("src/out", "up/private", "up/priv*"):
        with pytest.raises(ValueError, match="outside the build context"):
            copy(name, "")
    with pytest.raises(ValueError, match="does not exist"):
        copy("../private", "")
    copy("src", "d")
    assert os.readlink(copy.top / "d/out") == "../../private"


def test_add_opens_archives_by_their_content(root, copy):
    hard = entry("in/again", type=tarfile.LNKTYPE, linkname="in/file")
    (root / "plain").write_bytes(tar_of({"in/file": b"1", "../../climbs": b"2"}, hard))
    with tarfile.open(root / "packed.bin", "w:xz") as archive:
        archive.addfile(tarfile.TarInfo("xz"))
    (root / "zeros.tar").write_bytes(bytes(2048))
    expected = ["d/a.txt", "d/climbs", "d/in/again", "d/in/file", "d/xz", "d/zeros.tar"]
    assert copy("plain packed.bin zeros.tar a.txt", "d/", unpack=True) == expected


def test_the_digest_covers_content_names_and_modes_but_not_times(root):
    def digest():
        return Context(root, None).select(Files(None, ("src",))).digest()

    seen, file = [digest()], root / "src/x.py"
    os.utime(file, (1, 1))
    (root / "a.txt").write_text("another")
    assert digest() == seen[0]
    for change in (
        lambda: file.write_text("SRC/X.PY"),
        lambda: file.chmod(0o700),
        lambda: file.rename(f"{file}2"),
    ):
        change()
        seen.append(digest())
    assert len(set(seen)) == 4


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.from_regex(r"[ugoa]{1,2}[-+=][rwxX]{1,3}(,[ugoa][-+=][rwx])?", fullmatch=True), st.integers(0, 0o777)
)
def test_symbolic_modes_are_those_of_chmod(tmp_path_factory, change, mode):
    (file := tmp_path_factory.getbasetemp() / "mode").touch()
    file.chmod(mode)
    subprocess.run(["chmod", change, file], check=True)
    assert modes.apply(change, mode, is_folder=False) == file.stat().st_mode & 0o7777
