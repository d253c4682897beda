"""A peer that loses its link to the leader, and comes back."""

import asyncio

import pytest

from substrate import errors
from substrate.control.peers import leader_link
from tests.substrate.control.peers.test_shared import until, world  # noqa: F401

# ruff: noqa: F811


async def test_a_model_call_that_was_held_is_known_to_have_waited(world, monkeypatch):
    (proxy,) = await world.linked()
    assert not await proxy.ledger.wait_until_ready()
    with monkeypatch.context() as patch:
        await proxy.cut_off(patch)
        proxy.link._confirmed_at -= leader_link.CUT_OFF_SECONDS
    await proxy.link.wait_for_contact()
    assert proxy.link.is_linked and await proxy.ledger.wait_until_ready()


async def test_a_revoked_calls_own_tasks_end_before_their_held_data_moves(world, monkeypatch):
    (proxy,), passed, may_send = await world.linked(), [], asyncio.Event()
    token = (await world.leader.guard.tokens.create("s", "t", [])).secret

    async def copy():
        await may_send.wait()
        await proxy.link.wait_for_contact()
        passed.append(b"held")

    async def call():
        async with proxy.guard.admit(token, "s"), asyncio.TaskGroup() as copies:
            copies.create_task(copy())

    calling = world.background.start(call(), awaited=True)
    await until(lambda: may_send._waiters)
    with monkeypatch.context() as patch:
        await proxy.cut_off(patch)
        proxy.link._confirmed_at -= leader_link.CUT_OFF_SECONDS
        await proxy.peer.listing.remove()  # As the leader would by now.
        may_send.set()
        await world.leader.guard.tokens.revoke("s", "t")
        await world.kill_leader()
    with pytest.raises(errors.Unauthenticated):
        await calling
    assert not passed


async def test_with_no_leader_a_revocation_that_redis_has_lost_still_holds(world):
    (proxy,), tokens = await world.linked(), world.leader.guard.tokens
    token = (await tokens.create("s", "t", [])).secret
    (row,) = tokens.rows()
    await tokens.revoke("s", "t")
    await tokens._table.add(*row)
    await world.kill_leader()
    await proxy.link.catch_up()
    with pytest.raises(errors.Unauthenticated):
        proxy.guard.identify(token)


async def test_an_actor_that_wakes_meanwhile_keeps_its_streams(world, monkeypatch):
    (proxy,), hub = await world.linked(), world.leader.hub
    await until(lambda: proxy.peer.name in hub._caught_up)
    with monkeypatch.context() as patch:
        await proxy.cut_off(patch)
        await until(lambda: not hub.names)
        assert await hub.holders("any") == [proxy.peer.name]
    await until(lambda: proxy.peer.name in hub._caught_up)
    assert await hub.holders("any") == []
