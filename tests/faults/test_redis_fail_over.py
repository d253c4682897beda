"""A cluster on Redis Sentinel, whose replica is held back and then promoted."""

from contextlib import suppress

import pytest

import substrate
from bench.sentinel import Replicated
from tests.support.cluster import Cluster
from tests.support.programs import eventually


def test_lost_writes_hold_the_cluster_and_actors_that_went_back_say_so(tmp_path):
    (home := tmp_path / "home").mkdir()
    with (
        Replicated(tmp_path) as redis,
        Cluster(home, redis=redis.url, workers=1, slots=4) as cluster,
        cluster.connect() as client,
    ):
        changed, untouched, deleted = (
            client.create("changed"),
            client.create("untouched"),
            client.create("deleted"),
        )
        for box in (changed, untouched):
            box.write_file("note", b"old")
            box.suspend()
        token = cluster.ax("token", "create", "ci", "--atespace", "default").stdout.split()[0]

        def as_tenant():
            with substrate.connect(cluster.endpoint.server, token=token) as tenant:
                return tenant.actors()

        assert len(as_tenant()) == 3
        redis.hold_replica_back()
        changed.write_file("note", b"new")
        changed.suspend()
        deleted.delete()
        cluster.ax("token", "revoke", "ci", "--atespace", "default")
        packs = set((home / "store" / "packs").iterdir())
        redis.fail_over()

        def has_gone_back(name):
            # The leader's term ends meanwhile, which cuts off a call that is under way.
            with suppress(substrate.Unavailable, substrate.ConnectionLost, substrate.NotFound):
                return client.get(name).info().rollbacks

        eventually(lambda: has_gone_back("changed") and has_gone_back("deleted"))
        with pytest.raises(substrate.Unavailable, match="lost acknowledged writes"):
            untouched.exec(["true"])
        with pytest.raises(substrate.Unauthenticated):
            as_tenant()
        assert "lost acknowledged writes" in cluster.ax("gc", check=False).stderr
        assert "lost acknowledged writes" in cluster.ax("check", check=False).stdout
        assert packs <= set((home / "store" / "packs").iterdir())

        redis.forget_old_primary()
        cluster.ax("gc", "--adopt", check=False)
        assert len(as_tenant()) == 3  # The administrator has accepted that it is back.
        with pytest.raises(substrate.RolledBack, match="Redis lost its latest state"):
            changed.read_file("note")
        assert changed.read_file("note") == untouched.read_file("note") == b"old"
        assert changed.exec(["cat", "note"]).stdout == b"old"
    assert redis.url in (home / "backend.json").read_text()
