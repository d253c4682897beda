"""A proxy in this process takes a real cluster's outbound connections."""

import asyncio
import secrets
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock, Mock

import pytest

from bench.chaos.rig import proxies_of
from substrate.cluster.home import read_key
from substrate.control.actors.streams import ActorStreams
from substrate.control.auth.guard import Guard
from substrate.control.peers import leader_link
from substrate.control.peers.peer import Peer
from substrate.control.peers.shared import Shared
from substrate.control.workers.python_calls import PythonCalls
from substrate.model import actor_status
from substrate.proxy.outbound.dialer import Dialer
from substrate.proxy.outbound.kept_calls import KeptCalls
from substrate.storage.backend import connect_redis
from substrate.storage.secrets import Secrets
from tests.substrate.control.peers.test_shared import until
from tests.substrate.proxy.outbound.rig import HOST, Rig, accept, listening

ECHO = f"""
import socket, sys
sock = socket.create_connection(({HOST!r}, int(sys.argv[1])))
while data := sock.recv(100):
    sock.sendall(data)
"""


@asynccontextmanager
async def held_connection(cluster, client, **spec):
    """A proxy, an actor, and the outer end of its connection through that proxy, on which it echoes."""
    redis, key = (
        await connect_redis(f"unix://{cluster.home}/redis/redis.sock"),
        read_key(cluster.home / "key"),
    )
    peer = Peer(secrets.token_hex(4), key, redis, PythonCalls(enabled=False))
    shared = Shared(peer, redis, Guard(cluster.endpoint.token, redis))
    streams = ActorStreams(peer.scheduler, peer.attachments, peer.open_calls, shared.traces)
    dialer = Dialer(True, AsyncMock(return_value=False), {})
    egress = shared.egress(Secrets(redis, key), dialer, streams.mark_reached, KeptCalls(redis, key))
    await shared.start()
    peer.start()
    try:
        await peer.leader.catch_up()
        # A worker gives connections to the proxy that linked last, and the cluster's own may be late.
        (own,), workers = proxies_of(cluster.process.pid), {each.address for each in client.workers()}
        await until(
            lambda: workers <= {"{}:{}".format(*it.raddr) for it in own.net_connections() if it.raddr}
        )
        peer.links.act_as_proxy_for(lambda _: True)
        await asyncio.gather(*map(peer.links.get, peer.links.workers))
        with listening() as (listener, port):
            actor = await asyncio.to_thread(Rig(client).job, ECHO, port, access={"egress": [HOST]}, **spec)
            with await asyncio.to_thread(accept, listener) as connection:
                assert await echoed(connection) == b"x" and egress.held_connections == 1
                yield peer, actor, connection
    finally:
        await shared.stop()
        await peer.stop()
        await egress.stop()
        await redis.aclose()


async def echoed(connection):
    connection.sendall(b"x")
    return await asyncio.to_thread(connection.recv, 100)


async def test_an_edit_reaches_the_proxy_at_once_and_resets_a_parked_actors_connection(cluster, client):
    async with held_connection(cluster, client, on_state_loss="stop-if-reached") as (peer, actor, connection):
        await asyncio.to_thread(actor.checkpoint)
        assert await echoed(connection) == b"x"
        record = await peer.scheduler.get_by_id(actor.id)
        assert record.generation and actor_status.reached(record).items() <= record.annotations.items()
        await asyncio.to_thread(actor.suspend)
        await asyncio.to_thread(Rig(client).grant, actor, egress=["example.com"])
        assert b"example.com" in (await peer.scheduler.get_by_id(actor.id)).spec
        with pytest.raises(ConnectionResetError):
            await asyncio.to_thread(connection.recv, 100)


@pytest.mark.parametrize("meanwhile", ["nothing", "an edit", "too long"])
async def test_a_proxy_that_is_cut_off_sends_nothing_outward_until_it_knows_the_rules_again(
    cluster, client, monkeypatch, meanwhile
):
    async with held_connection(cluster, client) as (peer, actor, connection):
        with monkeypatch.context() as patch:
            patch.setattr(peer.leader._records, "leader", Mock(side_effect=OSError))
            (await peer.leader.linked()).link.close()
            assert await echoed(connection) == b"x"
            is_late = meanwhile == "too long"
            peer.leader._confirmed_at -= leader_link.HOLD_SECONDS if is_late else leader_link.CUT_OFF_SECONDS
            echo = asyncio.create_task(echoed(connection))
            await until(lambda: peer.leader._confirmed._waiters or echo.done())
            assert is_late or not echo.done()
            if is_late:
                await asyncio.wait([echo])
            elif meanwhile == "an edit":
                await peer.listing.remove()  # As the leader would once we had been away for that long.
                await asyncio.to_thread(Rig(client).grant, actor, egress=["example.com"])
        if meanwhile == "nothing":
            assert await echo == b"x"
        else:
            with pytest.raises(ConnectionResetError):
                await echo
