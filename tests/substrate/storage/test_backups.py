import asyncio
import itertools
import random
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace
from redis.asyncio import Redis

from ax_api.proto import ax_pb2 as ax
from ax_api.resources.queue import WorkQueue
from ax_api.resources.records import Key, Record, Records
from scheduler import Actor, RedisRecords, listing
from scheduler.records import undo
from scheduler.records.protocol import Change
from snapshot import Repository, open_store
from substrate.cluster.home import read_key
from substrate.control.actors.templates import ActorFactory
from substrate.control.auth.guard import Guard
from substrate.errors import Corrupt, Incompatible, InvalidArgument, SetupError, Unavailable
from substrate.net.session import SessionState
from substrate.proto import control_pb2 as pb
from substrate.proxy.outbound.kept_calls import KeptActor, KeptCalls
from substrate.proxy.outbound.usage_store import Record as Usage
from substrate.proxy.outbound.usage_store import UsageStore
from substrate.storage import image_references, keys, version
from substrate.storage.backend import Backend
from substrate.storage.backups.pins import Backups
from substrate.storage.backups.restore import restore_records
from substrate.storage.catalog import RedisCatalog
from substrate.storage.keys import VERSION as VERSION_KEY
from substrate.storage.moment import Moment, logged_script
from substrate.storage.secrets import Secrets
from substrate.traces.service import TraceService

FIXTURE = Path(__file__).parent / "fixtures" / "records-1"
KEY = bytes(32)


@pytest.fixture
async def redis(redis_url):
    async with Redis.from_url(redis_url) as client:
        yield client


@pytest.fixture
async def store(redis, tmp_path):
    store = open_store(str(tmp_path / "store"))
    await Repository.open(store, RedisCatalog(redis), KEY)
    return store


async def back_up(redis, path, meanwhile=None):
    async with Backups(redis, KEY).taking() as (backup, pieces):
        if meanwhile:
            await meanwhile
        path.write_bytes(b"".join([piece async for piece in pieces]))
    return backup.name


async def test_records_of_version_1_still_open(redis, redis_url, tmp_path):
    key, folder = read_key(FIXTURE / "key"), str(shutil.copytree(FIXTURE / "store", tmp_path / "store"))
    await restore_records(FIXTURE / "backup", redis, open_store(folder), key)
    connection, repository = await Backend(redis_url, folder, key).open()
    await connection.aclose()

    (actor,), _ = await listing.page(RedisRecords(redis), "team", {"kind": "box"}, "", 10)
    assert (actor.name, actor.state, len(actor.checkpoints)) == ("box", "Suspended", 1)
    assert pb.ActorSpec.FromString(actor.spec).env == {"A": "b"}
    assert await repository.catalog.locate(actor.snapshot)
    assert await Backups(redis, key).holding([actor.snapshot]) == {actor.snapshot}
    assert await Secrets(redis, key).text("team", pb.SecretKey(name="secret", key="k")) == "v"
    assert (await ActorFactory(redis, None, None, None, "").get_template("team", "template")).golden
    assert (await Records(redis).get(ax.Task, "team", "task")).resource.spec.command == ["sleep", "999"]
    guard = Guard("admin", redis)
    await guard.tokens.load()
    assert str(guard.identify((FIXTURE / "token").read_text().strip())) == "team/ci"


async def test_a_backup_is_of_one_moment_and_leaves_out_leases(redis, store, tmp_path):
    many = {b"%d" % n: b"\xff%d" % n for n in range(1500)}
    await redis.hset("{ax}:hash", mapping=many)
    await redis.sadd("{ax}:set", *many)
    await redis.zadd("{ax}:zset", {"a": 0.1 + 0.2, "b": float("inf")})
    entries = [(await redis.xadd("{ax}:stream", {"k": n}), {b"k": b"%d" % n}) for n in range(201)]
    await redis.set("{ax}:string", "then")
    await redis.set("{ax}:leader", "me", ex=100)
    await redis.hset("{ax}:workers", "w", "x")
    await redis.set("not-ours", "x")
    change = logged_script(redis, "redis.call('SET', KEYS[1], 'later') redis.call('INCR', KEYS[2])")
    await back_up(redis, tmp_path / "file", meanwhile=change(["{ax}:string", "{ax}:new"], []))
    assert not await redis.keys("{ax}-*")

    await redis.flushall()
    await restore_records(tmp_path / "file", redis, store, KEY)
    assert await redis.hgetall("{ax}:hash") == many and await redis.smembers("{ax}:set") == set(many)
    assert await redis.zmscore("{ax}:zset", ["a", "b"]) == [0.1 + 0.2, float("inf")]
    assert await redis.xrange("{ax}:stream") == entries and await redis.get("{ax}:string") == b"then"
    assert not await redis.exists("{ax}:leader", "{ax}:workers", "not-ours", "{ax}:new")


async def test_a_backup_that_is_cut_short_pins_nothing(redis, store, tmp_path):
    await redis.hset("{ax}:references", "snapshot", 1)
    with pytest.raises(Exception, match="lost its log"):
        await back_up(redis, tmp_path / "file", meanwhile=redis.delete(undo.KEY))
    assert await Backups(redis, KEY).list() == [] and not await redis.keys("{ax}:backups*")


