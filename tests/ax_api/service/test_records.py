import asyncio

import pytest
from redis.asyncio import Redis

from ax_api.proto import ax_pb2 as ax
from ax_api.resources import edits, status
from ax_api.resources.records import Key, Records
from substrate.errors import Incompatible
from substrate.storage import keys


@pytest.fixture
async def redis(redis_url):
    async with Redis.from_url(redis_url) as client:
        yield client


async def save(records, task):
    return await records.edit(ax.Task, "default", "a", lambda old: edits.replace_task(old, task))


async def test_concurrent_edits_are_all_kept_and_all_queued(redis):
    records = Records(redis)
    await save(records, ax.Task(metadata={"name": "a"}))
    await asyncio.gather(*(records.edit(ax.Task, "default", "a", edits.touch) for _ in range(20)))
    assert (await records.get(ax.Task, "default", "a")).intent.generation == 20
    assert await redis.xlen(keys.API_WORK) == 21


async def test_overlapping_batches_lose_no_edit(redis):
    records, named = Records(redis), [Key("task", "default", name) for name in "abc"]
    await records.edit_all(ax.Task, dict.fromkeys(named, lambda old: edits.replace_task(old, ax.Task())))
    batches = [dict.fromkeys(named[start:], edits.touch) for start in (0, 1, 2) * 4]
    await asyncio.gather(*(records.edit_all(ax.Task, batch) for batch in batches))
    assert [(await records.get(ax.Task, *key[1:])).intent.generation for key in named] == [4, 8, 12]


async def test_a_controllers_save_never_overwrites_a_later_write(redis):
    records = Records(redis)
    held = await save(records, ax.Task(metadata={"name": "a"}))
    assert await records.save_if_latest(held) and await records.save_if_latest(held)
    for change in (edits.touch, lambda _: None):
        await records.edit(ax.Task, "default", "a", change)
        assert not await records.save_if_latest(held)


async def test_an_unchanged_task_is_not_written(redis):
    records, task = Records(redis), ax.Task(metadata={"name": "a", "labels": {"a": "1", "b": "2"}})
    first = await save(records, task)
    assert (await save(records, task)).version == first.version
    assert await redis.xlen(keys.API_WORK) == 1


async def test_a_newer_format_is_refused(redis):
    records = Records(redis)
    await save(records, ax.Task(metadata={"name": "a"}))
    await redis.hset(keys.api_record("task", "default", "a"), "format", 2)
    with pytest.raises(Incompatible, match="format 2"):
        await records.get(ax.Task, "default", "a")


async def test_a_record_in_format_1_opens(redis):
    notes = '[{"uid":"u","generation":3},{"synced":3,"actor_id":"7","bound":{"/w":"f"},"failure":["R","m"]}]'
    fields = {"format": 1, "version": "v", "body": b'\x1a\x03\n\x01a"\x03"\x01x', "notes": notes}
    await redis.hset(keys.api_record("task", "default", "a"), mapping=fields)
    record = await Records(redis).get(ax.Task, "default", "a")
    assert record.resource.spec.command == ["x"]
    assert (record.intent.generation, record.progress.failure) == (3, ("R", "m"))


def test_a_changed_command_withdraws_the_last_result_at_once():
    record = edits.replace_task(None, ax.Task(metadata={"name": "a"}, spec={"command": ["a"]}))
    status.set_phase(record.resource.status, status.COMPLETED, "CommandSucceeded", exit_code=0)
    record = edits.replace_task(
        record, ax.Task(metadata={"name": "a"}, spec={"command": ["a"], "debug": True})
    )
    assert record.resource.status.phase == "Completed"
    record = edits.replace_task(record, ax.Task(metadata={"name": "a"}, spec={"command": ["b"]}))
    assert record.resource.status.phase == "Pending"
    assert not record.resource.status.HasField("exit_code")


def test_events_and_messages_are_bounded():
    current = ax.TaskStatus()
    for number in range(100):
        status.add_event(current, "Noise", f"{number}" + "x" * 10_000)
    assert len(current.events) == status.MAX_EVENTS
    assert current.events[-1].message.startswith("99")
    assert current.ByteSize() < 50_000
