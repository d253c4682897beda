"""Peers in this process, against a real cluster."""

import asyncio
import secrets
from contextlib import AsyncExitStack, asynccontextmanager
from unittest.mock import Mock

import pytest

from substrate import errors
from substrate.cluster.home import read_key
from substrate.control.actors.streams import ActorStreams
from substrate.control.peers.peer import Peer
from substrate.control.workers.python_calls import PythonCalls
from substrate.storage.backend import connect_redis

ECHO = """
import socket, threading
def serve(caller):
    while data := caller.recv(65536):
        caller.sendall(data)
listener = socket.create_server(("", 8080))
while True:
    threading.Thread(target=serve, args=listener.accept()[:1]).start()
"""


@asynccontextmanager
async def peer_of(cluster):
    redis = await connect_redis(f"unix://{cluster.home}/redis/redis.sock")
    peer = Peer(secrets.token_hex(4), read_key(cluster.home / "key"), redis, PythonCalls(enabled=True))
    peer.start()
    try:
        yield ActorStreams(peer.scheduler, peer.attachments, peer.open_calls, Mock())
    finally:
        await peer.stop()
        await redis.aclose()


async def echoed(stream, data):
    await stream.write(data)
    reply = b""
    while len(reply) < len(data):
        reply += await stream.read()
    return reply


@pytest.fixture
def echo(client):
    return client.create(command=["python3", "-S", "-c", ECHO], port=8080)


async def test_the_connections_of_two_peers_cross_suspends_and_moves(cluster, client, atespace, echo):
    async def talk(stream):
        while not moving.done():
            data = secrets.token_bytes(3000)
            assert await echoed(stream, data) == data
            await asyncio.sleep(0.01)

    def move():
        for worker in client.workers() * 2:
            echo.suspend()
            echo.resume(worker=worker.name)

    async with AsyncExitStack() as stack:
        peers = [await stack.enter_async_context(peer_of(cluster)) for _ in range(2)]
        connections = [await stack.enter_async_context(each.connect(atespace, echo.name)) for each in peers]
        assert connections[0].tier == "new" and connections[1].tier in ("running", "frozen")
        moving = asyncio.create_task(asyncio.to_thread(move))
        await asyncio.gather(moving, *(talk(each.stream) for each in connections))
    assert echo.info().generation >= 4


async def test_a_peer_that_leaves_ends_only_its_own_connections(cluster, atespace, echo):
    async with peer_of(cluster) as stays, stays.connect(atespace, echo.name) as connection:
        async with AsyncExitStack() as stack, peer_of(cluster) as leaves:
            other = await stack.enter_async_context(leaves.connect(atespace, echo.name))
            assert await echoed(other.stream, b"x") == b"x"
        await asyncio.to_thread(echo.suspend)
        assert await echoed(connection.stream, b"y") == b"y"


async def test_a_peer_hears_of_a_rollback_and_of_a_delete(cluster, atespace, echo):
    async with peer_of(cluster) as peer:
        mark = await asyncio.to_thread(lambda: (echo.resume(), echo.checkpoint())[1])
        async with peer.connect(atespace, echo.name) as connection:
            await asyncio.to_thread(echo.rollback, mark)
            with pytest.raises(errors.ConnectionLost):
                await connection.stream.read()
        async with peer.connect(atespace, echo.name) as connection:
            assert await echoed(connection.stream, b"x") == b"x"
        await asyncio.to_thread(echo.delete)
        with pytest.raises(errors.NotFound):
            async with peer.connect(atespace, echo.name):
                pass
