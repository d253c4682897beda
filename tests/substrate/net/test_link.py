import asyncio

import msgspec
import pytest

from scheduler import ActivationId
from substrate.guest import frames
from substrate.net.link import MAX_JOINED_BYTES, Link
from substrate.protocol import messages

DECODER = msgspec.msgpack.Decoder(messages.ToWorker)


@pytest.mark.parametrize(("key", "trusted"), [(b"right", True), (b"wrong", False)])
async def test_messages_cross_in_order_and_only_under_the_same_key(key, trusted):
    loop, arrived = asyncio.get_running_loop(), []
    ends = []

    def accept():
        ends.append(Link(b"right", DECODER, arrived.append, dialled=False))
        return ends[0]

    async with await loop.create_server(accept, "127.0.0.1", 0) as server:
        link = Link(key, DECODER, arrived.append, dialled=True)
        transport, _ = await loop.create_connection(lambda: link, *server.sockets[0].getsockname())
        assert await link.trusted is trusted
        sent = [
            messages.Frames(ActivationId("w", "a", size), bytes([size]) * size * 999) for size in range(100)
        ]
        for message in sent:
            link.send(message)
        await asyncio.sleep(0)
        transport.close()
        await ends[0].closed.wait()
    assert arrived == (sent if trusted else [])


async def test_only_small_adjacent_frames_of_one_activation_are_joined():
    loop, arrived = asyncio.get_running_loop(), []
    other_end = Link(b"key", DECODER, arrived.append, dialled=False)
    one, two = ActivationId("w", "a", 1), ActivationId("w", "a", 2)
    apart = [
        messages.Frames(two, b"d"),
        messages.Frames(two, b"e", messages.Streams.CALL),
        messages.Paused(two),
        messages.Frames(two, b"f"),
        messages.Frames(two, frames.encode(frames.ATTACH)),
        messages.Frames(two, bytes(MAX_JOINED_BYTES)),
    ]
    async with await loop.create_server(lambda: other_end, "127.0.0.1", 0) as server:
        link = Link(b"key", DECODER, arrived.append, dialled=True)
        transport, _ = await loop.create_connection(lambda: link, *server.sockets[0].getsockname())
        await link.trusted
        for message in [*(messages.Frames(one, data) for data in (b"a", b"b", b"c")), *apart]:
            link.send(message)
        await asyncio.sleep(0)
        transport.close()
        await other_end.closed.wait()
    assert arrived == [messages.Frames(one, b"abc"), *apart]


async def test_a_replys_result_outlives_the_next_read():
    loop, arrived = asyncio.get_running_loop(), asyncio.Queue()
    other_end = Link(b"key", msgspec.msgpack.Decoder(messages.Reply), arrived.put_nowait, dialled=False)
    async with await loop.create_server(lambda: other_end, "127.0.0.1", 0) as server:
        link = Link(b"key", DECODER, print, dialled=True)
        await link.dial("{}:{}".format(*server.sockets[0].getsockname()))
        replies = []
        for word in ("one", "two", "six"):
            link.send(messages.Reply(1, msgspec.Raw(msgspec.msgpack.encode(word))))
            replies.append(await arrived.get())
        link.close()
        await other_end.closed.wait()
    assert [msgspec.msgpack.decode(each.result) for each in replies] == ["one", "two", "six"]
