"""An embedded proxy's part in `ax down` and in the next `ax up`: no model call is lost or sent twice."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from redis.exceptions import RedisError

import scheduler
from substrate.control.peers.peer import Peer
from substrate.net.rpc import Rpc
from substrate.proxy.outbound.kept_calls import Keeper, KeptCalls
from substrate.proxy.outbound.service import Egress

POLL_SECONDS = 0.02


class Handover:
    def __init__(self, peer: Peer, egress: Egress, kept: KeptCalls) -> None:
        self._peer, self._egress, self._kept = peer, egress, kept
        self._calls = egress.calls
        self._keeper = Keeper(kept, peer.sessions, egress.waits, egress.ledger.count_cut)
        peer.on_event.append(self._keeper.on_event)
        self.handlers: dict[str, Callable[..., Any]] = {
            "set_calls_open": self._set_calls_open,
            "calls_in_flight": self._calls_in_flight,
            "cut_and_keep_calls": self.cut_and_keep_calls,
        }

    async def restore(self) -> None:
        actors = []
        for id in await self._kept.load():
            try:  # First, so that the leader names us to the worker that wakes it.
                actors.append(await self._peer.scheduler.get_by_id(id))
            except scheduler.NotFound:
                await self._kept.forget(id)
        await self._keeper.restore(self._egress.resumer)
        for actor in actors:  # One may have woken while there was no proxy.
            self._peer.attachments.on_record(await self._peer.scheduler.get_by_id(actor.id))

    async def cut_and_keep_calls(self, _: Rpc, unsaved: list[str], seconds: float) -> list[tuple[str, str]]:
        """Cut the calls in flight, and store the others unless their actors are `unsaved`.

        Returns the calls that get no reply, each as its actor's id and a description.
        """
        calls, kept = self._calls, self._peer.sessions.by_actor.keys() - unsaved
        cut = [(call.actor, f'a call to Model "{call.model}"') for call in calls.in_flight if call.cut()]
        try:
            async with asyncio.timeout(seconds):
                while calls.in_flight:
                    await asyncio.sleep(POLL_SECONDS)
                await self._keeper.keep(kept, calls.streams)
        except (RedisError, OSError):
            waiting = {call.actor for call in calls.streams} & kept - {actor for actor, _ in cut}
            return cut + [(actor, "a model call, which could not be stored in Redis") for actor in waiting]
        with suppress(TimeoutError):  # The next leader then charges what was reserved.
            await asyncio.wait_for(self._egress.ledger.save(), seconds)
        return cut

    def _set_calls_open(self, _: Rpc, is_open: bool) -> None:
        self._calls.set_open(is_open)

    def _calls_in_flight(self, _: Rpc) -> int:
        return len(self._calls.in_flight)
