"""What each actor has used and been refused, and the token budgets that actors share.

The leader keeps it all in memory and writes changes through. An actor that has used nothing and shares no
budget has no record.
"""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import msgspec
from redis.asyncio import Redis
from redis.exceptions import RedisError

from substrate.egress.rules import Refused
from substrate.errors import Incompatible, NoCapacity, PermissionDenied
from substrate.proto import control_pb2 as pb

log = logging.getLogger(__name__)

USAGE_KEY, ACCOUNTS_KEY = "{ax}:usage", "{ax}:token-accounts"
VERSION = 1
MAX_REFUSALS = 32
OTHERS = "other destinations"
RETRY_SECONDS = 1
PATIENCE_SECONDS = 300


class OverBudget(PermissionDenied):
    pass


class Refusal(msgspec.Struct, array_like=True):
    count: int
    reason: str
    rule: str


class Record(msgspec.Struct, array_like=True):
    """Stored by position: add fields only at the end, with defaults."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    account: str = ""
    refusals: dict[str, Refusal] = {}  # The latest comes last.


class Ledger:
    def __init__(self, redis: Redis) -> None:
        self.on_stored: Callable[[str], None] = lambda _: None  # Gets the id of an actor whose usage changed.
        self.records: dict[str, Record] = {}
        self._redis = redis
        self._spent: Counter[str] = Counter()
        self._reserved: Counter[str] = Counter()
        self._members: Counter[str] = Counter()
        self._unsaved: set[str] = set()
        self._unsaved_accounts: set[str] = set()
        self._changed, self._settled, self._saving = asyncio.Event(), asyncio.Event(), asyncio.Lock()

    async def load(self) -> None:
        async for actor, stored in self._redis.hscan_iter(USAGE_KEY, count=1000):
            if stored[0] > VERSION:
                raise Incompatible("a later release wrote the usage records: upgrade")
            self.records[actor.decode()] = msgspec.msgpack.decode(stored[1:], type=Record)
        async for account, spent in self._redis.hscan_iter(ACCOUNTS_KEY, count=1000):
            self._spent[account.decode()] = int(spent)
        self._members.update(record.account for record in self.records.values() if record.account)

    def usage(self, actor: str) -> pb.Usage | None:
        if not (record := self.records.get(actor)):
            return None
        refusals = [
            pb.Refusal(destination=destination, count=each.count, reason=each.reason, rule=each.rule)
            for destination, each in record.refusals.items()
        ]
        return pb.Usage(
            prompt_tokens=record.prompt_tokens, completion_tokens=record.completion_tokens, refusals=refusals
        )

    def count_refusal(self, actor: str, refused: Refused) -> None:
        refusals = self._edit(actor).refusals
        earlier = refusals.pop(refused.destination, None)
        refusals[refused.destination] = Refusal(
            earlier.count + 1 if earlier else 1, refused.reason, refused.rule
        )
        while len(refusals) > MAX_REFUSALS:
            oldest = refusals.pop(next(each for each in refusals if each != OTHERS))
            refusals.setdefault(OTHERS, Refusal(0, "refused earlier", "")).count += oldest.count

    def join(self, actor: str, account: str) -> None:
        """An account lasts as long as any actor that joined it."""
        if actor not in self.records or self.records[actor].account != account:
            record = self._edit(actor)
            self._leave(record.account)
            record.account = account
            self._members[account] += 1

    def forget(self, actor: str) -> None:
        if actor in self.records:
            self._leave(self._edit(actor).account)
            del self.records[actor]

    @asynccontextmanager
    async def reserve(self, account: str, limit: int, most: int) -> AsyncIterator[bool]:
        """Admit a call of up to `most` tokens. Yields whether it had to wait for those under way."""
        waited, deadline = False, asyncio.get_running_loop().time() + PATIENCE_SECONDS
        while limit and self._spent[account] + self._reserved[account] >= limit:
            if self._spent[account] >= limit:
                raise OverBudget(f"the token budget is used up: {self._spent[account]} of {limit} tokens")
            try:
                async with asyncio.timeout_at(deadline):
                    waited = await self._settled.wait()
            except TimeoutError:  # Such as that of a fork which was suspended in the middle of a reply.
                raise NoCapacity("calls under way hold the rest of the token budget: try again") from None
        self._reserved[account] += most
        try:
            yield waited
        finally:
            self._reserved[account] -= most
            if not self._reserved[account]:
                del self._reserved[account]
            self._settled.set()
            self._settled.clear()

    def charge(self, actor: str, account: str, prompt: int, completion: int) -> None:
        """The actor must have joined the account. It may have been deleted since."""
        if actor in self.records:
            record = self._edit(actor)
            record.prompt_tokens += prompt
            record.completion_tokens += completion
        if self._members[account]:
            self._spent[account] += prompt + completion
            self._unsaved_accounts.add(account)
            self._changed.set()

    async def save(self) -> bool:
        """False if Redis is away. The changes are then kept for the next try."""
        async with self._saving:
            actors, self._unsaved = self._unsaved, set()
            accounts, self._unsaved_accounts = self._unsaved_accounts, set()
            try:
                await self._write(actors, accounts)
            except BaseException as error:
                self._unsaved |= actors
                self._unsaved_accounts |= accounts
                if not isinstance(error, RedisError | OSError):
                    raise
                log.warning("usage could not be stored yet: %s", error)
                return False
        for actor in actors & self.records.keys():
            self.on_stored(actor)
        return True

    async def keep_saving(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            if not await self.save():
                self._changed.set()
            await asyncio.sleep(RETRY_SECONDS)  # A program that retries in a loop costs one write a second.

    async def _write(self, actors: set[str], accounts: set[str]) -> None:
        batch = self._redis.pipeline(transaction=True)
        for actor in actors:
            if record := self.records.get(actor):
                batch.hset(USAGE_KEY, actor, bytes([VERSION]) + msgspec.msgpack.encode(record))
            else:
                batch.hdel(USAGE_KEY, actor)
        for account in accounts:
            if self._spent[account]:
                batch.hset(ACCOUNTS_KEY, account, self._spent[account])
            else:
                batch.hdel(ACCOUNTS_KEY, account)
        await batch.execute()

    def _edit(self, actor: str) -> Record:
        self._unsaved.add(actor)
        self._changed.set()
        return self.records.setdefault(actor, Record())

    def _leave(self, account: str) -> None:
        if account:
            self._members[account] -= 1
            if not self._members[account]:
                del self._members[account], self._spent[account]
                self._unsaved_accounts.add(account)
