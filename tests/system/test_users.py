"""Several users in a sandbox: owners, setuid programs, and a root that is kept on disk."""

import io
import tarfile

import pytest

import substrate
from substrate.client.transport import finish
from substrate.proto import control_pb2 as pb
from tests.support.programs import eventually

SET_UP = """set -e
for top in /usr/bin /tmp /workspace; do
    cp /usr/bin/id $top/as-seven; chown 7:8 $top/as-seven; chmod 6755 $top/as-seven
    mkdir -m 1770 $top/shared; chown 1000:9 $top/shared
done
cp /usr/bin/chroot /usr/bin/become; chown 0:1000 /usr/bin/become; chmod 4750 /usr/bin/become
"""
OWNERS = "stat -c '%u:%g %a' {/usr/bin,/tmp,/workspace}/{as-seven,shared}"
AS_ROOT = "become --userspec=0:0 --skip-chdir / bash -c"


def bash(box, script, **options):
    done = box.exec(["bash", "-c", script], **{"timeout": 60} | options)
    return done.exit_code, (done.stdout + done.stderr).decode()


@pytest.fixture
def box(client):
    if not client.cluster().image_users:
        pytest.skip("it needs root, or subordinate ids")
    with client.create() as created:
        assert bash(created, SET_UP) == (0, "")
        yield created


def test_owners_and_setuid_bits_work_and_survive_a_suspend_and_a_fork(box):
    script = "as-seven -u; as-seven -ru; ./as-seven -g; id -u; touch shared/mine; stat -c %u shared/mine"
    assert bash(box, script, user="1000:1000") == (0, "7\n1000\n8\n1000\n1000\n")
    box.suspend()
    (child,) = box.fork()
    assert bash(child, OWNERS) == (0, "7:8 6755\n1000:9 1770\n" * 3)
    assert bash(child, script, user="1000:1000") == (0, "7\n1000\n8\n1000\n1000\n")
    assert "Permission denied" in bash(child, "ls shared", user="5:5")[1]


def test_a_setuid_program_has_its_callers_streams_folder_and_signals(box):
    script = f"cd /tmp; umask 027; echo in | X=y {AS_ROOT} 'cat; echo $UID $X $PWD $(umask) >&5; exit 3' 5>&1"
    assert bash(box, script, user="1000:1000") == (3, "in\n0 y /tmp 0027\n")
    trapping = box.start(
        ["bash", "-c", f"exec {AS_ROOT} 'trap \"exit 9\" TERM; >/ready; while :; do sleep 0.05; done'"],
        user="1000:1000",
    )
    eventually(lambda: bash(box, "test -e /ready")[0] == 0)
    box.suspend()
    trapping.signal(15)
    assert trapping.wait(timeout=60).exit_code == 9
    sleeping = box.start(["bash", "-c", f"exec {AS_ROOT} 'exec sleep 777'"], user="1000:1000")
    eventually(lambda: bash(box, "pgrep -fx 'sleep 777'")[0] == 0)
    sleeping.signal(9)
    eventually(lambda: bash(box, "pgrep -fx 'sleep 777'")[0] == 1)


def test_a_setuid_program_gives_only_what_its_mode_says_now(box):
    assert bash(box, f"{AS_ROOT} true", user="5:5")[0] == 126
    # The C library drops variables such as this one and LD_PRELOAD, if it is told to distrust them.
    assert bash(box, f"TMPDIR=/mine {AS_ROOT} 'echo ${{TMPDIR-unset}}'", user="1000:1000") == (0, "unset\n")
    assert bash(box, "chmod 755 /usr/bin/as-seven; cmp /usr/bin/id /usr/bin/as-seven") == (0, "")
    assert bash(box, "as-seven -u", user="5:5") == (0, "5\n")
    assert int(bash(box, "grep CapPrm /proc/self/status")[1].split()[1], 16) >> 21 & 1 == 0  # CAP_SYS_ADMIN


def test_a_users_deleted_file_and_program_survive_a_save(box):
    script = """cd shared; echo held >file; exec 3<file; cp /usr/bin/bash mine; rm file
        exec ./mine -c 'rm mine; >ready; read; cat <&3; as-seven -u'"""
    holder = box.start(["bash", "-c", script], user="1000:1000", stdin=True)
    eventually(lambda: bash(box, "test -e shared/ready")[0] == 0)
    box.suspend()
    holder.write(b"\n")
    assert holder.wait(timeout=60).stdout == b"held\n7\n"


def test_files_outside_kept_folders_are_not_memory_and_survive_a_fork(client):
    with client.create(memory="48Mi") as box:
        fill = "mkdir -p /opt; yes | head -c 56M >/opt/big; cp /opt/big /tmp/big; cksum /opt/big /tmp/big"
        code, sums = bash(box, fill)
        assert (code, sums.count(f" {56 << 20} ")) == (0, 2)
        (child,) = box.fork()
        assert bash(child, "cksum /opt/big /tmp/big") == (0, sums)
        assert box.info().rollbacks == child.info().rollbacks == 0


CHANGE = """set -e
mkdir -p /workspace/a /skipped; echo one >/tmp/x; ln /tmp/x /tmp/y; echo secret >/cache/kept
python3 -c 'import os; os.setxattr("/tmp/x", "user.note", b"hi")'
rm /usr/bin/make; rm -r /usr/share/git-core; mkdir /usr/share/git-core
chown 5:6 /usr/bin/id; chmod 4711 /usr/bin/id
"""


def test_a_commit_has_exactly_the_changes_to_the_root(client, monkeypatch):
    with client.create() as ordinary, pytest.raises(substrate.InvalidArgument, match="for_image"):
        commit(ordinary)
    spec = pb.ActorSpec(for_image=True, persist=["/cache"])
    monkeypatch.setattr("substrate.client.arguments.actor_spec", lambda _: spec)
    with client.create() as step:
        monkeypatch.undo()
        assert bash(step, CHANGE) == (0, "")
        step.suspend()
        with tarfile.open(fileobj=io.BytesIO(step.exec(["/.ax/export-changes"]).stdout)) as layer:
            files = {member.name: member for member in layer if not member.isdir()}
        assert files.keys() == {
            *("etc/resolv.conf", "tmp/x", "tmp/y", "usr/bin/id"),
            *("usr/bin/.wh.make", "usr/share/git-core/.wh.templates"),
        }
        assert (files["usr/bin/id"].uid, files["usr/bin/id"].gid, files["usr/bin/id"].mode) == (5, 6, 0o4711)
        assert (files["tmp/y"].linkname, files["tmp/x"].pax_headers["SCHILY.xattr.user.note"]) == (
            "tmp/x",
            "hi",
        )
        image = commit(step, "/skipped/")
        bash(step, "touch /.wh.etc")
        with pytest.raises(substrate.ImageError, match=r"/\.wh\.etc"):
            commit(step)
    with client.create(image=image.reference) as box:
        script = "ls -d /workspace/a /usr/share/git-core/* /usr/bin/make /skipped /cache/kept 2>/dev/null"
        assert bash(box, script)[1] == "/workspace/a\n"


def commit(box, *exclude):
    link = box._inner._link
    return finish(link.call("CommitActor", pb.CommitRequest(actor=link.ref, exclude=exclude)))
