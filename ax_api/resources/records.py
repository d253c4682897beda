"""Resources in Redis.

A record is a hash that changes by compare-and-set. The same script that changes it queues the
controllers' work and tells watchers, so neither can be lost between two writes.
"""

from __future__ import annotations

import asyncio
import itertools
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence, Set
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import msgspec
from redis.asyncio import Redis

from ax_api.proto import ax_pb2 as ax
from substrate.errors import Incompatible, NotFound
from substrate.storage import keys
from substrate.storage.moment import logged_script

FORMAT = 1
EVERY_ATESPACE = "*"

BATCH = 200
_WRITTEN = 1
_GATHER_SECONDS = 0.1  # Changes that come close together are read together.

R = TypeVar("R", ax.Task, ax.Workspace, ax.Gateway, ax.Model)
# "saved" and "touched" have a controller look at the record, and "saved" also lists it first.
Announce = Literal["saved", "touched", ""]

_WRITE = """
local clock, work, whole_index = unpack(KEYS, 1, 3)
local format, by_user, channel, version = unpack(ARGV, 1, 4)
local function write(record, own_index, key, expected, body, notes)
  local found = redis.call('HGET', record, 'version') or ''
  if found == version then return 1 end
  if found ~= expected then return 0 end
  if body == '' then
    redis.call('DEL', record)
    redis.call('ZREM', own_index, key)
    redis.call('ZREM', whole_index, key)
  else
    redis.call('HSET', record, 'format', format, 'version', version, 'body', body, 'notes', notes)
    if by_user == 'saved' then
      local order = redis.call('INCR', clock)
      redis.call('ZADD', own_index, order, key)
      redis.call('ZADD', whole_index, order, key)
    end
  end
  if by_user ~= '' then redis.call('XADD', work, '*', 'key', key) end
  redis.call('PUBLISH', channel, key)
  return 1
end
local results = {}
for n = 1, #ARGV / 4 - 1 do
  results[n] = write(KEYS[2 * n + 2], KEYS[2 * n + 3], unpack(ARGV, 4 * n + 1, 4 * n + 4))
end
return results
"""


class Key(NamedTuple):
    kind: str
    atespace: str
    name: str

    @classmethod
    def of(cls, kind: type[R], atespace: str, name: str) -> Key:
        return cls(kind.__name__.lower(), atespace, name)

    @classmethod
    def parse(cls, text: bytes) -> Key:
        return cls(*text.decode().split("/", 2))

    def __str__(self) -> str:
        return "/".join(self)

    def not_found(self) -> NotFound:
        return NotFound(f'{self.kind} "{self.name}" not found in atespace "{self.atespace}"')


def task_key(task: ax.Task) -> Key:
    return Key.of(ax.Task, task.metadata.atespace, task.metadata.name)


class Approval(msgspec.Struct):
    """A request for a person's approval, and the decision."""

    id: str
    action: str
    host: str  # Set if it is a Gateway that asks.
    run: str  # Names the spec and the rerun that asked.
    requested_at: float
    attempt: int = 0  # The `files_version` that last asked.
    state: str = "Pending"
    reason: str = ""
    decided_by: str = ""
    decided_at: float = 0
    is_used: bool = False  # The program has read the decision, so asking again is a new request.


class Ancestor(NamedTuple):
    name: str
    uid: str


class Parentage(msgspec.Struct):
    """A child Task's place in its tree, and what it last learned of its parent."""

    ancestors: list[Ancestor]  # Its parent first.
    asked: str  # The fingerprint of its spec as the parent sent it.
    bounds: bytes = b""  # A `pb.Access`: its ancestors' egress rules and budgets, and its parent's Models.
    why_parent_stopped: str = ""
    is_parent_suspended: bool = False
    resumes_with_parent: bool = False
    counts_labels: bool = True  # Whether its own labels split the token totals.


class Intent(msgspec.Struct):
    """What users asked of a Task, beyond its spec. Only the API writes this."""

    uid: str = ""  # Marks its actor as ours.
    token_account: str = ""
    generation: int = 0  # Rises when the Task, or something that it names, changes.
    requested_at: int = 0  # The generation of the last suspend or resume.
    from_files: bool = False  # That resume gives up the processes' memory.
    fork_deadline: float = 0  # For a fork: when to stop waiting for its actor.
    reruns: int = 0
    timed_out: str = ""  # Why it is to end as if its own deadline had passed.
    timed_out_reason: str = ""  # In place of DeadlineExceeded.
    not_after: float = 0  # A deadline that it inherited, which counts whether or not it has started.
    approvals: list[Approval] = []
    parentage: Parentage | None = None
    descendants: dict[str, str] = {}  # Name -> its parent's name. Some may be gone.
    label_sets: list[str] = []  # In a tree's root: digests of the descendants' labels that have token totals.


class Refusal(NamedTuple):
    destination: str
    times: int
    reason: str
    rule: str  # The egress rule that would allow it, if one would.


