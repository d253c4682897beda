"""A controller: takes work from the queue, and turns actors' events into work. Any number can run."""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

import grpc
from redis.exceptions import RedisError

from ax_api.controller import observation
from ax_api.controller.attempt import Attempt, Superseded
from ax_api.controller.dependencies import edit_dependents
from ax_api.controller.hooks import Hook
from ax_api.controller.lookups import Lookups
from ax_api.controller.reconcile import Blocked, Reconciler, Requeue
from ax_api.proto import ax_pb2 as ax
from ax_api.resources import edits, timers
from ax_api.resources.control import ROLE_LABEL
from ax_api.resources.queue import LEASE_SECONDS, WorkQueue
from ax_api.resources.records import EVERY_ATESPACE, Key, Records, TaskRecord, task_key
from ax_api.workspaces.cache import PREPARED, PreparedCache
from ax_api.workspaces.seeding import WorkspaceSeeder
from substrate.control.api.extension import Context
from substrate.errors import Error
from substrate.proto import control_pb2 as pb

log = logging.getLogger(__name__)

MAX_ACTIVE_ATTEMPTS = 16
TICK_SECONDS = 0.2

# The first and the longest delay before another attempt.
_DONE, _LOCKED, _WAITING, _FAILING = (0.0, 0.0), (0.05, 0.5), (0.2, 5.0), (0.5, 15.0)
_OUTAGES = (Error, RedisError, OSError, grpc.RpcError)
_IDLE_EVENTS = ("created", "frozen")
# A failed attempt causes these itself, so they must not cut its back-off short.
_FAILURE_EVENTS = ("wake-failed", "suspend-failed")
_MAX_ENTRIES = _REMEMBERED_TASKS = 1000


