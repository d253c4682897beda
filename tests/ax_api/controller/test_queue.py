import asyncio
import math

import pytest
from redis.asyncio import Redis

from ax_api.resources.queue import WorkQueue
from ax_api.resources.records import Key
from substrate.storage import keys

KEY = Key("task", "default", "a")


@pytest.fixture
async def redis(redis_url):
    async with Redis.from_url(redis_url) as client:
        yield client


async def test_the_work_and_locks_of_a_dead_controller_pass_to_a_live_one(redis):
    dead, live = WorkQueue(redis, lease=4), WorkQueue(redis)
    await dead.renew()
    await dead.add([KEY])
    assert [key for _, key in await dead.take()] == [KEY]
    assert await dead.lock(KEY)
    await live.renew()
    assert not await live.lock(KEY)

    await asyncio.sleep(4.05)
    await live.renew()
    [(entry, key)] = await live.take()
    assert key == KEY
    assert await live.lock(KEY)
    await dead.unlock(KEY)
    assert await live.is_locked(KEY)
    await live.finish(KEY, [entry])
    assert not await live.is_locked(KEY)
    assert await redis.xlen(keys.API_WORK) == 0


async def test_entries_whose_reply_was_lost_can_be_read_again(redis):
    queue = WorkQueue(redis)
    await queue.renew()
    await queue.add([KEY])
    assert await queue.take() == await queue.take(unfinished=True) != []


async def test_retries_back_off_up_to_a_limit_and_success_resets_them(redis):
    queue = WorkQueue(redis)

    async def next_delay():
        await queue.finish(KEY, [], (100, 500))
        [(_, due)] = await redis.zpopmin(keys.API_LATER)
        return round(due - (await redis.time())[0], -1)

    assert [await next_delay() for _ in range(5)] == [100, 200, 400, 500, 500]
    await queue.finish(KEY, [])
    assert await next_delay() == 100


async def test_only_work_that_is_due_is_released(redis):
    queue = WorkQueue(redis)
    await queue.renew()
    await queue.add_later(KEY, 0)
    await queue.add_later(Key("task", "default", "later"), 100)
    await queue.release_due()
    assert [key for _, key in await queue.take()] == [KEY]


async def test_a_failure_is_queued_at_once_unless_a_retry_is_pending(redis):
    queue = WorkQueue(redis)
    await queue.renew()
    await queue.add_unless_backing_off(KEY, 1000)
    [(entry, _)] = await queue.take()
    await queue.finish(KEY, [entry], (100, 500))
    due = await redis.zscore(keys.API_LATER, str(KEY))
    await queue.add_unless_backing_off(KEY, 1000)
    assert await redis.xlen(keys.API_WORK) == 0
    assert await redis.zscore(keys.API_LATER, str(KEY)) == due


async def test_a_timer_is_replaced_or_dropped_and_outlives_its_controller(redis):
    first, second = WorkQueue(redis), WorkQueue(redis)
    await first.finish(KEY, [], timer=0)
    await first.finish(KEY, [], timer=math.inf)
    assert not await redis.exists(keys.API_TIMERS)
    await first.finish(KEY, [], timer=3600)
    await first.finish(KEY, [])
    await first.add_missing_timers({KEY: 1})
    await first.release_due()
    assert not await redis.exists(keys.API_WORK)

    await first.finish(KEY, [], timer=0)
    await second.renew()
    await second.release_due()
    assert [key for _, key in await second.take()] == [KEY]
