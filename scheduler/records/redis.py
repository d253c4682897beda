"""Records and workers' leases in Redis. The client must return bytes, as it does by default."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any

import msgspec
from redis.asyncio import Redis
from redis.exceptions import NoScriptError, RedisError

from scheduler.actor import Actor, Timer
from scheduler.errors import Deposed, Unavailable
from scheduler.fleet import WorkerInfo
from scheduler.policy import Policy
from scheduler.records import codec, scripts
from scheduler.records.protocol import Change, Outcome, Refusal, Registration, Term
from scheduler.records.scripts import KEY, Word

_CALL_SECONDS = 10.0
_READERS = 16  # The client's pool raises when it runs out, and leases and writes need their share.
_CACHED_BLOBS = _NAMES_AT_ONCE = 512
_KEY_WORDS: tuple[Word, ...] = (len(scripts.KEYS), *map(str.encode, scripts.KEYS))


class _Connection:
    def __init__(self, redis: Redis, seconds: float) -> None:
        self._redis = redis
        self._seconds = seconds
        self._shas: dict[str, str] = {}

    async def call(self, *words: Word) -> Any:
        return await self._answer(self._redis.execute_command(*words))  # type: ignore[no-untyped-call]

    async def call_each(self, commands: Sequence[Sequence[Word]]) -> Any:
        """The replies to all of them, in one round trip."""
        pipeline = self._redis.pipeline(transaction=False)
        for words in commands:
            pipeline.execute_command(*words)
        return await self._answer(pipeline.execute())

    async def _answer(self, asking: Awaitable[Any]) -> Any:
        # The client sends through `asyncio.wait_for`, which on Python 3.11 can swallow a cancellation.
        task = asyncio.current_task()
        assert task is not None
        cancellations = task.cancelling()
        try:
            async with asyncio.timeout(self._seconds):
                try:
                    return await asking
                finally:
                    if task.cancelling() > cancellations:
                        raise asyncio.CancelledError
        except (RedisError, OSError) as error:
            raise Unavailable(f"Redis is unavailable: {str(error) or 'it did not answer'}") from error

    async def run(self, script: str, *words: Word) -> Any:
        if script not in self._shas:
            self._shas[script] = self._redis.register_script(script).sha
        arguments = (*_KEY_WORDS, *words)
        try:
            return await self.call("EVALSHA", self._shas[script], *arguments)
        except Unavailable as error:
            if not isinstance(error.__cause__, NoScriptError):
                raise
        return await self.call("EVAL", script, *arguments)


class _Registered(msgspec.Struct):
    format: int
    duration: float
    info: msgspec.Raw


def _decode_worker(raw: bytes) -> tuple[WorkerInfo, float] | None:
    """With its lease's duration. A later release's worker is left for a server of that release to use."""
    registered = msgspec.json.decode(raw, type=_Registered)
    if registered.format > codec.FORMAT:
        return None
    return msgspec.json.decode(registered.info, type=WorkerInfo), registered.duration


class RedisRecords:
    """See `Records` for what each method promises."""

    def __init__(self, redis: Redis) -> None:
        self._redis = _Connection(redis, _CALL_SECONDS)
        self._readers = asyncio.Semaphore(_READERS)
        self._blobs: dict[bytes, bytes] = {}
        self._registered: dict[bytes, tuple[WorkerInfo, float] | None] = {}  # As last read.
        self._unsent_names: tuple[list[bytes], asyncio.Task[dict[bytes, list[bytes]]]] | None = None

    async def _read(self, *words: Word) -> Any:
        async with self._readers:
            return await self._redis.call(*words)

    async def _fenced(self, script: str, term: Term, *words: Word) -> Any:
        answer = await self._redis.run(script, term.token, *words)
        if answer == scripts.DEPOSED:
            raise Deposed("this server no longer leads the cluster")
        return answer

    async def acquire(self, token: str, address: str, seconds: float) -> Term | None:
        found, number = await self._redis.run(
            scripts.ACQUIRE, token, address, int(seconds * 1000), codec.FORMAT
        )
        codec.require_known(found)
        return Term(number, token) if number else None

    async def extend(self, term: Term, address: str, seconds: float) -> None:
        await self._fenced(scripts.EXTEND, term, address, int(seconds * 1000))

    async def resign(self, term: Term) -> None:
        await self._fenced(scripts.RESIGN, term)

    async def leader(self) -> str | None:
        address = await self._read("GET", KEY["leader"])
        return None if address is None else str(address, "utf-8")

    async def write(self, term: Term, sequence: int, changes: Sequence[Change]) -> list[Outcome]:
        program = (word for change in changes for word in scripts.program(change))
        # The client would encode text too, but at several times the cost.
        words = [word.encode() if isinstance(word, str) else word for word in program]
        return [
            Outcome(Refusal(refusal.decode()) if refusal else None, subject.decode(), references)
            for refusal, subject, references in await self._fenced(scripts.WRITE, term, sequence, *words)
        ]

    async def load(self, ids: Sequence[str]) -> list[Actor]:
        previous = None
        while ids:
            found = await self._read("HMGET", KEY["actors"], *ids)
            records = [(id, raw, codec.digests(raw)) for id, raw in zip(ids, found, strict=True) if raw]
            blobs = await self._fetch_blobs({digest for _, _, digests in records for digest in digests})
            if blobs is not None:
                return [
                    codec.decode(id, raw, blobs[spec], blobs[traits]) for id, raw, (spec, traits) in records
                ]
            # A blob goes with the last record that names it, so the records must have changed.
            if found == previous:
                raise Unavailable(f"the records in Redis are damaged: {KEY['blobs']} lacks an actor's spec")
            previous = found
        return []

    async def _fetch_blobs(self, digests: set[bytes]) -> dict[bytes, bytes] | None:
        blobs = {digest: self._blobs[digest] for digest in digests if digest in self._blobs}
        if missing := list(digests - blobs.keys()):
            found = await self._read("HMGET", KEY["blobs"], *missing)
            if None in found:
                return None
            blobs.update(zip(missing, found, strict=True))
            self._blobs.update(blobs)
            while len(self._blobs) > _CACHED_BLOBS:
                del self._blobs[next(iter(self._blobs))]
        return blobs

    async def find(self, atespace: str, name: str) -> str | None:
        if self._unsent_names is None or len(self._unsent_names[0]) >= _NAMES_AT_ONCE:
            prefixes: list[bytes] = []
            finding = asyncio.create_task(self._find_each(prefixes))
            finding.add_done_callback(lambda task: task.cancelled() or task.exception())  # If all have left.
            self._unsent_names = prefixes, finding
        prefixes, finding = self._unsent_names
        prefixes.append(prefix := codec.name_key(atespace, name))
        found = (await asyncio.shield(finding))[prefix]
        return str(found[0][len(prefix) :], "utf-8") if found else None

    async def _find_each(self, prefixes: list[bytes]) -> dict[bytes, list[bytes]]:
        """Look up the names that were asked for together, in one round trip."""
        self._unsent_names = None
        async with self._readers:
            found = await self._redis.call_each(
                [("ZRANGEBYLEX", KEY["names"], b"[" + p, b"(" + p + b"\xff", "LIMIT", 0, 1) for p in prefixes]
            )
        return dict(zip(prefixes, found, strict=True))

    async def page(
        self, atespace: str | None, label: tuple[str, str] | None, after: tuple[str, str] | None, limit: int
    ) -> list[tuple[str, str, str]]:
        index, tag = (KEY["labels"], codec.label_key(label)) if label else (KEY["names"], b"")
        prefix = tag if atespace is None else tag + codec.name_key(atespace)
        first = max(prefix, tag + codec.name_key(*after) + b"\xff") if after else prefix
        found = await self._read(
            "ZRANGEBYLEX", index, b"[" + first, b"(" + prefix + b"\xff", "LIMIT", 0, limit
        )
        return [tuple(entry[len(tag) :].decode().split("\0")) for entry in found]

    async def count(self) -> int:
        return int(await self._read("HLEN", KEY["actors"]))

    async def active(self) -> list[str]:
        return sorted(id.decode() for id in await self._read("SMEMBERS", KEY["active"]))

    async def earliest(self, timer: Timer, limit: int) -> list[tuple[str, float]]:
        found = await self._redis.run(scripts.EARLIEST, timer.value, limit)
        return [(id.decode(), float(at)) for id, at in zip(found[::2], found[1::2], strict=True)]

    async def pins(self) -> dict[str, str]:
        pins: dict[str, str] = {}
        cursor = None
        while cursor != 0:
            cursor, page = await self._read("HSCAN", KEY["pins"], cursor or 0, "COUNT", 500)
            pins.update((holder.decode(), snapshot.decode()) for holder, snapshot in page.items())
        return pins

    async def referenced(self, snapshots: Sequence[str]) -> set[str]:
        counts = await self._read("HMGET", KEY["references"], *snapshots) if snapshots else []
        return {snapshot for snapshot, count in zip(snapshots, counts, strict=True) if count}

    async def released(self, limit: int) -> list[str]:
        return [id.decode() for id in await self._read("SRANDMEMBER", KEY["released"], max(limit, 0))]

    async def acknowledge_released(self, snapshots: Sequence[str]) -> None:
        if snapshots:
            await self._read("SREM", KEY["released"], *snapshots)

    async def registrations(self) -> list[Registration]:
        rows, known = await self._redis.run(scripts.REGISTRATIONS), self._registered
        self._registered = {raw: known.get(raw) or _decode_worker(raw) for raw, _, _ in rows}
        found = [
            Registration(*worker, int(beat), bool(draining))
            for raw, beat, draining in rows
            if (worker := self._registered[raw])
        ]
        return sorted(found, key=lambda registration: registration.info.id)

    async def mark_draining(self, term: Term, worker: str) -> None:
        await self._fenced(scripts.MARK_DRAINING, term, worker)

    async def block_renewals(self, term: Term, worker: str) -> None:
        await self._fenced(scripts.BLOCK_RENEWALS, term, worker)

    async def revoke(self, term: Term, worker: str, beat: int | None) -> bool:
        return bool(await self._fenced(scripts.REVOKE, term, worker, "" if beat is None else beat))


class WorkerLease:
    """A worker's right to run actors. Renew it every `period`.

    It holds for `duration` from the moment that a successful renewal was sent. Past that, the worker must
    freeze its sandboxes until a renewal succeeds. Nothing expires in Redis: the leader revokes a lease that
    it has watched stand still, so an outage of Redis revokes none.
    """

    def __init__(self, redis: Redis, info: WorkerInfo, duration: float = Policy().worker_lease) -> None:
        self.info = info
        self.duration = duration
        self.period = duration / 8
        self._redis = _Connection(redis, duration / 2)

    async def register(self) -> None:
        codec.require_known(int(await self._redis.call("GET", KEY["format"]) or 0))
        registered = _Registered(codec.FORMAT, self.duration, msgspec.Raw(msgspec.json.encode(self.info)))
        await self._redis.run(scripts.REGISTER, self.info.id, msgspec.json.encode(registered))

    async def renew(self) -> bool:
        """False if the lease was revoked, which is for good. Raises `Unavailable` if Redis is."""
        return bool(await self._redis.run(scripts.RENEW, self.info.id))