@pytest.mark.parametrize(
    ("spoil", "error", "cause"),
    [
        (lambda data: data[:-1], Corrupt, "cut off"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), Corrupt, "damaged"),
        (lambda data: data[:8] + b"\3" + data[9:], Incompatible, "upgrade"),
        (lambda data: b"", InvalidArgument, "not written by"),
    ],
)
async def test_a_bad_file_leaves_redis_empty(redis, store, tmp_path, spoil, error, cause):
    await back_up(redis, file := tmp_path / "file")
    await redis.flushall()
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(error, match=cause):
        await restore_records(file, redis, store, KEY)
    assert await redis.keys() == []


async def test_a_wrong_key_or_store_leaves_redis_empty(redis, store, tmp_path):
    await back_up(redis, file := tmp_path / "file")
    await redis.flushall()
    await Repository.open(foreign := open_store(str(tmp_path / "foreign")), RedisCatalog(redis), KEY)
    await redis.flushall()
    for given, key, cause in (
        (store, b"k" * 32, "another encryption key"),
        (foreign, KEY, "not made on the store"),
        (open_store(str(tmp_path / "empty")), KEY, "is not a store"),
    ):
        with pytest.raises(SetupError, match=cause):
            await restore_records(file, redis, given, key)
        assert await redis.keys() == []


async def test_no_server_starts_on_newer_or_half_restored_records(redis, redis_url, store, tmp_path):
    await back_up(redis, file := tmp_path / "file")
    backend = Backend(redis_url, store.url, KEY)
    await redis.set(VERSION_KEY, version.VERSION + 1)
    with pytest.raises(Incompatible, match="upgrade"):
        await backend.open()
    await redis.mset({VERSION_KEY: version.RESTORING, "{ax}:stray": 1})
    with pytest.raises(SetupError, match="ax restore"):
        await backend.open()
    await restore_records(file, redis, store, KEY)
    assert await redis.mget(VERSION_KEY, "{ax}:stray") == [b"%d" % version.VERSION, None]


async def test_scripts_touch_only_the_keys_that_they_declare(redis, store, tmp_path):
    await redis.hset("{ax}:references", "snapshot", 1)
    async with redis.monitor() as monitor:
        await back_up(redis, file := tmp_path / "file")
        await redis.flushall()
        await restore_records(file, redis, store, KEY)
        await redis.echo("done")
        declared, checked = set(), 0
        while (seen := await monitor.next_command())["command"] != "ECHO done":
            keys = {word for word in seen["command"].split() if word.startswith("{ax}")}
            if seen["client_type"] == "lua":
                assert keys <= declared, seen
                checked += 1
            elif seen["command"].startswith("EVAL"):
                declared = keys
    assert checked


async def content(redis):
    """Every record but for leases, backups and the queue's stream."""
    readers = {b"hash": redis.hgetall, b"set": redis.smembers, b"string": redis.get}
    readers[b"zset"] = lambda key: redis.zrange(key, 0, -1, withscores=True)
    left_out = (b"{ax}:backups", b"{ax}:batch", b"{ax}:leader", b"{ax}:version", b"{ax}:api:work")
    found = [key for key in await redis.keys("{ax}:*") if not key.startswith(left_out)]
    return {key: await readers[await redis.type(key)](key) for key in found}


async def test_a_backup_is_of_its_first_moment_whatever_is_written_between_its_steps(
    redis, store, tmp_path, monkeypatch
):
    choose, numbers, actors = random.Random(1), itertools.count(1), {}
    records, resources, catalog = RedisRecords(redis), Records(redis), RedisCatalog(redis)
    secrets, queue, binding = Secrets(redis, KEY), WorkQueue(redis), (await catalog.state()).binding
    term = await records.acquire("token", "", 600)
    await redis.xgroup_create("{ax}:api:work", "controllers", "0", mkstream=True)

    async def write():
        number, name = next(numbers), f"n{choose.randrange(100)}"
        old, snapshot = actors.pop(name, None), f"s{number}"
        new = old or Actor(f"id{number}", "team", name, b"", 0, 0, labels={"k": name})
        new = replace(new, spec=b"%d" % number, snapshot=snapshot, revision=number, wake_at=float(number))
        if stays := not old or choose.random() < 0.6:
            actors[name] = new
        change = Change([(old, new if stays else None)], minted=snapshot)
        assert not (await records.write(term, number, [change]))[0].refusal
        await catalog.register(binding, number.to_bytes(12), 1000, [snapshot], 0)
        await catalog.forget([old.snapshot] if old else [])
        task = ax.Task(metadata=ax.ObjectMeta(name=snapshot))
        await resources.edit(ax.Task, "team", name, lambda _: Record(task) if stays else None)
        await secrets._table.put("team", name, {"n": number})
        ((entry, _),) = await redis.xrange("{ax}:api:work", count=1)
        await queue.finish(Key("task", "team", name), [entry] * (number % 2), (1, 2), timer=number)

    for _ in range(100):
        await write()
    then, in_use = await content(redis), {actor.snapshot for actor in actors.values()}
    work = {fields[b"key"] for _, fields in await redis.xrange("{ax}:api:work")}
    backups, hscan = Backups(redis, KEY), redis.hscan

    async def write_then_scan(key, *arguments, **options):
        for _ in range(5 * (key != undo.KEY)):
            await write()
        released = in_use - await records.referenced(sorted(in_use))
        assert await backups.holding(sorted(released)) == released
        return await hscan(key, *arguments, **options)

    with monkeypatch.context() as patch, (file := tmp_path / "file").open("wb") as output:
        patch.setattr("substrate.storage.backups.reading.PAGE", 20)
        patch.setattr(redis, "hscan", write_then_scan)
        async with backups.taking() as (backup, pieces):
            async for piece in pieces:
                output.write(piece)
                await write()
    assert await content(redis) != then
    assert {each async for page in backups.snapshots(backup.name) for each in page} == in_use

    await redis.flushall()
    await restore_records(file, redis, store, KEY)
    assert await content(redis) == then and await backups.holding(sorted(in_use)) == in_use
    assert work <= {fields[b"key"] for _, fields in await redis.xrange("{ax}:api:work")}


