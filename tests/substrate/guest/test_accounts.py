import os

import pytest

import substrate
from substrate.guest import accounts
from substrate.guest.flow import Reset

USERS = (
    "\ufeffroot:x:0:0::/root:/bin/sh\r\n# comment\r\nbad:x:no:1::/:\r\napp:x:7:8:App:/home/app:/bin/sh\r\n"
)
GROUPS = "wheel:x:10:root\nvideo:x:44:root,app\nstaff:x:50:apps\nbad:x:none:app\n"
ADD_ADA = "echo ada:x:1200:1200::/home/ada:/bin/sh >>/etc/passwd; echo crew:x:77:ada >>/etc/group"
WHO = "echo $(id -u) $(id -G) $HOME $USER $LOGNAME"


@pytest.fixture
def tables(tmp_path, monkeypatch):
    for name, text in (("USERS", USERS), ("GROUPS", GROUPS)):
        (tmp_path / name).write_bytes(text.encode())
        monkeypatch.setattr(accounts, name, str(tmp_path / name))


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        ("", (0, 0, [0, 10, 44], "root", "/root")),
        ("app", (7, 8, [8, 44], "app", "/home/app")),
        ("7", (7, 8, [8, 44], "app", "/home/app")),
        ("app:staff", (7, 50, [50], "app", "/home/app")),
        ("9", (9, 0, [0], "", "/")),
        ("9:3", (9, 3, [3], "", "/")),
    ],
)
def test_users_resolve_as_in_docker(tables, user, expected):
    found = accounts.find(user)
    assert (found.uid, found.gid, found.groups, found.name, found.home) == expected


@pytest.mark.parametrize("user", ["ghost", "0:ghost", "bad", "app:bad", "4294967295", "-1", "٣"])
def test_an_unknown_user_or_group_is_named(tables, user):
    with pytest.raises(Reset, match=user.rpartition(":")[2]):
        accounts.find(user)


def test_root_needs_no_table_and_a_pipe_in_its_place_blocks_nothing(tables):
    os.unlink(accounts.GROUPS)
    os.unlink(accounts.USERS)
    os.mkfifo(accounts.USERS)
    assert accounts.find("").home == accounts.find("root").home == "/root"


def test_each_call_runs_as_its_user_as_the_accounts_are_by_then(client):
    ada = b"1200 1200 77 /home/ada ada ada\n"
    with client.create(user="5:6") as box:
        assert box.exec(["sh", "-c", f"touch mine && {WHO}"]).stdout == b"5 6 /\n"
        for call in (box.exec, box.start):
            with pytest.raises(substrate.UnknownUser, match="ada"):
                call(["true"], user="ada")
        with pytest.raises(substrate.UnknownUser, match="ada"):
            box.shell(user="ada").run("true")
        assert box.exec(["sh", "-c", ADD_ADA], user=0).exit_code == 0
        assert box.exec(["sh", "-c", WHO], user="ada").stdout == ada
        assert box.start(["sh", "-c", WHO], user="1200").wait().stdout == ada
        assert box.exec(["sh", "-c", "echo $HOME"], user="ada", env={"HOME": "/x"}).stdout == b"/x\n"
        assert box.shell().run("id -u").stdout == b"5\n"
        assert box.shell(user="ada").run("kept=1; sleep 100", timeout=1).timed_out
        assert box.shell(user="ada").run(WHO).stdout == ada


def test_an_actor_cannot_be_made_for_an_unknown_or_malformed_user(client):
    with pytest.raises(substrate.UnknownUser, match="ghost"), client.create(user="ghost") as box:
        box.exec(["true"])
    for user in ("a:b:c", ":1", "a\nb", "x" * 300):
        with pytest.raises(substrate.InvalidArgument, match="UID"):
            client.create(user=user)
