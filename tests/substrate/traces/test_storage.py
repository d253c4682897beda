"""Traces on a real Redis and a folder: order, encryption, outages, lost servers and retention."""

import asyncio
import json
import random
import shutil
import threading
import time
from pathlib import Path

import pytest
from redis.asyncio import Redis
from redis.exceptions import ConnectionError

from snapshot import StoreError, open_store
from substrate.errors import Corrupt, Incompatible, NotFound, Unavailable
from substrate.storage import keys
from substrate.traces import buffer, retention
from substrate.traces.lines import Line
from substrate.traces.service import TraceService

KEY = b"k" * 32


class Rig:
    def __init__(self, redis, folder):
        self.redis, self.folder, self.store = redis, folder, open_store(str(folder))

    async def lead(self, seconds=3600):
        self.service = TraceService(self.redis, self.store, KEY, seconds)
        self.writer = self.service.writer
        await self.writer.take_over()

    def add(self, name, uid="u", **fields):
        self.service.traces.add_to_task("s", name, uid, "note", **fields)

    async def read(self, name, after=0, previous=0, follow=False):
        trace = await self.service.reader.find("s", name, "", previous)
        pieces = [piece async for piece in self.service.reader.read(trace, after, follow=follow)]
        return [json.loads(line) for line in b"".join(pieces).splitlines()]

    @property
    def segments(self):
        return sorted(self.folder.glob("traces/*"))


@pytest.fixture
async def rig(redis_url, tmp_path):
    async with Redis.from_url(redis_url) as redis:
        await (made := Rig(redis, tmp_path)).lead()
        yield made


def values(lines):
    return [line.get("n", line["kind"]) for line in lines]


async def test_lines_come_back_in_order_through_failures_and_changes_of_leader(rig, monkeypatch):
    chance, added = random.Random(1), {"a": [], "b": []}
    put = rig.store.put

    def flaky_put(*arguments):
        put(*arguments)
        if chance.random() < 0.2:
            raise StoreError("it was stored, but the reply was lost")

    monkeypatch.setattr(rig.store, "put", flaky_put)
    for n in range(200):
        rig.add(name := chance.choice("ab"), n=n, text="confidential\u2028\r\n\udc80")
        added[name].append(n)
        while chance.random() < 0.5:
            try:
                await rig.writer.flush()
            except StoreError:
                continue
            if chance.random() < 0.1:
                await rig.lead()
    monkeypatch.undo()
    for name, expected in added.items():
        lines = await rig.read(name)
        assert values(lines) == expected
        assert [line["seq"] for line in lines] == list(range(1, len(expected) + 1))
        assert [line["time"] for line in lines] == sorted(line["time"] for line in lines)
        for after in chance.sample(range(len(expected)), 8):
            assert await rig.read(name, after) == lines[after:]
    assert not any(b"confidential" in file.read_bytes() for file in rig.segments)
    assert max(map(len, await rig.redis.hvals(keys.TRACE_HEADS))) < 500


async def test_a_commit_whose_reply_is_lost_repeats_no_line(rig, monkeypatch):
    commit = rig.writer._index.commit

    async def unanswered(*arguments):
        await commit(*arguments)
        raise ConnectionError

    rig.add("a", n=1)
    with monkeypatch.context() as patched, pytest.raises(ConnectionError):
        patched.setattr(rig.writer._index, "commit", unanswered)
        await rig.writer.flush()
    rig.add("a", n=2)
    assert values(await rig.read("a")) == [1, 2]


async def test_many_traces_share_one_object(rig):
    for n in range(500):
        rig.add(f"t{n}", n=n)
    await rig.writer.flush()
    assert len(rig.segments) == 1 and values(await rig.read("t77")) == [77]


async def test_a_lost_server_leaves_a_gap_only_where_it_lost_lines_and_cannot_write_late(rig):
    rig.add("a", n=1), rig.add("b", n=1)
    await rig.writer.flush()
    rig.add("a", n=2)
    await rig.writer._mark()
    deposed = rig.writer
    await rig.lead()
    rig.add("a", n=3)
    with pytest.raises(Unavailable):
        await deposed.flush()
    assert values(await rig.read("a")) == [1, "gap", 3]
    assert values(await rig.read("b")) == [1]
    assert not await rig.redis.exists(keys.TRACES_UNSAVED)


