"""What the first release stored wakes whole. A RAM image is tied to its CPU, so that release runs here."""

import json
import os
import random
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import substrate
from bench.released import PACKAGES, REPOSITORY, export
from substrate.provision import cache_dir
from substrate.provision.runsc_download import debian_build
from tests.support.cluster import Cluster


def use_new_account(account, patch):
    """Returns its site-packages. A Python actor sees that, unlike a checkout, so it can load a handle."""
    site = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": str(account / ".local")}))
    site.mkdir(parents=True)
    patch.setenv("AX_CACHE", str(cache_dir()))
    patch.setenv("HOME", str(account))
    patch.setenv("PYTHONPATH", str(site))
    return site


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """A client of today's code on the first release's home, and what that release reported."""
    folder = tmp_path_factory.mktemp("upgrade")
    with pytest.MonkeyPatch.context() as patch:
        site = use_new_account(folder / "old", patch)
        export(site)
        writer = [sys.executable, "-P", Path(__file__).with_name("first_release_writer.py"), folder / "home"]
        environment = os.environ | {"AX_RUNSC": str(debian_build(None).path)}
        written = json.loads(subprocess.check_output(writer, env=environment, cwd=folder, timeout=300))
        assert Path(written["code"]).is_relative_to(site)

        site = use_new_account(folder / "new", patch)
        for package in PACKAGES:
            shutil.copytree(REPOSITORY / package, site / package)
        with Cluster(folder / "home", workers=1) as cluster, cluster.connect() as client:
            patch.undo()
            yield client, written


def test_a_python_actor_wakes_with_its_code_state_and_handles(upgraded):
    client, written = upgraded
    keeper, box = client.get("keeper"), client.get("box")
    numbers = random.Random(7)
    assert [written["drawn"], keeper.call.draw()] == [numbers.random(), numbers.random()]
    assert keeper.call.add("third") == (["first", "second", "third"], ["second", "third"], 6)
    keeper.suspend()
    for actor in (keeper, *keeper.fork()):
        get = actor.call.get
        assert type(get("actor")) is substrate.Actor and get("actor").id == box.id
        assert (get("shell").name, get("process").id) == ("default", written["process"])
        assert (get("info").id, get("info").waiting, get("result").stdout) == (box.id, "", b"set\n")
        assert type(get("error")) is substrate.NotFound
        assert actor.call.read("/tmp/scratch") == "in tmp"
        assert actor.call.read("/workspace/kept") == "in workspace"
        assert actor.call.add("last")[0] == ["first", "second", "third", "last"]


def test_a_golden_template_still_makes_actors(upgraded):
    client, _ = upgraded
    with client.create(template="golden") as clone:
        reply = clone.request("GET", "/")
        assert (reply.status_code, reply.headers["ate-tier"] != "new") == (200, True)


def test_a_sandbox_with_the_old_guest_wakes_with_its_shell_and_processes(upgraded, tmp_path):
    client, written = upgraded
    box = client.get("box")

    def check(actor):
        assert actor.exec(["cat", "/workspace/file", "/tmp/file"]).stdout == b"on diskin RAM"
        said = actor.shell().run("kill -0 $JOB && greet $WORD; pwd", timeout=60)
        assert (said.stdout, said.exit_code) == (b"hello remembered\n/tmp\n", 0)
        assert actor.shell("new").run("echo ${WORD:-unset}", timeout=60).stdout == b"unset\n"

    check(box)
    with pytest.raises(substrate.Incompatible):  # It must not run as root instead.
        box.exec(["true"], user="7")
    box.write_file("folder/new", b"written today")
    box.suspend()
    for actor in (*box.fork(), box):
        check(actor)
        assert actor.read_file("folder/new") == b"written today"
        process = actor.process(written["process"])
        process.write(b"after\n", close=True)
        assert process.wait(timeout=60).stdout == b"1 before\n2 after\n"
    box.download("folder", tmp_path / "copy")
    box.upload(tmp_path / "copy", "again")
    assert box.read_file("again/new") == b"written today"

    box.rollback(written["mark"])
    check(box)
    assert box.exec(["ls", "/workspace"]).stdout == b"file\n"


def test_file_calls_work_beside_the_old_guest_or_say_why_not(upgraded):
    client, _ = upgraded
    with client.get("box").fork()[0] as box:
        assert box.make_folder("made/inner").kind == "folder"
        assert box.move("/tmp/file", "made/file").size == len("in RAM")
        assert [each.name for each in box.list_files("made", depth=2)] == ["file", "inner"]
        box.remove("made")
        with pytest.raises(substrate.Missing, match="/workspace/made"):
            box.stat("made")
        with pytest.raises(substrate.Incompatible, match="started by a release that cannot"):
            box.write_file("owned", "", user="nobody")