async def test_an_image_is_found_though_it_moves_between_records_during_the_scan(redis):
    record, move = b"\x40" + b"a" * 64, logged_script(redis, "redis.call('HDEL', KEYS[1], 'spec')")
    await redis.hset("{ax}:blobs", "spec", record)
    async with Moment.now(redis) as moment:
        await move(["{ax}:blobs"], [])
        assert await image_references.named_at(redis, moment, image_references.RECORDS) == {"a" * 64}


async def test_a_backup_fails_beside_a_worker_that_keeps_no_undo_log(redis, store, tmp_path):
    with pytest.raises(Unavailable, match="finish the upgrade"):
        await back_up(redis, tmp_path / "file", meanwhile=redis.hincrby("{ax}:store:state", "registrations"))


async def test_a_stream_of_new_resources_does_not_starve_a_backup(redis, store, tmp_path):
    records, numbers, backed_up = Records(redis), itertools.count(), asyncio.Event()

    async def create_tasks():
        while not backed_up.is_set():
            name = f"task-{next(numbers)}"
            task = ax.Task(metadata=ax.ObjectMeta(name=name))
            await records.edit(ax.Task, "team", name, lambda _, task=task: Record(task))

    creators = [asyncio.create_task(create_tasks()) for _ in range(16)]
    try:
        while len(await records.names(ax.Task, "team")) < 100:
            pass
        await back_up(redis, file := tmp_path / "file")
    finally:
        backed_up.set()
        await asyncio.gather(*creators)
    await redis.flushall()
    await restore_records(file, redis, store, KEY)
    assert len(await records.select(ax.Task, "team", {})) == len(await records.names(ax.Task, "team")) >= 100


async def test_an_index_that_is_finished_during_a_backup_is_unfinished_in_it(redis, store, tmp_path):
    usage = UsageStore(redis)
    await usage.take_over()
    await redis.hdel(keys.USAGE_STATE, "indexed")
    await back_up(redis, tmp_path / "backup", usage.mark_indexed())
    assert await redis.hexists(keys.USAGE_STATE, "indexed")
    await redis.flushdb()
    await restore_records(tmp_path / "backup", redis, store, KEY)
    assert not await redis.hexists(keys.USAGE_STATE, "indexed")


async def test_kept_calls_timers_and_the_marks_of_sweeps_are_of_the_backups_moment(redis, store, tmp_path):
    kept, usage = [KeptCalls(redis, KEY, is_proxy=each) for each in (False, True)], UsageStore(redis)
    calls = KeptActor(SessionState("proxy", 1, 0, 0, [], {}), {})
    await usage.take_over()
    for each in kept:
        await each.put({"before": calls})
    then = await content(redis)

    async def write():
        for each in kept:
            await each.forget("before")
            await each.put({f"after-{number}": calls for number in range(4100)})  # More than Lua can unpack.
        await usage.index({"actor": Usage(account="account")})
        await usage.move_cursor(7)
        await WorkQueue(redis).add_missing_timers({Key("task", "team", "later"): 1.5})
        await TraceService(redis, store, KEY, 1).retention.collect()
        assert await redis.zscore(keys.API_TIMERS, str(Key("task", "team", "later"))) == 1.5

    await back_up(redis, tmp_path / "backup", write())
    await redis.flushdb()
    await restore_records(tmp_path / "backup", redis, store, KEY)
    assert await content(redis) == then


async def test_a_reader_that_stalls_holds_up_neither_a_collection_nor_a_backup(redis, store, tmp_path):
    backups = Backups(redis, KEY)
    async with backups.spooled() as (backup, file):
        assert await image_references.named_now(redis) == set()
        with pytest.raises(EOFError):
            async with backups.spooled():
                raise EOFError
        (tmp_path / "backup").write_bytes(file.read())
    assert await backups.list() == [backup]
    await redis.flushdb()
    assert await restore_records(tmp_path / "backup", redis, store, KEY) == backup.name
