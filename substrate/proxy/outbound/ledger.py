"""Each actor's token usage and egress refusals, and the token budgets that actors share.

The leader reads a record when it is first needed, keeps the recent ones, and writes changes through. An actor
that has used nothing and shares no budget has no record.
"""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from redis.asyncio import Redis
from redis.exceptions import RedisError

from substrate.errors import NoCapacity, Unavailable
from substrate.model.egress_rules import Refused
from substrate.proto import control_pb2 as pb
from substrate.proxy.outbound.budgets import Budget, OverQuota, Request, Reservation
from substrate.proxy.outbound.totals import Totals
from substrate.proxy.outbound.usage_store import Batch, OpenCall, Record, Refusal, UsageStore, is_lasting

log = logging.getLogger(__name__)

MAX_REFUSALS = 32
OTHERS = "other destinations"
RECENT_RECORDS = 4096
RETRY_SECONDS = 1
PATIENCE_SECONDS = 300
READ_SECONDS, WRITE_SECONDS = 5, 30
READS_BEFORE_WRITE = 4
INDEX_PAGE = 500
SWEEP_PAGE, SWEEP_SECONDS = 100, 10

Edit = Callable[[Record | None], Record | None]


@dataclass
class Account:
    spent: int
    reserved: int = 0
    users: int = 0
    released: asyncio.Event = field(default_factory=asyncio.Event)


def atespace_account(atespace: str) -> str:
    return f"{atespace}/"


