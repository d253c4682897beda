import asyncio

import pytest

from substrate.storage.backend import connect_redis


@pytest.mark.parametrize("turns", range(12))
async def test_a_loop_of_commands_stops_at_whichever_turn_it_is_cancelled(redis_url, turns):
    async def repeat():
        for _ in range(200):
            await redis.echo("old")

    async with await connect_redis(redis_url) as redis:
        looping = asyncio.create_task(repeat())
        for _ in range(turns):
            await asyncio.sleep(0)
        looping.cancel()
        await asyncio.wait([looping])
        assert looping.cancelled()
        assert await redis.echo("new") == b"new"
