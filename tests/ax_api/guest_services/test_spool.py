import asyncio
import random

import pytest

from ax_api.guest_services import spool as spools
from ax_api.proto import guest_pb2 as guest
from substrate.errors import InvalidArgument, RolledBack


async def read(spool, stdout=0, follow=True):
    return [output async for output in spool.read(stdout, 0, follow=follow)]


@pytest.mark.parametrize("seed", range(10))
async def test_a_late_reader_loses_nothing_and_the_process_waits_for_it(seed, monkeypatch):
    monkeypatch.setattr(spools, "KEPT_BYTES", 50)
    monkeypatch.setattr(spools, "PIECE_BYTES", 20)
    rng, spool = random.Random(seed), spools.Spool(guest.Process())
    pieces = [(rng.choice(spools.STREAMS), rng.randbytes(rng.randrange(80))) for _ in range(50)]

    async def write():
        for piece in pieces:
            await spool.add(*piece)
        spool.finish(3)

    writing = asyncio.create_task(write())
    await asyncio.sleep(0)
    assert not writing.done()
    outputs = await read(spool)
    for stream in spools.STREAMS:
        written = b"".join(data for name, data in pieces if name == stream)
        assert b"".join(getattr(output, stream) for output in outputs) == written
    assert outputs[-1].exit.exit_code == 3
    with pytest.raises(InvalidArgument, match="stdout is kept from offset"):
        await read(spool)


async def test_reading_from_an_offset_and_from_a_process_that_was_lost():
    spool = spools.Spool(guest.Process())
    await spool.add("stdout", b"abc")
    assert await read(spool, 1, follow=False) == [guest.ProcessOutput(stdout=b"bc")]
    assert await read(spool, 9, follow=False) == []
    following = asyncio.create_task(read(spool))
    spool.fail(RolledBack("gone"))
    with pytest.raises(RolledBack):
        await following
