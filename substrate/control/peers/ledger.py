"""How a proxy uses the leader's ledger: it asks for reservations, and reports charges and counts.

Reports are numbered. A proxy repeats them to each leader until one has stored them, and the ledger stores
the last number with the changes, so each counts once.
"""

from __future__ import annotations

import asyncio
import itertools
import secrets
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Hashable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any, Generic, TypeVar

import msgspec

from substrate.control.peers.hub import PeerHub
from substrate.control.peers.leader_link import LeaderLink
from substrate.control.peers.presence import Presence
from substrate.errors import Error
from substrate.model.egress_rules import Refused
from substrate.net.rpc import LinkLost, Rpc
from substrate.proxy.outbound.budgets import Budget, OverBudget, OverQuota, Request, Reservation
from substrate.proxy.outbound.ledger import OTHERS, PATIENCE_SECONDS, Ledger
from substrate.system.background import Background

T = TypeVar("T")

SAVE_SECONDS, CONFIRM_SECONDS = 5, 1
REPORT_CHANGES = 1000
MOST_REPORTS = 1024  # That are not confirmed. Further changes wait, and like counts are added up.
MOST_DESTINATIONS = 16_384  # Of refusals that wait. Further ones count as other destinations.


class Charge(msgspec.Struct, tag=True):
    reservation: Reservation
    prompt: int
    completion: int
    at_most: int
    provider: str


class Release(msgspec.Struct, tag=True):
    id: str


class Count(msgspec.Struct, tag=True, kw_only=True):
    actor: str
    times: int = 1


class Refusal(Count):
    destination: str
    reason: str
    rule: str


class Cut(Count):
    what: str


class Failure(Count):
    why: str
    over_budget: bool
    over_quota: bool


Change = Charge | Release | Refusal | Cut | Failure


class Answer(msgspec.Struct, Generic[T]):
    """A result, or else why a budget refused."""

    result: T | None = None
    refusal: str = ""
    by_quota: bool = False

    def unwrap(self) -> T:
        if self.result is None:
            raise (OverQuota if self.by_quota else OverBudget)(self.refusal)
        return self.result


class RemoteLedger:
    """The proxy's end, a `CallLedger`."""

    def __init__(self, owner: str, leader: LeaderLink) -> None:
        self._owner, self._leader = owner, leader
        self._unsent: dict[Hashable, Change] = {}
        self._unconfirmed: deque[tuple[int, list[Change]]] = deque()
        self._numbers = itertools.count(1)
        leader.on_link.append(self._repeat)

    async def wait_until_ready(self) -> bool:
        waits = not self._leader.is_linked or self._leader.was_just_cut_off
        await self._leader.linked(PATIENCE_SECONDS)
        return waits

    async def quota_of(self, atespace: str) -> Budget:
        return (await self._ask("quota_of", Answer[Budget], atespace)).unwrap()

    async def room(self, budgets: Sequence[Budget]) -> int:
        return (await self._ask("room", Answer[int], budgets)).unwrap()

    @asynccontextmanager
    async def reserve(
        self, actor: str, budgets: Sequence[Budget], call: Request
    ) -> AsyncIterator[Reservation]:
        waited = False
        while True:
            waited |= await self.wait_until_ready()
            id = secrets.token_hex(8)  # A new one each time: an earlier try may yet be carried out.
            try:
                try:
                    answer = await self._leader.call_once(
                        "reserve", Answer[Reservation], self._owner, id, actor, budgets, call
                    )
                except LinkLost:
                    waited = True
                    continue
                reservation = answer.unwrap()
                yield replace(reservation, waited=waited or reservation.waited)
                return
            finally:
                self._add(("release", id), Release(id))

    def charge(
        self, reservation: Reservation, prompt: int, completion: int, *, at_most: int = 0, provider: str = ""
    ) -> None:
        self._add(reservation.id, Charge(reservation, prompt, completion, at_most, provider))

    def count_refusal(self, actor: str, refused: Refused) -> None:
        if len(self._unsent) >= MOST_DESTINATIONS:
            refused = Refused(OTHERS, "refused earlier")
        change = Refusal(refused.destination, refused.reason, refused.rule, actor=actor)
        self._add((Refusal, actor, refused.destination), change)

    def count_cut(self, actor: str, what: str) -> None:
        self._add((Cut, actor), Cut(what, actor=actor))

    def count_failure(
        self, actor: str, why: str, *, over_budget: bool = False, over_quota: bool = False
    ) -> None:
        self._add((Failure, actor, over_quota), Failure(why[:500], over_budget, over_quota, actor=actor))

    async def save(self) -> bool:
        """Have the leader store all changes. False at once if there is none: they are kept for the next."""
        self._send()
        if not self._unconfirmed:
            return not self._unsent
        last, is_all = self._unconfirmed[-1][0], not self._unsent
        with suppress(Error, TimeoutError):
            async with asyncio.timeout(SAVE_SECONDS):
                if await (await self._leader.linked(0)).call("save_usage", bool):
                    while self._unconfirmed and self._unconfirmed[0][0] <= last:
                        self._unconfirmed.popleft()
                    return is_all or await self.save()
        return False

    async def keep_saving(self) -> None:
        while True:
            await asyncio.sleep(CONFIRM_SECONDS)
            await self.save()

    async def _ask(self, method: str, result: type[T], *arguments: object) -> T:
        return await self._leader.call(method, result, *arguments, patience=PATIENCE_SECONDS)

    def _add(self, key: Hashable, change: Change) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._send)
        if isinstance(earlier := self._unsent.pop(key, None), Count) and isinstance(change, Count):
            change.times += earlier.times
        self._unsent[key] = change

    def _send(self) -> None:
        while self._unsent and self._leader.is_linked and len(self._unconfirmed) < MOST_REPORTS:
            keys = list(itertools.islice(self._unsent, REPORT_CHANGES))
            self._unconfirmed.append((next(self._numbers), [self._unsent.pop(key) for key in keys]))
            self._leader.notify("report_usage", self._owner, *self._unconfirmed[-1])

    def _repeat(self, rpc: Rpc) -> None:
        for report in self._unconfirmed:
            rpc.notify("report_usage", self._owner, *report)
        self._send()