async def test_a_slow_store_bounds_memory_counts_what_is_dropped_and_holds_recorded_calls(rig, monkeypatch):
    monkeypatch.setattr(buffer, "MAX_LINE_BYTES", 10_000)
    monkeypatch.setattr(buffer, "MAX_BULK_BYTES", 100)
    released, put = threading.Event(), rig.store.put
    monkeypatch.setattr(rig.store, "put", lambda *arguments: released.wait(60) and put(*arguments))
    rig.add("a", n=0)
    flushing = asyncio.create_task(rig.writer.flush())
    await asyncio.sleep(0)
    for n in range(1, 5000):
        rig.add("a", n=n)
    rig.writer.add(next(iter(rig.writer._pending)), Line(time.time(), "model-call", dict, bulk=100))
    assert rig.writer.unsaved_bytes < 13_000
    waiting = asyncio.create_task(rig.writer.wait_for_room())
    await asyncio.sleep(0)
    assert not waiting.done()
    released.set()
    await flushing
    *kept, gap, call = await rig.read("a")
    assert await waiting and rig.writer.unsaved_bytes == 0
    assert values(kept) == list(range(len(kept))) and gap["lines"] == 5000 - len(kept)
    assert (gap["kind"], call["kind"]) == ("gap", "model-call")


async def test_following_ends_with_the_task_and_a_reused_name_keeps_both_traces(rig):
    rig.add("a", n=1)
    following = asyncio.create_task(rig.read("a", follow=True))
    while not rig.writer._watchers:
        await asyncio.sleep(0.005)
    rig.add("a", n=2, ended=True)
    assert values(await following) == [1, 2]
    rig.add("a", uid="v", n=10)
    rig.add("a", n=3)
    assert values(await rig.read("a")) == [10]
    assert values(await rig.read("a", previous=1)) == [1, 2, 3]
    with pytest.raises(NotFound, match="no such earlier trace"):
        await rig.read("a", previous=2)


async def test_old_lines_expire_but_a_backup_keeps_what_it_names(rig, monkeypatch):
    async def write(at, name, **fields):
        monkeypatch.setattr(time, "time", lambda: at)
        rig.add(name, **fields)
        await rig.writer.flush()

    start = time.time()
    await write(start, "ended", n=1, ended=True)
    await rig.redis.hset(keys.BACKUPS, "backup", start + 1)
    await write(start + 100, "live", n=1)
    await write(start + 4000, "live", n=2)
    assert await rig.service.retention.collect() == 1 and len(rig.segments) == 2
    gap, kept = await rig.read("live")
    assert (gap["seq"], gap["kind"], gap["lines"], kept["seq"]) == (1, "gap", 1, 2)
    with pytest.raises(NotFound):
        await rig.read("ended")
    assert await rig.service.retention.collect() == 0
    await rig.redis.delete(keys.BACKUPS)
    assert await rig.service.retention.collect() == 1
    assert [found async for found in rig.service.retention.check(True)] == []


async def test_nothing_expires_while_the_records_cannot_be_trusted(rig, monkeypatch):
    rig.add("a", n=1)
    await rig.writer.flush()
    monkeypatch.setattr(retention, "POLL_SECONDS", 0)
    rig.service.retention.seconds, asked, answers = -60, asyncio.Queue(), asyncio.Queue()

    async def refusal():
        asked.put_nowait(None)
        return await answers.get()

    collecting = asyncio.create_task(rig.service.retention.keep_collecting(refusal))
    answers.put_nowait("Redis lost writes")
    for _ in range(2):
        await asked.get()
    assert values(await rig.read("a")) == [1]
    answers.put_nowait(None)
    while rig.segments:
        await asyncio.sleep(0.01)
    collecting.cancel()


async def test_damage_is_reported_by_a_read_and_by_the_check(rig):
    async def damaged(read_data):
        return [found.affects async for found in rig.service.retention.check(read_data)]

    rig.add("a", n=1)
    await rig.writer.flush()
    [file] = rig.segments
    file.write_bytes(file.read_bytes()[::-1])
    assert (await damaged(False), await damaged(True)) == ([], ["trace s/a"])
    with pytest.raises(Corrupt, match="is damaged"):
        await rig.read("a")
    file.unlink()
    assert await damaged(False) == ["trace s/a"]


async def test_format_1_still_opens_and_a_later_one_is_refused(rig):
    fixture = Path(__file__).parent / "fixtures" / "format-1"
    shutil.copytree(fixture / "traces", rig.folder / "traces")
    head = (fixture / "head").read_bytes()
    await rig.redis.hset(keys.TRACE_NAMES, "s/old", "u")
    await rig.redis.hset(keys.TRACE_HEADS, "s/old/u", head)
    assert values(await rig.read("old")) == list(range(20))
    await rig.redis.hset(keys.TRACE_HEADS, "s/old/u", b"\x02" + head[1:])
    with pytest.raises(Incompatible):
        await rig.read("old")
