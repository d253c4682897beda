"""A peer's link to whichever server leads, and whether what the peer knows can still be trusted."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from types import NoneType
from typing import Any, TypeVar

from redis.asyncio import Redis
from redis.exceptions import RedisError

import scheduler
from scheduler import RedisRecords
from substrate.errors import Unavailable
from substrate.net.rpc import LinkLost, Rpc
from substrate.storage import keys
from substrate.system.background import Background, is_cancelled

Result = TypeVar("Result")

POLL_SECONDS = 0.1
QUIET_SECONDS = 1.0  # A leader that is silent for this long may have been replaced.
CUT_OFF_SECONDS = 10.0
HOLD_SECONDS = 300.0  # How long after the last contact open connections still wait for it to return.
ELECTION_SECONDS = 15.0  # How long a call waits for there to be a leader.
REDIS_SECONDS = 2.0


class LeaderLink:
    """Other parts add to `handlers` the methods that they serve to the leader.

    Each of `on_link` is called with a new link before anything else is sent on it. Each of `on_no_leader`
    reads from Redis what the last leader may have changed without our hearing of it.
    """

    def __init__(self, key: bytes, redis: Redis, records: RedisRecords) -> None:
        self._key, self._redis, self._records = key, redis, records
        self.handlers: dict[str, Callable[..., Any]] = {"beat": self._beat, "caught_up": self._caught_up}
        self.on_link: list[Callable[[Rpc], None]] = []
        self.on_no_leader: list[Callable[[], Awaitable[None]]] = []
        self.address = ""
        self._rpc: Rpc | None = None
        self._linked, self._confirmed = asyncio.Event(), asyncio.Event()
        self._heard_at = self._confirmed_at = time.monotonic()
        self._no_leader_at = self._back_at = -math.inf
        self._is_caught_up = False  # Whether the leader has sent what we missed before this link.
        self._background = Background()

    @property
    def is_linked(self) -> bool:
        return self._rpc is not None

    @property
    def is_cut_off(self) -> bool:
        """Whether a leader may have changed things without our hearing of it. With none, nothing changes."""
        return time.monotonic() - self._confirmed_at > CUT_OFF_SECONDS

    @property
    def was_just_cut_off(self) -> bool:
        """Whether work that is in hand now may have been held."""
        return time.monotonic() - self._back_at < CUT_OFF_SECONDS

    def require_contact(self) -> None:
        if self.is_cut_off:
            raise Unavailable("this process is cut off from the cluster's leader")

    async def wait_for_contact(self) -> None:
        """Wait while cut off. What was missed is then in force. Raises Unavailable after `HOLD_SECONDS`."""
        while self.is_cut_off:
            try:
                async with asyncio.timeout(self._confirmed_at + HOLD_SECONDS - time.monotonic()):
                    await self._confirmed.wait()
            except TimeoutError:
                self.require_contact()

    def notify(self, method: str, *arguments: object) -> None:
        """With no leader it is dropped. Use `on_link` to say again what must not be."""
        if self._rpc:
            self._rpc.notify(method, *arguments)

    async def linked(self, patience: float | None = ELECTION_SECONDS) -> Rpc:
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while not self._rpc or self._rpc.link.closed.is_set():
                    self._linked.clear()
                    await self._linked.wait()
                return self._rpc
        raise Unavailable("the cluster has no leader that this process can reach")

    async def call(
        self, method: str, result: type[Result], *arguments: object, patience: float | None = ELECTION_SECONDS
    ) -> Result:
        """Ask each leader in turn until one answers. So it must be safe to carry out twice."""
        while True:
            await self.linked(patience)
            with suppress(LinkLost):
                return await self.call_once(method, result, *arguments)

    async def call_once(self, method: str, result: type[Result], *arguments: object) -> Result:
        """Raises LinkLost also if the leader could not serve the call because its term was ending."""
        rpc = await self.linked()
        return await self._answer(rpc, rpc.call(method, result, *arguments))

    async def _answer(self, rpc: Rpc, asking: Awaitable[Result]) -> Result:
        try:
            return await asking
        except Unavailable as error:
            failed_at = time.monotonic()
            # A leader whose lease has run out stops beating.
            while not rpc.link.closed.is_set():
                if self._heard_at > failed_at + QUIET_SECONDS / 2 or self.is_cut_off:
                    raise
                await asyncio.sleep(POLL_SECONDS)
            raise LinkLost(str(error)) from None

    @asynccontextmanager
    async def hold(self, method: str, result: type[Result], *arguments: object) -> AsyncIterator[Result]:
        """As `call`, for `Rpc.hold`. The next leader knows nothing of what was held."""
        async with AsyncExitStack() as held:
            while True:
                with suppress(LinkLost):
                    rpc = await self.linked()
                    entering = held.enter_async_context(rpc.hold(method, result, *arguments))
                    value = await self._answer(rpc, entering)
                    break
            yield value

    async def catch_up(self) -> None:
        """Wait until we have heard of every change that was made before now. Raises Unavailable."""
        began = time.monotonic()
        while self._no_leader_at < began:
            if self._rpc and self._is_caught_up:
                with suppress(LinkLost, TimeoutError):
                    await asyncio.wait_for(self._rpc.call("echo", NoneType), QUIET_SECONDS)
                    return
            await self.wait_for_contact()
            await asyncio.sleep(POLL_SECONDS)

    async def run(self) -> None:
        try:
            while not is_cancelled():
                if not self._rpc or time.monotonic() - self._heard_at > QUIET_SECONDS:
                    with suppress(OSError, RedisError, scheduler.Unavailable):
                        await self._follow_leader()
                await asyncio.sleep(POLL_SECONDS)
        finally:
            await self._background.cancel()

    async def _follow_leader(self) -> None:
        asked_at = time.monotonic()
        async with asyncio.timeout(REDIS_SECONDS):
            leads, published = await self._records.leader(), await self._redis.get(keys.PEER_HUB)
        address = str(published, "utf-8") if leads and isinstance(published, bytes) else ""
        if not leads:
            if asked_at - self._no_leader_at > QUIET_SECONDS:  # Too short for a whole term.
                async with asyncio.timeout(CUT_OFF_SECONDS):
                    for read_again in self.on_no_leader:
                        await read_again()
                if self.is_cut_off:  # So that the calls of revoked tokens end before held data moves.
                    await asyncio.sleep(POLL_SECONDS)
            self._no_leader_at = time.monotonic()
            self._confirm(asked_at)
        if self._rpc and address and address != self.address:
            self._rpc.link.close()
        elif not self._rpc and address:
            await (rpc := Rpc(self._key, self.handlers, dialled=True)).link.dial(address)
            self._rpc, self.address, self._heard_at = rpc, address, time.monotonic()
            self._is_caught_up, self._no_leader_at = False, -math.inf
            self._background.start(self._serve(rpc))
            for callback in self.on_link:
                callback(rpc)
            self._linked.set()

    async def _serve(self, rpc: Rpc) -> None:
        try:
            await rpc.run()
        finally:
            self._rpc = None

    def _beat(self, rpc: Rpc) -> None:
        self._heard_at = time.monotonic()
        is_due = self._heard_at - self._confirmed_at > QUIET_SECONDS
        if is_due and (self._is_caught_up or not self.is_cut_off):
            self._background.start(self._confirm_by_echo(rpc))

    async def _confirm_by_echo(self, rpc: Rpc) -> None:
        """The beat may have been on its way for long, with changes behind it."""
        asked_at = time.monotonic()
        with suppress(LinkLost):
            await rpc.call("echo", NoneType)
            self._confirm(asked_at)

    def _confirm(self, at: float) -> None:
        if self.is_cut_off:
            self._back_at = time.monotonic()
        self._confirmed_at = max(self._confirmed_at, at)
        self._confirmed.set()
        self._confirmed.clear()

    def _caught_up(self, _: Rpc) -> None:
        self._is_caught_up = True
