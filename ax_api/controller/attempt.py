"""One attempt to reconcile a Task: its copy of the record, how to save it, and how to wait."""

from __future__ import annotations

import asyncio
import copy
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, TypeVar

from ax_api.proto import ax_pb2 as ax
from ax_api.resources import edits, status, timers
from ax_api.resources.records import Announce, Change, Records, TaskRecord, task_key

T = TypeVar("T")
Test = Callable[[TaskRecord], bool]
Step = Callable[[], Awaitable[None]]

# Most waits are shorter. To cancel a read of the record would also close its Redis connection.
_UNWATCHED_SECONDS = 0.25


class Superseded(Exception):
    """The Task changed during the attempt, or its deadline came. Either queues another."""


class Attempt:
    def __init__(
        self,
        record: TaskRecord,
        records: Records,
        busy: asyncio.Semaphore,
        on_saved: Callable[[ax.TaskStatus, TaskRecord], None] = lambda *_: None,
    ) -> None:
        self._on_saved = on_saved
        self.record = record
        self.key = task_key(record.resource)
        self._records = records
        self._busy = busy
        self._saved = record.encode()

    async def save(self) -> None:
        """Store the status and the progress. If a user got in between, their spec and phase win."""
        if (encoded := self.record.encode()) == self._saved:
            return
        stored = (
            self.record if await self._records.save_if_latest(self.record) else await self._edit(self._merge)
        )
        self._report(stored)
        if not self._is_current(stored):
            raise Superseded
        self._saved = encoded

    async def expire(self) -> None:
        """Begin to delete the Task, unless a user has changed it meanwhile."""

        def change(old: TaskRecord | None) -> TaskRecord | None:
            return edits.terminate(old, status.TTL_EXPIRED) if old and self._is_current(old) else old

        self._report(await self._edit(change, "touched"))

    async def remove(self) -> None:
        await self._edit(lambda old: None if self._is_same_task(old) else old)

    async def wait(
        self, work: Coroutine[Any, Any, T], despite: Test = lambda _: False, meanwhile: Step | None = None
    ) -> T:
        """Await `work`. Cancel it at the deadline, or at a change that `despite` does not accept.

        `meanwhile` runs beside it, unless it is quick.
        """
        try:
            async with self.idle(), asyncio.TaskGroup() as group:
                beside = [group.create_task(self._raise_when_changed(despite))]
                beside += [group.create_task(_if_slow(meanwhile))] if meanwhile else []
                result = await work
                for each in beside:
                    each.cancel()
        except ExceptionGroup as failures:
            if (task := asyncio.current_task()) and task.cancelling():  # A group's failure hides that.
                raise asyncio.CancelledError from None
            raise failures.exceptions[0] from None
        return result

    @asynccontextmanager
    async def idle(self) -> AsyncIterator[None]:
        """Leave this attempt out of the controller's limit on active ones, during the block."""
        self._busy.release()
        try:
            yield
        finally:
            await self._busy.acquire()

    async def _edit(self, change: Change[ax.Task], announce: Announce = "") -> TaskRecord | None:
        return await self._records.edit(ax.Task, self.key.atespace, self.key.name, change, announce)

    def _report(self, stored: TaskRecord | None) -> None:
        if stored and self._is_same_task(stored):
            self._on_saved(ax.Task.FromString(self._saved[0]).status, stored)

    async def _raise_when_changed(self, despite: Test) -> None:
        await asyncio.sleep(_UNWATCHED_SECONDS)
        left = timers.deadline(self.record) - time.time()
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(None if left == timers.NEVER else left),
                aclosing(self._records.follow(ax.Task, self.key.atespace, self.key.name)) as states,
            ):
                async for stored in states:
                    if not (stored and (self._is_current(stored) or despite(stored))):
                        break
        raise Superseded

    def _is_same_task(self, stored: TaskRecord | None) -> bool:
        return stored is not None and stored.intent.uid == self.record.intent.uid

    def _is_current(self, stored: TaskRecord | None) -> bool:
        return stored is not None and stored.intent == self.record.intent

    def _merge(self, stored: TaskRecord | None) -> TaskRecord | None:
        if stored is None or not self._is_same_task(stored):
            return stored
        # Only the API writes these.
        self.record.resource.status.applied_suspend = stored.resource.status.applied_suspend
        self.record.resource.status.ClearField("pending_approval")
        if stored.resource.status.HasField("pending_approval"):
            self.record.resource.status.pending_approval.CopyFrom(stored.resource.status.pending_approval)
        if self._is_current(stored):
            return self.record
        theirs, merged = stored.resource.status, copy.deepcopy(self.record.resource.status)
        if merged.phase == status.FAILED:  # The next attempt finds the failure again, and counts it.
            merged.platform_faults = theirs.platform_faults
        merged.phase = theirs.phase
        merged.ClearField("exit_code")
        if theirs.HasField("exit_code"):
            merged.exit_code = theirs.exit_code
        merged.ClearField("finished_at")
        if theirs.HasField("finished_at"):
            merged.finished_at.CopyFrom(theirs.finished_at)
        ready, their_ready = status.condition(merged, "Ready"), status.condition(theirs, "Ready")
        if ready and their_ready:
            ready.CopyFrom(their_ready)
        if (rules := status.condition(theirs, "GatewayReady")) and rules.reason == status.RULES_PENDING:
            status.await_rules(merged)
        theirs.CopyFrom(merged)
        stored.progress = self.record.progress
        return stored


async def _if_slow(step: Step) -> None:
    await asyncio.sleep(_UNWATCHED_SECONDS)
    with suppress(Superseded):  # Whether a change ends the wait is for `despite` to say.
        await step()
