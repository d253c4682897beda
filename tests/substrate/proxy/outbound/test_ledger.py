import asyncio
import random

import msgspec
import pytest
from redis.asyncio import Redis

from substrate.control.streams.sessions import LONGEST_PAUSE, WakeBackoff
from substrate.errors import Incompatible, NoCapacity, Unavailable
from substrate.model.egress_rules import Refused
from substrate.proxy.outbound import ledger as ledger_module
from substrate.proxy.outbound.budgets import Budget, OverBudget, Request
from substrate.proxy.outbound.ledger import MAX_REFUSALS, Ledger
from substrate.proxy.outbound.usage_store import UsageStore
from substrate.storage import keys


@pytest.fixture
async def redis(redis_url):
    async with Redis.from_url(redis_url) as client:
        yield client


async def leader(redis):
    await (ledger := Ledger(redis)).take_over()
    return ledger


async def reloaded(ledger, redis):
    assert await ledger.save()
    return await leader(redis)


def reserve(ledger, most, least=1, actor="a", limit=100):
    return ledger.reserve(actor, [Budget("account", limit)], Request("m", 3, least, most))


async def test_a_budget_lasts_through_restarts_until_its_last_actor_goes(redis):
    ledger = await leader(redis)
    ledger.join("fork", "account")
    async with reserve(ledger, 100, actor="parent") as reservation:
        ledger.charge(reservation, 70, 30)
    ledger = await reloaded(ledger, redis)
    assert [(await ledger.usage(actor)).prompt_tokens for actor in ("parent", "fork")] == [70, 0]
    ledger.forget("parent")
    ledger = await reloaded(ledger, redis)
    with pytest.raises(OverBudget, match="100 of 100"):
        async with reserve(ledger, 1, actor="fork"):
            pass
    async with reserve(ledger, 1, actor="fork", limit=200) as reservation:
        ledger.forget("fork")
        await ledger.save()
        ledger.charge(reservation, 1, 1)
    await ledger.save()
    assert await redis.keys() == [keys.USAGE_STATE.encode()]


@pytest.mark.parametrize("seed", range(3))
async def test_concurrent_calls_of_forks_never_pass_a_budget(redis, seed, monkeypatch):
    monkeypatch.setattr(ledger_module, "RECENT_RECORDS", 2)
    ledger, rng, used, running, most_at_once = await leader(redis), random.Random(seed), [], set(), 0

    async def call(number):
        nonlocal most_at_once
        async with reserve(ledger, rng.randint(10, 300), 10, f"fork-{number % 7}", 1000) as reservation:
            running.add(number)
            most_at_once = max(most_at_once, len(running))
            await asyncio.sleep(0.001 * (number % 3))
            await ledger.save()
            running.remove(number)
            used.append(rng.randint(10, reservation.tokens))
            ledger.charge(reservation, used[-1] - 1, 1)

    results = await asyncio.gather(*map(call, range(60)), return_exceptions=True)
    assert all(isinstance(result, OverBudget) for result in results if result)
    assert 990 < sum(used) <= 1000 and most_at_once > 1
    ledger = await reloaded(ledger, redis)
    usages = [await ledger.usage(f"fork-{number}") for number in range(7)]
    assert sum(each.prompt_tokens + each.completion_tokens for each in usages) == sum(used)


@pytest.mark.parametrize("seed", range(3))
async def test_concurrent_calls_of_a_tree_pass_no_budget_at_any_level(redis, seed):
    ledger, rng, used = await leader(redis), random.Random(seed), {"left": 0, "right": 0}
    root, limits = Budget("root", 1000, "the root's budget"), {"left": 200, "right": 0}

    async def call(number):
        branch = rng.choice(list(limits))
        budgets = [Budget(f"leaf-{number}", 0), Budget(branch, limits[branch]), root]
        async with ledger.reserve(f"a{number}", budgets, Request("m", 3, 10, rng.randint(10, 90))) as held:
            await asyncio.sleep(0.001 * (number % 3))
            used[branch] += (tokens := rng.randint(10, held.tokens))
            ledger.charge(held, tokens, 0)

    refused = [each for each in await asyncio.gather(*map(call, range(120)), return_exceptions=True) if each]
    assert all(isinstance(each, OverBudget) for each in refused)
    assert any("the root's budget" in str(each) for each in refused)
    assert 0 < used["left"] <= 200 and 990 < sum(used.values()) <= 1000
    ledger = await reloaded(ledger, redis)
    assert await ledger.room([Budget("root", 2000)]) == 2000 - sum(used.values())
    for number in range(120):
        ledger.forget(f"a{number}")
    assert await ledger.save() and await redis.keys() == [keys.USAGE_STATE.encode()]