class LedgerService:
    """The leader's end."""

    def __init__(self, hub: PeerHub, presence: Presence, ledger: Ledger) -> None:
        self._presence, self._ledger = presence, ledger
        self.background = Background()
        presence.on_change.append(lambda: ledger.drop_owners(presence.is_gone, presence.is_forgotten))
        hub.handlers |= {
            "quota_of": self._quota_of,
            "room": self._room,
            "reserve": self._reserve,
            "report_usage": self._report,
            "save_usage": self._save,
        }

    async def _quota_of(self, _: Rpc, atespace: str) -> Answer[Any]:
        return await _answer(self._ledger.quota_of(atespace))

    async def _room(self, _: Rpc, budgets: list[Budget]) -> Answer[Any]:
        return await _answer(self._ledger.room(budgets))

    async def _reserve(
        self, link: Rpc, owner: str, id: str, actor: str, budgets: list[Budget], call: Request
    ) -> Answer[Any]:
        answer = await _answer(self._ledger.open(id, actor, budgets, call, owner))
        if not self._presence.is_latest_link(owner, link):  # Its release may have come already.
            self._ledger.release(id)
            link.link.close()
        return answer

    async def _save(self, _: Rpc) -> bool:
        return await self._ledger.save()

    def _report(self, _: Rpc, owner: str, number: int, changes: list[Change]) -> None:
        for change in changes if self._ledger.accept_report(owner, number) else ():
            self._apply(change)

    def _apply(self, change: Change) -> None:
        ledger = self._ledger
        match change:
            case Charge() if ledger.is_open(change.reservation.id):
                self._charge(change)
            case Charge(reservation) if not (reservation.is_stored or reservation.id in ledger.cut_calls):
                # An earlier leader could not store its reservation. Any other has been charged as cut.
                self.background.start(self._charge_unknown(change))
            case Release(id):
                ledger.release(id)
            case Refusal(destination, reason, rule):
                ledger.count_refusal(change.actor, Refused(destination, reason, rule), change.times)
            case Cut(what):
                ledger.count_cut(change.actor, what, change.times)
            case Failure(why, over_budget, over_quota):
                ledger.count_failure(
                    change.actor, why, over_budget=over_budget, over_quota=over_quota, times=change.times
                )

    def _charge(self, it: Charge) -> None:
        self._ledger.charge(
            it.reservation, it.prompt, it.completion, at_most=it.at_most, provider=it.provider
        )
        self._ledger.release(it.reservation.id)

    async def _charge_unknown(self, charge: Charge) -> None:
        async with self._ledger.using(charge.reservation.accounts):
            self._charge(charge)


async def _answer(work: Awaitable[T]) -> Answer[T]:
    try:
        return Answer(await work)
    except OverBudget as error:
        return Answer(None, str(error), isinstance(error, OverQuota))
