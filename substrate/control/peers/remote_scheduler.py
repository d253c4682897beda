"""What a peer has in place of the scheduler. It asks the leader only about actors that are not resident."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from scheduler import ActivationId, Actor, Grant
from substrate import errors
from substrate.control.peers.attachments import RETRY_SECONDS, Attachments, running_as
from substrate.control.peers.leader_link import HOLD_SECONDS, LeaderLink
from substrate.control.peers.records import RecordCache
from substrate.control.peers.worker_links import PeerLinks

TOUCH_SECONDS = 0.1
ATTEMPTS = 8  # An actor can be suspended again between its wake and our attaching.


class RemoteScheduler:
    """An `ActorSource`. `Scheduler` documents the methods.

    While the peer is cut off, those with which a request begins refuse. `get_by_id` and `update`, which open
    connections use, wait for contact.
    """

    def __init__(
        self, leader: LeaderLink, records: RecordCache, links: PeerLinks, attached: Callable[[], Attachments]
    ) -> None:
        self._leader, self._records, self._links, self._attached = leader, records, links, attached
        self._touched: Counter[str] = Counter()  # Calls since the leader was last told.

    async def get(self, atespace: str, name: str) -> Actor:
        self._leader.require_contact()
        return await self._records.get(atespace, name)

    async def get_for_request(self, id: str) -> Actor:
        self._leader.require_contact()
        return await self._records.get_by_id(id)

    async def get_by_id(self, id: str) -> Actor:
        return await self._records.get_by_id(id)

    @asynccontextmanager
    async def acquire(self, id: str) -> AsyncIterator[Grant]:
        attachments = self._attached()
        async with AsyncExitStack() as held:
            if grant := await self._find_resident(id):
                self.touch(id, 1)
            else:
                grant = await self._wake(id, held)
            attachments.frozen.discard(id)
            with attachments.pinned(id):
                yield grant

    async def _find_resident(self, id: str) -> Grant | None:
        actor, attachments = await self.get_for_request(id), self._attached()
        with suppress(errors.Unavailable):
            if (running := running_as(actor)) and await attachments.ready(running, actor.incarnation):
                tier = "frozen" if id in attachments.frozen else "running"
                return Grant(
                    running, actor.incarnation, tier, actor.rollbacks, self._links.workers[running.worker]
                )
        return None

    async def _wake(self, id: str, held: AsyncExitStack) -> Grant:
        for attempt in range(ATTEMPTS):
            grant = await held.enter_async_context(self._leader.hold("acquire", Grant, id))
            if await self._attached().ready(grant.activation_id, grant.incarnation):
                return grant
            await held.aclose()
            await asyncio.sleep(RETRY_SECONDS * attempt / ATTEMPTS)
        raise errors.Unavailable("the actor's sandbox has just ended; try again")

    def is_current(self, activation_id: ActivationId) -> bool:
        """By our copy, so call `get_by_id` just before."""
        if not (actor := self._records.peek(activation_id.actor)):
            return False
        # Our copy may lag behind a wake, and the news that the actor was parked may lag behind our copy.
        session = self._attached().find(activation_id)
        return session is not None and actor.incarnation <= session.incarnation

    def touch(self, id: str, calls: int = 0) -> None:
        if not self._touched:
            asyncio.get_running_loop().call_later(TOUCH_SECONDS, self._report_touches)
        self._touched[id] += calls

    def _report_touches(self) -> None:
        if self._touched:
            self._leader.notify("touch", dict(self._touched))
            self._touched.clear()

    def expect_idle(self, id: str, seconds: float) -> None:
        if id in self._touched:  # Or the request's own bytes would take the hint back.
            self._report_touches()
        self._leader.notify("expect_idle", id, seconds)

    def wake_for_data(self, id: str, *, request: bool = False) -> None:
        self._leader.notify("wake_for_data", id, request)

    def sandbox_lost(self, activation_id: ActivationId, reason: str) -> None:
        self._leader.notify("sandbox_lost", activation_id, reason)

    async def update(self, id: str, *, annotations: Mapping[str, str]) -> Actor:
        while True:
            try:
                return await self._leader.call(
                    "annotate", Actor, id, dict(annotations), patience=HOLD_SECONDS
                )
            except errors.Unavailable:
                if not self._leader.is_cut_off:
                    raise
            await self._leader.wait_for_contact()

    async def checkpoint(self, id: str, *, keep: bool) -> str:
        return await self._leader.call("checkpoint", str, id, keep)