async def test_an_open_call_is_charged_to_every_budget_by_the_next_leader(redis):
    budgets = [Budget("child", 0), Budget("parent", 100)]
    async with (await leader(redis)).reserve("a", budgets, Request("m", 3, 1, 60)):
        new = await reloaded(await leader(redis), redis)
    assert [await new.room([Budget(each.account, 100)]) for each in budgets] == [40, 40]


async def test_the_next_leader_charges_an_open_call_once_and_shuts_the_old_one_out(redis):
    old = await leader(redis)
    async with reserve(old, 60) as reservation:
        new = await reloaded(await leader(redis), redis)
        old.charge(reservation, 1, 1)
    assert not await old.save()
    with pytest.raises(Unavailable):
        async with reserve(old, 1):
            pass
    usage = await new.usage("a")
    assert (usage.prompt_tokens, usage.cut_calls, await new.room([Budget("account", 100)])) == (3, 1, 40)
    assert 'Model "m"' in usage.last_cut


async def test_a_call_does_not_wait_for_ever_on_one_that_never_ends(redis, monkeypatch):
    monkeypatch.setattr("substrate.proxy.outbound.ledger.PATIENCE_SECONDS", 0.01)
    ledger = await leader(redis)
    async with reserve(ledger, 100) as reservation:
        assert not reservation.waited
        with pytest.raises(NoCapacity, match="try again"):
            async with reserve(ledger, 1):
                pass


async def test_refusals_are_all_counted_in_bounded_space(redis):
    ledger = await leader(redis)
    for number in range(500):
        ledger.count_refusal("a", Refused(f"host-{number // 2}", "no rule", "rule"))
    refusals = (await (await reloaded(ledger, redis)).usage("a")).refusals
    assert len(refusals) == MAX_REFUSALS and sum(each.count for each in refusals) == 500
    assert (refusals[-1].destination, refusals[-1].count) == ("host-249", 2)


async def test_the_first_releases_records_open_and_are_read_only_when_needed(redis, monkeypatch):
    def record(account):
        return b"\x01" + msgspec.msgpack.encode([7, 3, account, {"host": [2, "no rule", "rule"]}])

    await redis.hset(keys.USAGE, mapping={f"a{n}": record(f"shared-{n // 2}") for n in range(2000)})
    await redis.hset(keys.TOKEN_ACCOUNTS, mapping={"shared-0": 20, "shared-1": 20})
    read, records = [], UsageStore.records
    monkeypatch.setattr(UsageStore, "records", lambda self, ids: read.extend(ids) or records(self, ids))
    await redis.config_resetstat()
    ledger = await leader(redis)
    usage = await ledger.usage("a5")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.refusals[0].count) == (7, 3, 2)
    assert len(read) == 2 and "cmdstat_hscan" not in await redis.info("commandstats")

    for actor in ("a0", "a2", "a3"):
        ledger.forget(actor)
    assert await ledger.save() and await ledger.room([Budget("shared-0", 100)]) == 80
    await ledger.build_index()
    assert await ledger.save() and await redis.hgetall(keys.TOKEN_ACCOUNTS) == {b"shared-0": b"20"}

    monkeypatch.setattr(ledger_module, "SWEEP_SECONDS", 0)
    await ledger.sweep(lambda actor: asyncio.sleep(0, ledger.forget(actor)))
    assert await ledger.save() and await redis.keys() == [keys.USAGE_STATE.encode()]


async def test_a_later_releases_record_is_refused(redis):
    await redis.hset(keys.USAGE, "a", b"\x02")
    with pytest.raises(Incompatible):
        await leader(redis)


def test_wakes_for_a_trickle_thin_out_and_recover_after_a_lull():
    trickle, now, pauses = WakeBackoff(), 1000.0, []
    for _ in range(6):
        pauses.append(trickle.next_wake(now))
        now += pauses[-1] + 1
    assert pauses == [0, 2, 4, 8, LONGEST_PAUSE, LONGEST_PAUSE]
    assert trickle.next_wake(now + 60) == 0
