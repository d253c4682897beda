"""State survives suspends that move an actor between workers with nothing cached."""

import os
import sqlite3

import pytest

import substrate
from bench.large_heap import empty_cache
from tests.support.cluster import Cluster
from tests.support.programs import Counter
from tests.support.relay import Relay

CYCLES = 10
DATABASE = """
import sqlite3, sys
database = sqlite3.connect("/workspace/rows.db", isolation_level=None)
database.execute("pragma journal_mode=wal")
database.execute("create table rows (number, kind)")
for line in sys.stdin:
    # Each cycle falls inside an open transaction, after one that was committed.
    if database.in_transaction:
        database.execute("commit")
    database.execute("begin")
    database.execute("insert into rows values (?, zeroblob(9000))", (int(line),))
    print(database.execute("select sum(number) from rows").fetchone()[0], flush=True)
database.execute("commit")
database.close()
"""


@pytest.fixture(scope="module")
def link(s3):
    relay = Relay(s3.endpoint)
    yield relay
    relay.close()


@pytest.fixture(scope="module")
def cluster(s3, link, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", link.url)
        with Cluster(tmp_path_factory.mktemp("on-s3"), store=s3.url()) as running:
            patch.undo()
            yield running


def cycles(cluster, client, actor):
    workers = [worker.name for worker in client.workers()]
    for cycle in range(CYCLES):
        actor.suspend()
        empty_cache(cluster.home)
        actor.resume(worker=workers[cycle % 2])
        woke = [event for event in actor.events() if event.kind == "woke"][-1]
        assert (actor.info().worker, "stored" in woke.detail) == (workers[cycle % 2], True)
        yield cycle
    assert actor.info().rollbacks == 0


def test_a_server_keeps_its_ram_and_files(cluster, client):
    counter = Counter(client)
    counter.visit()
    blob = os.urandom(300_000)
    counter.actor.write_file("/workspace/blob", blob)
    for folder in ("/tmp", "/root"):
        counter.actor.write_file(f"{folder}/note", folder)
    for cycle in cycles(cluster, client, counter.actor):
        counter.visit(f"cycle {cycle};")
    assert counter.actor.read_file("blob") == blob
    assert counter.actor.exec(["cat", "/tmp/note", "/root/note"]).stdout == b"/tmp/root"
    assert counter.actor.logs().count(b"POST / ") == CYCLES + 1


def test_a_shell_keeps_its_background_child(cluster, client):
    box = client.create()
    shell = box.shell()
    shell.run("coproc { total=0; while read n; do total=$((total + n)); echo $total | tee -a totals; done; }")
    shell.run(
        "mkdir gone; touch a; ln a b; ln -s a c; mkdir -m 700 empty; truncate -s 1G holes; touch $'\\xff'"
    )
    listing = (
        "find . ! -name totals ! -name . -printf '%p %y %m %n %s %T@ %l\\n' | grep -av '^./empty' | sort"
    )
    before = shell.run(f"rmdir gone; {listing}").stdout
    for cycle in cycles(cluster, client, box):
        done = shell.run(
            f"echo {cycle} >&${{COPROC[1]}}; read -u ${{COPROC[0]}} total; echo $total", timeout=30
        )
        assert int(done.stdout) == sum(range(cycle + 1))
    assert shell.run(listing).stdout == before
    assert shell.run("stat -c %a empty").stdout == b"700\n"
    # gVisor reports a file's blocks from its size, so look for the holes on the host.
    assert [file.stat().st_blocks for file in (cluster.home / "cache").rglob("holes")] == [0]
    assert len(box.read_file("totals").split()) == CYCLES


def test_an_open_sqlite_database_stays_whole(cluster, client, tmp_path):
    box = client.create()
    writer = box.start(["python3", "-c", DATABASE], stdin=True)
    writer.write("0\n")
    for cycle in cycles(cluster, client, box):
        writer.write(f"{cycle}\n")
    writer.write("", close=True)
    done = writer.wait(30)
    assert (done.exit_code, int(done.stdout.split()[-1])) == (0, sum(range(CYCLES))), done.stderr
    box.download("rows.db", tmp_path / "rows.db")
    database = sqlite3.connect(tmp_path / "rows.db")
    assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
    assert database.execute("select count(*) from rows").fetchone() == (CYCLES + 1,)
    database.close()


def test_with_the_store_down_a_suspend_and_ax_down_fail_and_nothing_is_lost(cluster, client, link):
    counter = Counter(client, "steady")
    counter.visit()
    link.cut()
    try:
        with pytest.raises(substrate.SuspendFailed, match="s3://"):
            counter.actor.suspend()
        assert counter.actor.info().state == "Running"
        counter.visit()
        refused = cluster.ax("down", check=False)
        assert refused.returncode == 1
        assert f"{client.atespace}/steady" in refused.stderr
        counter.visit()
    finally:
        link.mend()
    counter.actor.suspend()
    empty_cache(cluster.home)
    assert counter.visit() == "stored"
