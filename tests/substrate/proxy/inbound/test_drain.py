import asyncio

from substrate.proxy.inbound import router
from tests.substrate.proxy.inbound.test_connections import is_closed
from tests.substrate.proxy.inbound.test_grpc import METADATA, channel, server  # noqa: F401


async def test_a_drain_closes_idle_connections_and_lets_requests_finish(cluster, monkeypatch):
    monkeypatch.setattr(router, "_DRAINING_IDLE_SECONDS", 0.05)
    await cluster.canned(b"HTTP/1.1 204 No Content\r\n\r\n")
    idle = await cluster.dial(cluster.head())
    assert b"close" not in await idle[0].readuntil(b"\r\n\r\n")
    cluster.awake.clear()
    busy = await cluster.dial(cluster.head())
    await cluster.until(lambda: len(cluster.connects) == 2)

    draining = asyncio.create_task(cluster.router.drain())
    assert await is_closed(idle)
    assert not draining.done()
    cluster.awake.set()
    reply = (await busy[0].read()).lower()
    assert b" 204 " in reply and b"connection: close" in reply
    for _, writer in (idle, busy):
        writer.close()
    await draining


async def test_a_drain_does_not_wait_for_an_idle_client_to_hang_up(cluster, monkeypatch):
    monkeypatch.setattr(router, "_DRAINING_IDLE_SECONDS", 0.05)
    monkeypatch.setattr("substrate.net.sockets._LINGER_SECONDS", 3600)
    await cluster.canned(b"HTTP/1.1 204 No Content\r\n\r\n")
    reader, _writer = await cluster.dial(cluster.head())
    await reader.readuntil(b"\r\n\r\n")
    await asyncio.wait_for(cluster.router.drain(), 30)
    assert await reader.read() == b""


async def test_a_drain_waits_for_a_grpc_stream_and_then_ends_its_connection(cluster, channel):  # noqa: F811
    call = channel.stream_stream("/T/Echo")(metadata=METADATA)
    await call.write(b"before")
    assert await call.read() == b"before"
    draining = asyncio.create_task(cluster.router.drain())
    await call.write(b"after")
    assert await call.read() == b"after"
    assert not draining.done()
    await call.done_writing()
    assert (await call.code()).name == "OK"
    await draining
