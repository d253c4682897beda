"""Describing, listing, making, moving and removing a sandbox's files."""

import time

import pytest

import substrate


def run(box, script):
    done = box.exec(["sh", "-ec", script])
    assert done.exit_code == 0, done
    return done.stdout.decode()


@pytest.fixture
def box(client):
    return client.create()


def test_stat_list_and_remove(box):
    run(box, "mkdir -p a/b/c many; printf abc > 'a/é f'; ln -s b a/link; ln -s gone a/broken; touch $'\\xff'")
    run(box, "chmod 640 a/*f; touch -d @1000 a/*f; cd many; touch {1000..1299}")
    before = int(run(box, "echo $$"))
    assert box.stat("./a//é f") == substrate.FileInfo(
        "é f", "/workspace/a/é f", "file", 3, 0o640, "-rw-r-----", 0, 0, "root", "root", 1000, None
    )
    assert [(each.path[13:], each.kind, each.link_target) for each in box.list_files("a", depth=9)] == [
        ("b", "folder", None),
        ("b/c", "folder", None),
        ("broken", "other", "gone"),
        ("link", "folder", "b"),
        ("é f", "file", None),
    ]
    assert [each.name for each in box.list_files()] == ["a", "many", "\ufffd"]
    assert [each.name for each in box.list_files("many")] == [str(number) for number in range(1000, 1300)]
    box.remove("a/link/")
    assert box.stat("a/b/c").kind == "folder"
    box.remove("many")
    box.remove("many", missing_ok=True)
    assert int(run(box, "echo $$")) == before + 1  # No process was started.

    run(box, "mkdir other; ln -s ../a other/link")
    box.remove("other")
    for call in (box.stat, box.list_files, box.remove):
        with pytest.raises(substrate.Missing, match="/workspace/other"):
            call("other")
    for path in ("/", "/workspace", "/workspace/", ".", "a/b/..", "", "x" * 5000):
        with pytest.raises(substrate.InvalidArgument):
            box.remove(path)
    with pytest.raises(substrate.InvalidArgument, match="Not a directory"):
        box.list_files("a/é f")
    with pytest.raises(substrate.IsAFolder):
        box.write_file("a", "")
    assert box.read_file("a/é f") == b"abc"


def test_owners_homes_and_moves(box):
    run(box, "echo ann:x:1500:1600::/home/ann:/bin/sh >> /etc/passwd")
    box.write_file("~/new/file", "text", mode=0o750, user="ann")
    made = box.make_folder("~/new/deep/er", user="ann")
    assert (made.path, made.owner, made.group) == ("/home/ann/new/deep/er", "ann", "1600")
    assert {each.uid for each in box.list_files("/home", depth=9)} == {1500}
    assert box.read_file("~/new/file", user="1500") == b"text"
    with pytest.raises(substrate.AlreadyExists):
        box.make_folder(made.path, exist_ok=False)
    with pytest.raises(substrate.InvalidArgument):
        box.make_folder("/home/ann/new/file")
    with pytest.raises(substrate.UnknownUser):
        box.write_file("never", "", user="bob")

    run(box, "ln -s file /home/ann/new/link")
    source = box.stat("/home/ann/new/file")
    assert box.move("/home/ann/new", "to/here").path == "/workspace/to/here"  # To another file system.
    moved = box.stat("to/here/link")
    assert (moved.link_target, moved.uid, moved.mode, moved.size) == ("file", 1500, 0o750, 4)
    assert moved.modified == source.modified < time.time()
    assert box.list_files("/home/ann") == []
    box.write_file("/tmp/full/file", "kept")
    for start, end in [("to", "to/here/inside"), ("to", "/tmp/full"), ("to/here/file", "to/here/deep")]:
        with pytest.raises(substrate.InvalidArgument):
            box.move(start, end)
    with pytest.raises(substrate.Missing):
        box.move("absent", "never/made")
    box.move("to/here/file", "/tmp/full/file")
    box.suspend()
    assert run(box, "ls -A . ; cat /tmp/full/file; ls -A /tmp | grep -c ax-move || :") == "to\ntext0\n"