class Ledger:
    def __init__(self, redis: Redis, on_stored: Callable[[str], None] = lambda _: None) -> None:
        self._on_stored = on_stored  # Gets the id of an actor whose usage changed.
        self.quotas: dict[str, int | None] = {}  # Each atespace's tokens.
        # For metrics, from the start of this term.
        self.refusals = self.quota_refusals = 0
        self.tokens: Counter[tuple[str, str]] = Counter()  # By provider, and "prompt" or "completion".
        self.totals = Totals(redis)
        self._store = UsageStore(redis)
        self._records: OrderedDict[str, Record | None] = OrderedDict()
        self._waiting: dict[str, list[Edit]] = {}  # For records that have not been read yet.
        self._asked_for: set[str] = set()  # Records that callers wait for. One read serves them all.
        self._accounts: dict[str, Account] = {}
        self._open: dict[str, OpenCall] = {}  # By id. Each keeps its accounts in memory.
        self.cut_calls: set[str] = set()  # The ids of those that were charged as cut in this term.
        self._unsaved = Batch()
        self._vacated: set[str] = set()  # Accounts that may have no member left.
        self._changed, self._has_taken_over = asyncio.Event(), asyncio.Event()
        self._io = asyncio.Lock()  # So that no read returns what a write has replaced.

    async def take_over(self) -> None:
        """Hold the reservations of proxies' open calls. Those of the last leader's own were cut."""
        for id, call in (await self._store.take_over()).items():
            async with self.using(call.accounts):
                self._hold(id, call)
            if not call.owner:
                self._charge_as_cut(id)
        self._has_taken_over.set()

    def drop_owners(self, is_gone: Callable[[str], bool], is_forgotten: Callable[[str], bool]) -> None:
        """Charge the open calls of the proxies that are gone. One that comes back repeats its reports."""
        for id in [id for id, call in self._open.items() if call.owner and is_gone(call.owner)]:
            self._charge_as_cut(id)
        for owner in list(filter(is_forgotten, self._store.reports)):
            del self._store.reports[owner]
            self._unsaved.reports[owner] = None
            self._changed.set()

    def accept_report(self, owner: str, number: int) -> bool:
        """Whether a proxy's report is new. If so, make its changes before the next `await`."""
        if is_new := number > self._store.reports.get(owner, 0):
            self._store.reports[owner] = self._unsaved.reports[owner] = number
        return is_new

    async def wait_until_ready(self) -> bool:
        """Wait until calls can be admitted. Returns whether a call may have waited for a leader."""
        await self._has_taken_over.wait()
        return False

    async def usage(self, actor: str) -> pb.Usage | None:
        """The actor's usage. None if it has none, or if Redis is unreachable."""
        if actor not in self._records:
            self._asked_for.add(actor)
            try:
                async with asyncio.timeout(READ_SECONDS), self._io:
                    if actor not in self._records:
                        await self._read(actor, *self._asked_for)
            except (RedisError, OSError):
                pass
            finally:
                self._asked_for.discard(actor)
        if not (record := self._records.get(actor)):
            return None
        self._records.move_to_end(actor)
        return _to_proto(record)

    def mark_new(self, actor: str) -> None:
        """Mark a new actor as having no record, which saves a read from Redis."""
        if actor not in self._waiting:
            self._records.setdefault(actor, None)
        if not self._io.locked():
            self._trim()

    def count_refusal(self, actor: str, refused: Refused, times: int = 1) -> None:
        self.refusals += times

        def edit(record: Record | None) -> Record:
            record = record or Record()
            refusals = record.refusals
            earlier = refusals.pop(refused.destination, Refusal(0, "", ""))
            refusals[refused.destination] = Refusal(earlier.count + times, refused.reason, refused.rule)
            while len(refusals) > MAX_REFUSALS:
                oldest = refusals.pop(next(each for each in refusals if each != OTHERS))
                refusals.setdefault(OTHERS, Refusal(0, "refused earlier", "")).count += oldest.count
            return record

        self._edit(actor, edit)

    def count_cut(self, actor: str, what: str, times: int = 1) -> None:
        def edit(record: Record | None) -> Record | None:
            if record:
                record.cut_calls += times
                record.last_cut = what
            return record

        self._edit(actor, edit)

    def count_failure(
        self, actor: str, why: str, *, over_budget: bool = False, over_quota: bool = False, times: int = 1
    ) -> None:
        """Record a model call that the budget or the provider refused, or that did not reach it."""
        self.quota_refusals += over_quota * times

        def edit(record: Record | None) -> Record:
            record = record or Record()
            record.failed_calls += times
            record.last_failure, record.over_budget = why[:500], over_budget
            return record

        self._edit(actor, edit)

    def join(self, actor: str, account: str, *shared: str) -> None:
        """Make the actor a member of these token accounts alone. Each lasts as long as it has members."""

        def edit(record: Record | None) -> Record:
            record = record or Record()
            if record.accounts != (account, *shared):
                self._leave(actor, record)
                record.account, record.shared = account, shared
            return record

        if not (known := self._records.get(actor)) or known.accounts != (account, *shared):
            self._edit(actor, edit)

    def forget(self, actor: str) -> None:
        if self._records.get(actor, True):
            self._edit(actor, lambda record: self._leave(actor, record))

    async def quota_of(self, atespace: str) -> Budget:
        """The budget that all of an atespace's calls are charged to."""
        name = f'the token quota of atespace "{atespace}"'
        if (limit := self.quotas.get(atespace)) == 0:
            raise OverQuota(f"{name} is 0 tokens")
        return Budget(atespace_account(atespace), limit or 0, name)

    async def spent(self, account: str) -> int:
        async with self._account(account) as state:
            return state.spent

    async def room(self, budgets: Sequence[Budget]) -> int:
        """What a call could reserve now, of budgets of which one has a limit. Raises OverBudget if none."""
        async with self.using([budget.account for budget in budgets]) as states:
            limited = [pair for pair in zip(budgets, states, strict=True) if pair[0].limit]
            return min(_left(budget, state) - state.reserved for budget, state in limited)

    @asynccontextmanager
    async def reserve(
        self, actor: str, budgets: Sequence[Budget], call: Request
    ) -> AsyncIterator[Reservation]:
        """`open` a call for the length of the block."""
        reservation = await self.open(secrets.token_hex(8), actor, budgets, call)
        try:
            yield reservation
        finally:
            self.release(reservation.id)

    async def open(
        self, id: str, actor: str, budgets: Sequence[Budget], call: Request, owner: str = ""
    ) -> Reservation:
        """Durably set aside `call.most` tokens, or all that is left if that is `call.least` or more.

        They are taken from every budget in one step, so no call holds one while it waits for another.
        """
        accounts = tuple(dict.fromkeys(budget.account for budget in budgets))
        self.join(actor, *(name for name in accounts if not is_lasting(name)))
        async with self.using(accounts):
            limited = [(budget, self._accounts[budget.account]) for budget in budgets if budget.limit]
            waited = await _wait_for_room(limited, call)
            tokens = min(call.most, *(_left(*pair) for pair in limited)) if limited else 0
            opened = self._unsaved.calls[id] = OpenCall(
                actor, accounts[0], call.model, call.prompt_estimate, tokens, accounts[1:], call.total, owner
            )
            self._hold(id, opened)
        try:
            if not (is_stored := await self.save()) and limited:
                raise Unavailable("the token budget cannot be charged while Redis is away: try again")
        except BaseException:
            self.release(id)
            raise
        return Reservation(id, actor, accounts, tokens, waited, call.total, is_stored)

    def is_open(self, id: str) -> bool:
        return id in self._open

    def release(self, id: str) -> None:
        """End a reservation, unless it has ended."""
        if not (call := self._open.pop(id, None)):
            return
        self._unsaved.calls[id] = None
        self._changed.set()
        for state in map(self._accounts.__getitem__, call.accounts):
            state.users -= 1
            state.reserved -= call.reserved
            state.released.set()
            state.released.clear()

    def charge(
        self, reservation: Reservation, prompt: int, completion: int, *, at_most: int = 0, provider: str = ""
    ) -> None:
        """Record a call's tokens, before its reservation ends. For estimates, the budget pays `at_most`."""
        self.tokens.update({(provider, "prompt"): prompt, (provider, "completion"): completion})

        def edit(record: Record | None) -> Record | None:
            if record:  # The actor may have been deleted.
                record.prompt_tokens += prompt
                record.completion_tokens += completion
                record.last_cut = record.last_failure = ""
                record.over_budget = False
            return record

        self._edit(reservation.actor, edit)
        for name in reservation.accounts:
            self._accounts[name].spent += max(prompt + completion, at_most)
            self._unsaved.spent[name] = self._accounts[name].spent
            if not is_lasting(name):
                self._vacated.add(name)
        if reservation.total:
            self.totals.charge(reservation.total, prompt, completion)

    async def save(self) -> bool:
        """Write all changes. False if Redis is unreachable: they are then kept for the next try."""
        try:
            async with asyncio.timeout(WRITE_SECONDS), self._io:
                await self._write()
            return True
        except (RedisError, OSError) as error:
            log.warning("usage could not be stored yet: %s", str(error) or "Redis does not answer")
            return False

    async def keep_saving(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            if not await self.save():
                self._changed.set()
            await asyncio.sleep(RETRY_SECONDS)  # A program that retries in a loop costs one write a second.

    async def sweep(self, check: Callable[[str], Awaitable[object]]) -> None:
        """Pass each record's actor to `check`, slowly, going on from where the last leader got to."""
        while True:
            try:
                await self.build_index()
                cursor, records = await self._store.page(self._store.cursor, SWEEP_PAGE)
                for actor in records:
                    await check(actor)
                await self._store.move_cursor(cursor)
                if not cursor:
                    return
            except (RedisError, OSError) as error:
                log.warning("usage records could not be read yet: %s", error)
            await asyncio.sleep(SWEEP_SECONDS)

    async def build_index(self) -> None:
        """List the members of each account, once, for records from before there was such a list."""
        cursor = 0
        while not self._store.indexed:
            async with self._io:
                cursor, records = await self._store.page(cursor, INDEX_PAGE)
                await self._store.index(records)
            if not cursor:
                await self._store.mark_indexed()
                self._changed.set()

    @asynccontextmanager
    async def using(self, names: Sequence[str]) -> AsyncIterator[list[Account]]:
        """Have these accounts in memory for the length of the block."""
        async with AsyncExitStack() as used:
            yield [await used.enter_async_context(self._account(name)) for name in names]

    @asynccontextmanager
    async def _account(self, name: str) -> AsyncIterator[Account]:
        if name not in self._accounts:
            try:
                async with asyncio.timeout(WRITE_SECONDS), self._io:
                    if name not in self._accounts:
                        self._accounts[name] = Account(await self._store.spent(name))
            except (RedisError, OSError):
                raise Unavailable("usage cannot be counted while Redis is away: try again") from None
        account = self._accounts[name]
        account.users += 1
        try:
            yield account
        finally:
            account.users -= 1

    def _hold(self, id: str, call: OpenCall) -> None:
        self._open[id] = call
        for state in map(self._accounts.__getitem__, call.accounts):
            state.users += 1
            state.reserved += call.reserved

    def _charge_as_cut(self, id: str) -> None:
        call = self._open[id]
        self.cut_calls.add(id)
        reservation = Reservation(id, call.actor, call.accounts, call.reserved, False, call.total)
        self.charge(reservation, call.prompt_estimate, 0, at_most=call.reserved)
        self.count_cut(
            call.actor, f'a call to Model "{call.model}" was cut because its proxy or server was lost'
        )
        self.release(id)

    def _edit(self, actor: str, edit: Edit) -> None:
        if actor in self._records:
            before = self._records[actor]
            self._records[actor] = edit(before)
            if before or self._records[actor]:
                self._unsaved.records[actor] = self._records[actor]
        else:
            self._waiting.setdefault(actor, []).append(edit)
        self._changed.set()

    def _leave(self, actor: str, record: Record | None) -> None:
        for account in record.accounts if record else ():
            self._unsaved.left.add((account, actor))
            self._vacated.add(account)

    async def _read(self, *wanted: str) -> None:
        """Load these records, and those with pending edits. Requires the lock `_io`."""
        self._trim()
        if actors := [actor for actor in {*wanted, *self._waiting} if actor not in self._records]:
            for actor, record in zip(actors, await self._store.records(actors), strict=True):
                self._records.setdefault(actor, record)
                for edit in self._waiting.pop(actor, ()):
                    self._edit(actor, edit)

    async def _write(self) -> None:
        """Write the unsaved changes in one batch. Requires `_io`."""
        for _ in range(READS_BEFORE_WRITE):  # So that no part of a charge is left for the next batch.
            await self._read()
            totals = await self.totals.take(self._unsaved.totals)
            self._unsaved.totals |= totals
            if not self._waiting and not self.totals.has_charges:
                break
        batch, self._unsaved = self._unsaved, Batch()
        if self._store.indexed and not self._waiting:  # An edit that waits may be a join.
            batch.vacated, self._vacated = self._vacated, set()
        try:
            if batch != Batch() and not await self._store.write(batch):
                raise ConnectionError("another server has taken over")
        except BaseException:
            self._vacated |= batch.vacated
            batch.vacated = set()
            self._unsaved = batch.then(self._unsaved)
            raise
        for name in self._accounts.keys() - self._unsaved.spent:
            if not self._accounts[name].users and not is_lasting(name):
                del self._accounts[name]
        for actor, record in batch.records.items():
            if record and _to_proto(record) != pb.Usage():  # Users do not see the joining of an account.
                self._on_stored(actor)

    def _trim(self) -> None:
        """Drop the oldest cached records. Requires that no write is under way."""
        for _ in range(min(len(self._records) - RECENT_RECORDS, RECENT_RECORDS)):
            if (oldest := next(iter(self._records))) in self._unsaved.records:
                return
            del self._records[oldest]


def _left(budget: Budget, account: Account) -> int:
    if account.spent >= budget.limit:
        raise budget.refusal(f"{budget.name} is used up: {account.spent} of {budget.limit} tokens")
    return budget.limit - account.spent


def _must_wait(budget: Budget, account: Account, call: Request) -> bool:
    if (left := _left(budget, account)) < call.least:
        raise budget.refusal(
            f"{budget.name} has {left} of {budget.limit} tokens left, and this call needs {call.least}"
            + (f", because {call.why_large}" if call.why_large else "")
        )
    return bool(account.reserved) and call.most > left - account.reserved


async def _wait_for_room(budgets: Sequence[tuple[Budget, Account]], call: Request) -> bool:
    """Wait until each budget has room for the whole call, or no reservation. Returns whether it waited."""
    waited, deadline = False, asyncio.get_running_loop().time() + PATIENCE_SECONDS
    while True:
        if not (full := [account for budget, account in budgets if _must_wait(budget, account, call)]):
            return waited
        try:
            async with asyncio.timeout_at(deadline):
                waited = await full[0].released.wait()
        except TimeoutError:  # Such as that of a fork which was suspended in the middle of a reply.
            raise NoCapacity("calls under way hold the rest of the token budget: try again") from None


def _to_proto(record: Record) -> pb.Usage:
    return pb.Usage(
        prompt_tokens=record.prompt_tokens,
        completion_tokens=record.completion_tokens,
        refusals=[
            pb.Refusal(destination=destination, count=each.count, reason=each.reason, rule=each.rule)
            for destination, each in record.refusals.items()
        ],
        cut_calls=record.cut_calls,
        last_cut=record.last_cut,
        failed_calls=record.failed_calls,
        last_failure=record.last_failure,
        over_budget=record.over_budget,
    )