class Progress(msgspec.Struct):
    """What has been done for a Task. Only the controller that holds its lock writes this."""

    synced: int = -1  # The generation that the actor's settings reflect.
    obeyed: int = -1  # The `requested_at` that was carried out.
    actor_id: str = ""
    boot: str = ""  # The fingerprint of the spec that the actor was started with.
    bound: dict[str, str] = {}  # Folder -> the fingerprint of the binding that filled it.
    folders: list[str] = []
    goal_tokens: dict[str, tuple[int, int]] = {}  # Prompt and completion, by the actor that used them.
    refusals: list[Refusal] = []  # While preparing.
    mcp_rules: list[str] = []  # For the servers that its Workspaces declared when it started.
    failure: tuple[str, str] | None = None  # Reason and message.
    failed_starts: int = 0
    runner_ready: bool = False
    rollbacks: int = 0
    last_error: str = ""
    cut_calls: int = 0
    cut_run: int = -1  # The run of its command in which the latest model call was cut.
    series: str = ""  # Names the spec and the rerun that the next four fields belong to.
    failures: int = 0  # The retries that it has used.
    faults: int = 0  # The attempts that were started again at no cost.
    retry_at: float = 0
    expired: str = ""  # Why its time is up.
    reruns: int = 0  # The `reruns` that was carried out.
    files_version: int = 0  # As in the actor's spec. It rises for each start on fresh files.
    is_counted: bool = False  # Whether `status.attempts` includes the present attempt.
    has_ended: bool = False  # Whether that is over for good, so that no resume can carry it on.
    failed_calls: int = 0  # Model calls, as in the actor's usage.
    collected: list[str] = []  # The `spec.outputs` that were looked for when this attempt ended.
    outputs: dict[str, str] = {}  # An output's name -> its path in `checkpoint`.
    checkpoint: str = ""


@dataclass
class Record(Generic[R]):
    resource: R
    intent: Intent = field(default_factory=Intent)
    progress: Progress = field(default_factory=Progress)
    version: str = ""

    def encode(self) -> tuple[bytes, bytes]:
        state = msgspec.json.encode((self.intent, self.progress)) if self.intent.uid else b""
        return self.resource.SerializeToString(deterministic=True), state


TaskRecord = Record[ax.Task]
Change = Callable[[Record[R] | None], Record[R] | None]  # None is no record.


class _Write(NamedTuple):
    key: Key
    expected: str  # The version that it replaces.
    body: bytes
    notes: bytes


def if_present(change: Callable[[Record[R]], Record[R]]) -> Change[R]:
    """A change that leaves a missing record missing."""
    return lambda old: old and change(old)


def require_readable(what: object, stored_format: int) -> None:
    if stored_format > FORMAT:
        raise Incompatible(f"{what} is stored in format {stored_format}; this release reads up to {FORMAT}")