class Controller:
    def __init__(self, context: Context, records: Records, hooks: Sequence[Hook] = ()) -> None:
        self._hooks = hooks
        self._control = context.control
        self._records = records
        self._queue = WorkQueue(context.redis)
        self._cache = PreparedCache(context.redis, context.control, self._queue)
        self._seeder = WorkspaceSeeder(context.control, self._cache, context.home)
        self._lookups = Lookups(records, context.control)
        self._admitting = asyncio.Lock()
        self._busy = asyncio.Semaphore(MAX_ACTIVE_ATTEMPTS)
        self._entries: dict[Key, list[bytes]] = {}  # For each key in progress, those still to be served.
        self._timers: dict[Key, float] = {}  # And the seconds after which its attempt wants another.
        self._news: dict[Key, set[int]] = {}  # And the digests of its actor, from events.
        self._observed: OrderedDict[Key, int] = OrderedDict()  # The digest that its status shows, if recent.

    async def run(self) -> None:
        await _retry(self._queue.renew)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(_retry(self._records.listen))
                group.create_task(_repeat(self._queue.renew, LEASE_SECONDS / 8))
                group.create_task(_repeat(self._queue.release_due, TICK_SECONDS))
                group.create_task(_repeat(lambda: self._follow_actors(group), TICK_SECONDS))
                group.create_task(_retry(lambda: self._consume(group)))
        finally:
            await self._seeder.close()
            await self._lookups.close()
            with suppress(*_OUTAGES):
                await asyncio.wait_for(self._queue.leave(), 1)

    async def _follow_actors(self, group: asyncio.TaskGroup) -> None:
        ours = pb.ListRequest(atespace=EVERY_ATESPACE, labels={ROLE_LABEL: "task"})
        async for event in self._control.WatchActors(ours):
            key = Key.of(ax.Task, event.actor.atespace, event.actor.name)
            if event.kind == "watching":  # Anything may have happened while nobody watched.
                await self._review_all()
            elif event.kind in _FAILURE_EVENTS:
                await self._queue.add_unless_backing_off(key, _FAILING[1])
            elif event.kind == "deleted":
                await self._queue.add([key])
            elif event.kind not in _IDLE_EVENTS:
                # These need not be stored in the queue, since each watch begins with a look at every Task.
                self._news.setdefault(key, set()).add(observation.digest(event.actor))
                self._begin(key, group)

    async def _review_all(self) -> None:
        """Queue each Task that may still run. A controller may also have died before it set a timer."""
        unfinished, removals = [], {}
        async for record in self._records.scan(ax.Task, EVERY_ATESPACE):
            if not record.resource.status.HasField("exit_code"):
                unfinished.append(task_key(record.resource))
            elif (removal := timers.removal(record)) != timers.NEVER:
                removals[task_key(record.resource)] = removal
        await self._queue.add(unfinished)
        await self._queue.add_missing_timers(removals)

    async def _consume(self, group: asyncio.TaskGroup) -> None:
        # After an outage, the reply that was lost may have held entries.
        for round_number in itertools.count():
            for entry, key in await self._queue.take(unfinished=round_number == 0):
                self._begin(key, group).append(entry)

    def _begin(self, key: Key, group: asyncio.TaskGroup) -> list[bytes]:
        """See that `key` is being served. Returns its queue entries that are still to be."""
        if key not in self._entries:
            self._entries[key] = []
            group.create_task(self._serve(key))
        return self._entries[key]

    def _has_news(self, key: Key) -> bool:
        """Whether an event has shown the actor other than as the Task's last attempt left it."""
        return bool(self._news.pop(key, set()) - {self._observed.get(key)})

    async def _serve(self, key: Key) -> None:
        """Reconcile `key` until it has no queue entries or news. One attempt covers all that preceded it."""
        waiting = self._entries[key]
        while waiting or self._has_news(key):
            # One new attempt at a time waits for a permit, so those that have begun are finished first.
            async with self._admitting:
                await self._busy.acquire()
            try:
                entries = waiting[:_MAX_ENTRIES]
                del waiting[:_MAX_ENTRIES]
                self._news.pop(key, None)
                self._observed.pop(key, None)
                delays = await self._reconcile(key)
                await _retry(partial(self._queue.finish, key, entries, delays, self._timers.pop(key, None)))
            finally:
                self._busy.release()
        del self._entries[key]

    async def _reconcile(self, key: Key) -> tuple[float, float]:
        about = {"actor": f"{key.atespace}/{key.name}", "operation": f"reconcile {key.kind}"}
        try:
            if not await self._queue.lock(key):
                return _LOCKED
            await self._handle(key)
        except Requeue:
            return _WAITING
        except (Superseded, Blocked):
            pass
        except _OUTAGES as error:
            log.warning("%s will be tried again: %s", key, error, extra=about)
            return _FAILING
        except Exception:
            log.exception("%s will be tried again", key, extra=about)
            return _FAILING
        return _DONE

    async def _handle(self, key: Key) -> None:
        if key.kind == PREPARED:
            await self._cache.sweep(key)
        elif key.kind != "task":
            await edit_dependents(self._records, key, edits.touch)
            if key.kind == "workspace" and not await self._records.get(ax.Workspace, key.atespace, key.name):
                await self._cache.drop_workspace(key.atespace, key.name)
        elif record := await self._records.get(ax.Task, key.atespace, key.name):
            attempt = Attempt(record, self._records, self._busy, self._on_saved)
            try:
                actor = await Reconciler(
                    attempt, self._lookups, self._control, self._seeder, self._hooks
                ).run()
            except (Superseded, Blocked):
                self._set_timer(key, record)
                raise
            self._set_timer(key, record)
            if actor:
                self._observed[key] = observation.digest(actor)
                if len(self._observed) > _REMEMBERED_TASKS:
                    self._observed.popitem(last=False)

    def _set_timer(self, key: Key, record: TaskRecord) -> None:
        """Not after a failed attempt: a timer in the past would cut its back-off short."""
        self._timers[key] = max(timers.earliest(record) - time.time(), 0)

    def _on_saved(self, before: ax.TaskStatus, record: TaskRecord) -> None:
        for hook in self._hooks:
            hook.saved(before, record)


async def _retry(step: Callable[[], Awaitable[None]]) -> None:
    """Run `step` again after each outage, until it succeeds."""
    for failures in itertools.count():
        try:
            return await step()
        except _OUTAGES as error:
            if failures % 60 == 0:
                log.warning("the AX controller is waiting out a failure: %s", error)
            await asyncio.sleep(0.5)
    return None


async def _repeat(step: Callable[[], Awaitable[None]], pause: float) -> None:
    while True:
        await _retry(step)
        await asyncio.sleep(pause)
