import asyncio

import pytest
from redis.asyncio import Redis

from substrate.egress.ledger import MAX_REFUSALS, USAGE_KEY, Ledger, OverBudget
from substrate.egress.rules import Refused
from substrate.egress.trickle import LONGEST_PAUSE, Trickle
from substrate.errors import Incompatible, NoCapacity


@pytest.fixture
async def redis(redis_url):
    async with Redis.from_url(redis_url) as client:
        yield client


async def reloaded(ledger, redis):
    assert await ledger.save()
    await (ledger := Ledger(redis)).load()
    return ledger


async def test_a_budget_lasts_through_restarts_until_its_last_actor_goes(redis):
    ledger = Ledger(redis)
    for actor in ("parent", "fork"):
        ledger.join(actor, "account")
    ledger.charge("parent", "account", 70, 30)
    ledger = await reloaded(ledger, redis)
    assert (ledger.usage("parent").prompt_tokens, ledger.usage("fork").prompt_tokens) == (70, 0)
    ledger.forget("parent")
    ledger = await reloaded(ledger, redis)
    with pytest.raises(OverBudget, match="100 of 100"):
        async with ledger.reserve("account", 100, 1):
            pass
    ledger.forget("fork")
    ledger.charge("fork", "account", 1, 1)
    await ledger.save()
    assert await redis.keys() == []


async def test_concurrent_calls_pass_a_budget_by_less_than_one_call(redis):
    ledger, running, most_at_once = Ledger(redis), set(), 0
    ledger.join("a", "account")

    async def call(number):
        nonlocal most_at_once
        async with ledger.reserve("account", 100, 40):
            running.add(number)
            most_at_once = max(most_at_once, len(running))
            await asyncio.sleep(0.001 * (number % 3))
            running.remove(number)
            ledger.charge("a", "account", 10, 5)

    results = await asyncio.gather(*map(call, range(20)), return_exceptions=True)
    assert results.count(None) == 7 and most_at_once == 3
    assert all(isinstance(result, OverBudget) for result in results if result)


async def test_a_call_does_not_wait_for_ever_on_one_that_never_ends(redis, monkeypatch):
    monkeypatch.setattr("substrate.egress.ledger.PATIENCE_SECONDS", 0.01)
    ledger = Ledger(redis)
    async with ledger.reserve("account", 100, 100) as waited:
        assert not waited
        with pytest.raises(NoCapacity, match="try again"):
            async with ledger.reserve("account", 100, 1):
                pass


async def test_refusals_are_all_counted_in_bounded_space(redis):
    ledger = Ledger(redis)
    for number in range(500):
        ledger.count_refusal("a", Refused(f"host-{number // 2}", "no rule", "rule"))
    refusals = (await reloaded(ledger, redis)).usage("a").refusals
    assert len(refusals) == MAX_REFUSALS and sum(each.count for each in refusals) == 500
    assert (refusals[-1].destination, refusals[-1].count) == ("host-249", 2)


async def test_a_later_releases_record_is_refused(redis):
    await redis.hset(USAGE_KEY, "a", b"\x02")
    with pytest.raises(Incompatible):
        await Ledger(redis).load()


def test_wakes_for_a_trickle_thin_out_and_recover_after_a_lull():
    trickle, now, pauses = Trickle(), 1000.0, []
    for _ in range(6):
        pauses.append(trickle.next_wake(now))
        now += pauses[-1] + 1
    assert pauses == [0, 2, 4, 8, LONGEST_PAUSE, LONGEST_PAUSE]
    assert trickle.next_wake(now + 60) == 0
