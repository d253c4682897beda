import asyncio
import socket
import struct
from contextlib import asynccontextmanager
from random import Random

import pytest
import uvloop

from substrate.errors import ConnectionLost
from substrate.net.sockets import SocketStream
from substrate.net.tls import cluster_tls

LOOPS = pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])


def run(new_loop, work):
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(asyncio.wait_for(work, 60))


@asynccontextmanager
async def connected(tls=False):
    """Our reader and writer, and the other end's writer."""
    accepted = asyncio.Queue()
    theirs, ours = (cluster_tls(b"key", dialled=dialled) if tls else None for dialled in (False, True))
    async with await asyncio.start_server(
        lambda *ends: accepted.put_nowait(ends), "127.0.0.1", ssl=theirs
    ) as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname(), ssl=ours)
        _, peer = await accepted.get()
        yield reader, writer, peer
        writer.transport.abort(), peer.transport.abort()


@LOOPS
@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("size", [10, 300_000, 3_000_000])
@pytest.mark.parametrize("late", [0, 0.02])
def test_all_that_was_sent_before_a_close_is_read_however_late(new_loop, tls, size, late):
    async def work():
        data, received = Random(0).randbytes(size), b""
        async with connected(tls) as (reader, writer, peer):
            peer.write(data)
            peer.close()
            await asyncio.sleep(late)
            stream = SocketStream(reader, writer)
            while piece := await stream.read():
                received += piece
                await asyncio.sleep(0.001)
            assert received == data and stream.ended.done() and not stream.broken.done()

    run(new_loop, work())


@LOOPS
@pytest.mark.parametrize("pieces", [3, 5, 9])
def test_a_tls_peer_that_closes_while_nobody_reads_loses_nothing(new_loop, pieces):
    async def work():
        async with connected(tls=True) as (reader, writer, peer):
            stream, received = SocketStream(reader, writer), 0
            for _ in range(pieces):
                peer.write(bytes(50_000))
                await asyncio.sleep(0.002)
            with peer.get_extra_info("socket").dup() as sock:
                sock.shutdown(socket.SHUT_WR)
            await asyncio.sleep(0.01)
            while piece := await stream.read():
                received += len(piece)
            assert received == pieces * 50_000

    run(new_loop, work())


@LOOPS
@pytest.mark.parametrize("late", [0, 0.02])
def test_a_reset_is_no_end_even_before_the_stream_is_made(new_loop, late):
    async def work():
        async with connected() as (reader, writer, peer):
            linger = struct.pack("ii", 1, 0)
            peer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            peer.transport.abort()
            await asyncio.sleep(late)
            with pytest.raises(ConnectionLost):
                await SocketStream(reader, writer).read()

    run(new_loop, work())
