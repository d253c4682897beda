import asyncio
from random import Random

import pytest

from substrate.worker.sandbox.admission import Admission
from tests.scheduler.fakes.clock import now, virtual_time

SMALL, HUGE = 100 << 20, 20 << 30


async def job(admission, size, seconds, progress=lambda: True, running=None):
    """When it was admitted."""
    async with admission.permit(size, progress):
        began, running = now(), [] if running is None else running
        running.append(size)
        try:
            assert len(running) <= 3, "more jobs run than there are permits"
            await asyncio.sleep(seconds)
        finally:
            running.pop()
    return began


@virtual_time
async def test_quick_jobs_run_one_after_another_in_order_however_long_they_wait():
    admission = Admission(1)
    began = await asyncio.gather(*(job(admission, SMALL, 0.3) for _ in range(250)))
    assert began == pytest.approx([0.3 * number for number in range(250)], abs=0.01)


@pytest.mark.parametrize("first", [SMALL, HUGE])
@pytest.mark.parametrize("second", [SMALL, HUGE])
@virtual_time
async def test_a_huge_job_holds_up_no_other_even_if_it_was_taken_for_small(first, second):
    admission = Admission(1)
    _, began = await asyncio.gather(job(admission, first, 600), job(admission, second, 1))
    assert began < 1.5


@virtual_time
async def test_any_number_of_stuck_jobs_give_up_their_permits():
    admission = Admission(1)
    stuck = [job(admission, SMALL, 600, lambda: False) for _ in range(10)]
    assert (await asyncio.gather(*stuck, job(admission, SMALL, 1)))[-1] < 10


@pytest.mark.parametrize("seed", range(20))
@virtual_time
async def test_jobs_that_work_never_exceed_the_permits_and_cancelled_ones_leak_none(seed):
    random, admission, running = Random(seed), Admission(1), []

    async def impatient():
        await asyncio.sleep(random.uniform(0, 20))
        async with asyncio.timeout(random.choice([None, random.uniform(0, 30)])):
            await job(admission, random.choice([SMALL, HUGE]), random.expovariate(0.5), running=running)

    outcomes = await asyncio.gather(*(impatient() for _ in range(100)), return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} == {type(None), TimeoutError}
    asked = now()
    began = await asyncio.gather(job(admission, SMALL, 1), job(admission, HUGE, 1))
    assert max(began) - asked < 0.01
