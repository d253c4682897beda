import asyncio
from ipaddress import ip_address
from types import SimpleNamespace

import pytest
from redis.exceptions import ConnectionError, ResponseError

from bench.sentinel import Replicated
from scheduler import RedisRecords, WorkerLease
from scheduler.errors import Deposed
from scheduler.fleet import WorkerInfo
from snapshot import Repository, open_store
from substrate.control.maintenance.collecting import Collection
from substrate.control.maintenance.recovery import Recovery
from substrate.errors import SetupError
from substrate.model.settings import Settings
from substrate.proxy.outbound import own_ports
from substrate.storage import keys, lost_writes, sentinel_url
from substrate.storage.backend import connect_redis, redis_address
from substrate.storage.catalog import RedisCatalog
from substrate.storage.sentinels import View, choose
from tests.snapshot.rig import KEY, Rig
from tests.support.certificates import write_certificate


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(lost_writes, "seen_histories", set())


async def answered(call):
    async with asyncio.timeout(60):
        while True:
            try:
                return await call()
            except ConnectionError:
                await asyncio.sleep(0.05)


def test_a_url_names_the_sentinels_the_primary_and_both_logins():
    url = "rediss+sentinel://me:p%40ss@a, b:1,[::1]:2/my%20ax/3?sentinel_password=s&ssl_ca_certs=/ca"
    parsed = sentinel_url.parse(url)
    assert parsed.sentinels == [("a", 26379), ("b", 1), ("::1", 2)] and parsed.name == "my ax"
    assert {"username": "me", "password": "p@ss", "db": 3}.items() <= parsed.redis_options.items()
    assert {
        "username": None,
        "password": "s",
        "ssl_ca_certs": "/ca",
    }.items() <= parsed.sentinel_options.items()
    assert redis_address(url) == "a, b:1,[::1]:2/my%20ax/3"


@pytest.mark.parametrize("rest", ["@a:1", "@a:1/", "@a:x/ax", "@a,,b/ax", "@a/ax/db", "/x@a/ax", "/x"])
async def test_a_bad_url_is_refused_without_its_password(rest):
    with pytest.raises(SetupError, match="Redis URL is not valid") as refusal:
        await connect_redis(f"redis+sentinel://:hunter2{rest}")
    assert "hunter2" not in str(refusal.value)


def test_only_a_majority_that_sees_the_primary_lets_writes_skip_a_replica():
    last = View(1, ("a", 1), is_down=False, replicas=2, in_step=2)
    alone, moved = last._replace(in_step=0), View(2, ("b", 1), False, 2, 0)
    assert choose(last, [alone, alone], is_majority=True).in_step == 0
    assert choose(last, [alone, last], is_majority=True).in_step == 2
    assert choose(last, [alone], is_majority=False).in_step == 2
    assert choose(last, [alone, alone._replace(is_down=True)], is_majority=True).in_step == 2
    assert choose(last, [last, moved], is_majority=True) == moved


async def test_over_tls_a_fail_over_keeps_every_acknowledged_write(tmp_path):
    write_certificate(certificate := tmp_path / "certificate.pem")
    with Replicated(tmp_path, certificate=certificate) as servers:
        for wrong, right, cause in (
            ("watch%26word", "x", "sentinel_password"),
            ("/ax?", "/other?", "watches no primary of that name"),
            ("hunter2%2F", "x", "invalid username-password"),
            ("ssl_ca_certs", "ssl_ca_path", "certificate verify failed"),
        ):
            with pytest.raises(SetupError, match=cause):
                await connect_redis(servers.url.replace(wrong, right))

        first = f"127.0.0.1:{servers.sentinels[0]}"
        url = servers.url.replace(f"{first},", "")  # It is found all the same.
        async with await connect_redis(url) as redis:
            own = own_ports.OwnPorts(own_ports.services(Settings("", redis=url), {}), list)
            own._is_ours_here = lambda port: asyncio.sleep(0, False)  # As if they ran on other machines.
            assert all([await own.includes(ip_address("127.0.0.1"), port) for port in servers.ports])
            assert not await own.includes(ip_address("127.0.0.1"), 1)

            await RedisRecords(redis).acquire("token", "", 60)
            await asyncio.gather(*(redis.incr("n") for _ in range(10)))
            with pytest.raises(ResponseError, match="WRONGTYPE"):
                await redis.hset("n", "a", "b")
            assert await redis.pipeline().incr("n").get("n").execute() == [11, b"11"]

            servers.stall_replica()
            with pytest.raises(ConnectionError, match="only 0 of 1 replicas"):
                await redis.incr("n")
            await asyncio.to_thread(servers.fail_over)
            assert await answered(lambda: redis.incr("n")) == 12
            assert not await lost_writes.reason(redis)


async def test_a_worker_or_the_store_notices_lost_writes_when_the_leader_died_too(tmp_path):
    with Replicated(tmp_path) as servers:
        async with await connect_redis(servers.url) as on_worker:
            info = WorkerInfo(
                id="w", name="w", node="n", pid=1, address="", slots=1, max_residents=1, memory=1
            )
            await (lease := WorkerLease(on_worker, info, 60)).register()
            async with await connect_redis(servers.url) as on_leader:
                term = await RedisRecords(on_leader).acquire("token", "", 60)
                store = open_store(str(tmp_path / "store"))
                repository = await Repository.open(store, RedisCatalog(on_leader), KEY)
                assert not await Recovery(on_leader, None, repository, None).examine()

                await asyncio.to_thread(servers.hold_replica_back)
                await answered(lambda: on_leader.set("written", "alone"))
                await Rig(repository, tmp_path).stored({"ram": b"x"})
                collection = Collection(on_leader, SimpleNamespace(), repository, None, None)
                assert "no replica" in (await collection.collect(thorough=True)).refused
            lost_writes.remember("actor", 7)
            assert await lease.renew()
            await asyncio.to_thread(servers.fail_over)

            async with await connect_redis(servers.url) as later:
                assert not await later.get("written") and not await lost_writes.reason(later)
                assert "lost acknowledged writes" in await answered(lambda: lost_writes.reason(on_worker))
                assert await later.zscore(keys.REACHED_EPOCHS, "actor") == 7
                assert not await lease.renew()
                with pytest.raises(Deposed):
                    await RedisRecords(later).extend(term, "", 60)

                # As if no process had survived.
                await later.hdel(keys.LOST_WRITES, "history", "reason")
                lost_writes.seen_histories.clear()
                repository = await Repository.open(store, RedisCatalog(later), KEY)
                assert "lost acknowledged writes" in await Recovery(later, None, repository, None).examine()
