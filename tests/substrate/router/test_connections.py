import asyncio
from contextlib import suppress

from substrate.router import router


async def is_closed(connection):
    reader, _ = connection
    with suppress(ConnectionError):
        return await asyncio.wait_for(reader.read(), 10) == b""
    return True


async def test_idle_connections_give_way_and_busy_ones_stay(cluster, monkeypatch):
    monkeypatch.setattr(router, "MAX_CONNECTIONS", 2)
    await cluster.canned(b"HTTP/1.1 204 No Content\r\n\r\n")
    cluster.awake.clear()
    idle = await cluster.dial()
    busy = []
    for _ in range(2):
        busy.append(await cluster.dial(cluster.head()))
        await cluster.until(lambda: cluster.open == len(busy))
    assert await is_closed(idle)
    assert await is_closed(await cluster.dial())
    cluster.awake.set()
    for reader, _ in busy:
        assert b"204" in await reader.readline()
