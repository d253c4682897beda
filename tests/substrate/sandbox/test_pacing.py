import asyncio

import pytest

from substrate.sandbox.gvisor.pacing import PATIENCE_SECONDS, Pacing
from tests.scheduler.fakes.clock import now, virtual_time


@virtual_time
async def test_steps_take_turns_but_none_waits_long_for_a_stuck_one():
    pacing = Pacing(1)

    async def began(lasting):
        async with pacing.step():
            at = now()
            await asyncio.sleep(lasting)
        return at - start

    for _ in range(2):  # The second round shows that no permit was lost or made.
        start = now()
        times = await asyncio.gather(began(0.1), began(0.1), began(60), began(0.1))
        assert times == pytest.approx([0, 0.1, 0.2, PATIENCE_SECONDS], abs=0.01)
