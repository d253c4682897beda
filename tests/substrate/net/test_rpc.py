import asyncio
from contextlib import asynccontextmanager

import pytest

from substrate import errors
from substrate.net.rpc import LinkLost, Rpc


class Service:
    def __init__(self):
        self.held, self.released = asyncio.Event(), asyncio.Event()

    def add(self, _: Rpc, numbers: list[int], more: int) -> int:
        return sum(numbers) + more

    async def missing(self, _: Rpc) -> None:
        raise errors.NotFound("no such thing")

    async def forever(self, caller: Rpc) -> None:
        async with self.hold(caller):
            await asyncio.Future()

    @asynccontextmanager
    async def hold(self, _: Rpc):
        self.held.set()
        try:
            yield "it"
        finally:
            self.released.set()


@pytest.fixture
async def linked():
    service = Service()
    theirs = Rpc(
        b"key", {n: getattr(service, n) for n in ("add", "missing", "forever", "hold")}, dialled=False
    )
    async with await asyncio.get_running_loop().create_server(lambda: theirs.link, "127.0.0.1", 0) as server:
        await (ours := Rpc(b"key", {}, dialled=True)).link.dial(
            f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        )
        running = asyncio.gather(ours.run(), theirs.run())
        yield ours, service
        ours.link.close()
        await running


async def test_results_and_errors_cross_by_type(linked):
    rpc, _ = linked
    assert await rpc.call("add", int, [1, 2], 3) == 6
    with pytest.raises(errors.NotFound, match="no such thing"):
        await rpc.call("missing", int)
    with pytest.raises(errors.Incompatible, match="does not know new"):
        await rpc.call("new", int)


async def test_what_is_held_is_released_at_the_end_of_the_block(linked):
    rpc, service = linked
    async with rpc.hold("hold", str) as value:
        assert value == "it" and await rpc.call("add", int, [], 0) == 0 and not service.released.is_set()
    await service.released.wait()


@pytest.mark.parametrize("ending", [asyncio.CancelledError, LinkLost])
async def test_a_handler_ends_when_its_caller_leaves_or_the_link_does(linked, ending):
    rpc, service = linked
    call = asyncio.create_task(rpc.call("forever", int))
    await service.held.wait()
    rpc.link.close() if ending is LinkLost else call.cancel()
    with pytest.raises(ending):
        await call
    await service.released.wait()
