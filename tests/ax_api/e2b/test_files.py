"""Files, signed URLs and watching, through the official package."""

import gzip
import io
import os

import e2b
import httpx
import pytest

from ax_api.e2b import uploads
from substrate import InvalidArgument


@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}])
@pytest.mark.parametrize("size", [0, 5, (3 << 20) + 1])
def test_content_comes_back_whole(sandbox, options, size):
    data = os.urandom(size)
    written = sandbox.files.write("new/a file é", data, **options)
    assert (written.name, written.path) == ("a file é", "/home/user/new/a file é")
    assert sandbox.files.read(written.path, format="bytes") == data


def test_files_are_described_moved_and_removed(sandbox):
    files = sandbox.files
    files.write_files(
        [{"path": "/tree/a", "data": "one"}, {"path": "/tree/sub/ü", "data": io.BytesIO(b"two")}]
    )
    files.write("/tree/root", "", user="root")
    sandbox.commands.run("ln -s sub /tree/link")
    assert [each.name for each in files.list("/tree")] == ["a", "link", "root", "sub"]
    assert "/tree/sub/ü" in [each.path for each in files.list("/tree", depth=2)]
    info = files.get_info("/tree/a")
    assert (info.type, info.size, info.mode, info.permissions) == (e2b.FileType.FILE, 3, 0o644, "-rw-r--r--")
    assert (info.owner, files.get_info("/tree/root").owner) == ("user", "root")
    assert files.get_info("/tree/link").symlink_target == "sub"
    assert (files.make_dir("/tree/made/deep"), files.make_dir("/tree/made")) == (True, False)
    assert files.rename("/tree/a", "/tree/other/b").path == "/tree/other/b"
    assert (files.exists("/tree/a"), files.read("/tree/other/b")) == (False, "one")
    files.remove("/tree")
    files.remove("/tree")
    assert not files.exists("/tree")


def test_a_bad_path_or_user_gets_its_own_error(sandbox):
    with pytest.raises(e2b.FileNotFoundException):
        sandbox.files.read("absent")
    with pytest.raises(e2b.InvalidArgumentException, match="is a directory"):
        sandbox.files.write("/tmp", os.urandom(8 << 20))
    with pytest.raises(e2b.AuthenticationException):
        sandbox.files.read("/etc/passwd", user="nobody-here")
    with pytest.raises(e2b.InvalidArgumentException, match="empty"):
        sandbox.files.remove("")


def test_an_upload_that_breaks_off_leaves_the_old_file(sandbox):
    def breaking():
        yield os.urandom(3 << 20)
        raise OSError("the source failed")

    sandbox.files.write("kept", "old")
    with pytest.raises(Exception, match=r"source failed|request|body"):
        sandbox.files.write("kept", breaking())
    assert sandbox.files.read("kept") == "old"


def test_a_signed_url_allows_one_operation_on_one_path_until_it_expires(sandbox):
    assert httpx.post(sandbox.upload_url("signed"), files={"file": b"content"}).status_code == 200
    url = sandbox.download_url("signed", use_signature_expiration=600)
    assert httpx.get(url).content == b"content"
    for refused in (
        httpx.get(url.replace("path=signed", "path=kept")),
        httpx.get(url + "&username=root"),
        httpx.post(url, content=b"other"),
        httpx.get(url.partition("&")[0]),
        httpx.get(sandbox.download_url("signed", use_signature_expiration=-10)),
    ):
        assert refused.status_code == 401


def test_a_watcher_has_every_change_so_far(sandbox):
    sandbox.files.make_dir("watched/old")
    flat, deep = sandbox.files.watch_dir("watched"), sandbox.files.watch_dir("watched", recursive=True)

    def changes(watcher):
        return {(event.type.value, event.name) for event in watcher.get_new_events()}

    sandbox.files.write("watched/a", "x")
    sandbox.commands.run("cd watched; chmod 600 a; mv a b; rm b; mkdir new; echo >new/c; echo >old/d")
    top = {("create", "a"), ("write", "a"), ("chmod", "a"), ("rename", "a"), ("create", "b"), ("remove", "b")}
    assert changes(flat) == top | {("create", "new")}
    assert changes(deep) >= top | {("write", "new/c"), ("write", "old/d")}
    assert (changes(flat), sandbox.commands.list()) == (set(), [])
    flat.stop()
    deep.stop()
    with pytest.raises(e2b.FileNotFoundException):
        sandbox.files.watch_dir("absent")
    with pytest.raises(e2b.InvalidArgumentException, match="not a folder"):
        sandbox.files.watch_dir("/etc/passwd")


async def pieces(data, size):
    for start in range(0, len(data), size):
        yield data[start : start + size]


@pytest.mark.parametrize("size", [1, 7, 1000])
async def test_bodies_decode_however_they_are_cut_and_never_when_cut_short(size):
    files = [("file", ("a", b"one\r\n--not it")), ("other", ("b", b"no")), ("file", ("c/d", b""))]
    request = httpx.Request("POST", "http://127.0.0.1", files=files)
    packed = gzip.compress(request.read()[:50]) + gzip.compress(request.content[50:])

    async def decoded(chunks):
        form = uploads.Form(chunks, request.headers["content-type"])
        return [(name, b"".join([each async for each in content])) async for name, content in form.files()]

    assert await decoded(uploads.gunzip(pieces(packed, size))) == [("a", b"one\r\n--not it"), ("c/d", b"")]
    with pytest.raises(InvalidArgument, match="cut short"):
        await decoded(pieces(request.content[:-20], size))
    with pytest.raises(InvalidArgument, match="cut short"):
        [each async for each in uploads.gunzip(pieces(packed[:-3], size))]
    zeros = [each async for each in uploads.gunzip(pieces(gzip.compress(bytes(3 << 20)), size * 100))]
    assert (sum(map(len, zeros)), max(map(len, zeros)) <= uploads.MAX_INFLATED) == (3 << 20, True)