class Records:
    def __init__(self, redis: Redis) -> None:
        self._redis: Any = redis
        self._script = logged_script(redis, _WRITE)
        self._followers: dict[Key, set[asyncio.Event]] = {}
        self._listeners: set[Callable[[Key | None], None]] = set()  # None: anything may have changed.

    async def get(self, kind: type[R], atespace: str, name: str) -> Record[R] | None:
        key = Key.of(kind, atespace, name)
        return _decode(kind, key, await self._redis.hgetall(keys.api_record(*key)))

    async def follow(self, kind: type[R], atespace: str, name: str) -> AsyncGenerator[Record[R] | None]:
        """The record now, and whenever it may have changed. `listen` must be running."""
        key, changed = Key.of(kind, atespace, name), asyncio.Event()
        self._followers.setdefault(key, set()).add(changed)
        try:
            while True:
                yield await self.get(kind, atespace, name)
                await changed.wait()
                changed.clear()
        finally:
            self._followers[key].discard(changed)
            if not self._followers[key]:
                del self._followers[key]

    async def follow_all(
        self, kind: type[R], atespace: str, only: Set[Key] = frozenset()
    ) -> AsyncGenerator[tuple[Key, Record[R] | None] | None]:
        """Each record now, then None, then each whenever it may have changed. `listen` must be running."""
        stale: set[Key | None] = {None}
        present: set[Key] = set()
        changed, name = asyncio.Event(), kind.__name__.lower()

        def note(key: Key | None) -> None:
            if key is None or (
                key in only if only else key.kind == name and atespace in (EVERY_ATESPACE, key.atespace)
            ):
                stale.add(key)
                changed.set()

        self._listeners.add(note)
        try:
            for round_number in itertools.count():
                noted = stale.copy()
                stale.clear()
                if None in noted:
                    noted.update(present, only or await self.names(kind, atespace))
                wanted = sorted(filter(None, noted))
                for start in range(0, len(wanted), BATCH):
                    page = wanted[start : start + BATCH]
                    for key, record in zip(page, await self._read(kind, page), strict=True):
                        (present.add if record else present.discard)(key)
                        yield key, record
                if not round_number:
                    yield None
                await changed.wait()
                await asyncio.sleep(_GATHER_SECONDS)
                changed.clear()
        finally:
            self._listeners.remove(note)

    async def listen(self) -> None:
        """Tell this process's followers of changes, over one subscription, until that fails."""
        async with self._redis.pubsub() as subscription:
            await subscription.subscribe(keys.API_CHANGES)
            while True:
                if message := await subscription.get_message(timeout=1):
                    # Anything may have changed while there was no subscription.
                    named = Key.parse(message["data"]) if message["type"] == "message" else None
                    for listener in self._listeners:
                        listener(named)
                    for key in [named] if named else self._followers:
                        for changed in self._followers.get(key, ()):
                            changed.set()

    async def edit(
        self, kind: type[R], atespace: str, name: str, change: Change[R], announce: Announce = "saved"
    ) -> Record[R] | None:
        """Replace the record by `change(record)`. A conflict calls `change` again.

        A change that changes nothing writes nothing.
        """
        key = Key.of(kind, atespace, name)
        return (await self.edit_all(kind, {key: change}, announce))[key]

    async def edit_all(
        self, kind: type[R], changes: Mapping[Key, Change[R]], announce: Announce = "saved"
    ) -> dict[Key, Record[R] | None]:
        """`edit` for many records, in two round trips unless there are conflicts."""
        edited: dict[Key, Record[R] | None] = {}
        pending = list(changes)
        while pending:
            version, writes = uuid.uuid4().hex, []
            for key, old in zip(pending, await self._read(kind, pending), strict=True):
                expected, before = (old.version, old.encode()) if old else ("", (b"", b""))
                new = edited[key] = changes[key](old)
                after: tuple[bytes, bytes] = new.encode() if new else (b"", b"")
                if after != before:
                    writes.append(_Write(key, expected, *after))
                    if new:
                        new.version = version
            results = await self._write(writes, version, announce) if writes else []
            pending = [write.key for write, result in zip(writes, results, strict=True) if result != _WRITTEN]
        return edited

    async def save_if_latest(self, record: TaskRecord) -> bool:
        """Store a controller's changes in one round trip, unless the record was written since it was read."""
        version, write = uuid.uuid4().hex, _Write(task_key(record.resource), record.version, *record.encode())
        if written := await self._write([write], version, "") == [_WRITTEN]:
            record.version = version
        return written

    async def names(self, kind: type[R], atespace: str) -> list[Key]:
        """The resources' keys, most recently saved first."""
        return [Key.parse(key) for key in await self._redis.zrevrange(_index(kind, atespace), 0, -1)]

    async def scan(self, kind: type[R], atespace: str) -> AsyncGenerator[Record[R]]:
        async with aclosing(self.existing(kind, await self.names(kind, atespace))) as records:
            async for record in records:
                yield record

    async def select(
        self,
        kind: type[R],
        atespace: str,
        labels: Mapping[str, str],
        offset: int = 0,
        limit: int = 2**31,
        names: Sequence[str] = (),
    ) -> list[R]:
        """A page of the resources that have these labels, out of those named or else of all."""
        if names:
            candidates = [Key.of(kind, atespace, name) for name in names]
        elif labels:
            candidates = await self.names(kind, atespace)
        else:
            page = await self._redis.zrevrange(_index(kind, atespace), offset, offset + limit - 1)
            candidates, offset = [Key.parse(key) for key in page], 0
        found: list[R] = []
        async with aclosing(self.existing(kind, candidates)) as records:
            async for record in records:
                if not labels or labels.items() <= dict(record.resource.metadata.labels).items():
                    found.append(record.resource)
                    if len(found) == offset + limit:
                        break
        return found[offset:]

    async def existing(self, kind: type[R], wanted: Sequence[Key]) -> AsyncGenerator[Record[R]]:
        for start in range(0, len(wanted), BATCH):
            for record in filter(None, await self._read(kind, wanted[start : start + BATCH])):
                yield record

    async def _read(self, kind: type[R], wanted: Sequence[Key]) -> list[Record[R] | None]:
        pipeline = self._redis.pipeline(transaction=False)
        for key in wanted:
            pipeline.hgetall(keys.api_record(*key))
        return [_decode(kind, *row) for row in zip(wanted, await pipeline.execute(), strict=True)]

    async def _write(self, writes: Sequence[_Write], version: str, announce: Announce) -> list[int]:
        whole_index = keys.api_index(writes[0].key.kind, EVERY_ATESPACE)
        touched = [keys.API_CLOCK, keys.API_WORK, whole_index]
        arguments: list[str | bytes | int] = [FORMAT, announce, keys.API_CHANGES, version]
        for key, expected, body, notes in writes:
            touched += keys.api_record(*key), keys.api_index(key.kind, key.atespace)
            arguments += str(key), expected, body, notes
        results: list[int] = await self._script(touched, arguments)
        return results


def _index(kind: type[R], atespace: str) -> str:
    return keys.api_index(kind.__name__.lower(), atespace)


def _decode(kind: type[R], key: Key, fields: Mapping[bytes, bytes]) -> Record[R] | None:
    if not fields:
        return None
    require_readable(key, int(fields[b"format"]))
    record = Record(kind.FromString(fields[b"body"]), version=fields[b"version"].decode())
    if fields[b"notes"]:
        record.intent, record.progress = msgspec.json.decode(fields[b"notes"], type=tuple[Intent, Progress])
    return record
