"""One attempt to reconcile a Task: its copy of the record, how to save it, and how to wait."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

from ax_api.proto import ax_pb2 as ax
from ax_api.resources import status
from ax_api.resources.records import Change, Records, TaskRecord, task_key

T = TypeVar("T")
Test = Callable[[TaskRecord], bool]

# Most waits are shorter. To cancel a read of the record would also close its Redis connection.
_UNWATCHED_SECONDS = 0.25


class Superseded(Exception):
    """The Task changed during the attempt. That change has queued another."""


class Attempt:
    def __init__(self, record: TaskRecord, records: Records, busy: asyncio.Semaphore) -> None:
        self.record = record
        self.key = task_key(record.resource)
        self._records = records
        self._busy = busy
        self._saved = record.encode()

    async def save(self) -> None:
        """Store the status and the progress. If a user got in between, their spec and phase win."""
        if (encoded := self.record.encode()) == self._saved:
            return
        if not (
            await self._records.save_if_latest(self.record) or self._is_current(await self._edit(self._merge))
        ):
            raise Superseded
        self._saved = encoded

    async def remove(self) -> None:
        await self._edit(lambda old: None if self._is_same_task(old) else old)

    async def wait(self, work: Coroutine[Any, Any, T], despite: Test = lambda _: False) -> T:
        """Await `work`. If the Task changes meanwhile, cancel it, unless `despite` accepts the change."""
        try:
            async with self.idle(), asyncio.TaskGroup() as group:
                watching = group.create_task(self._raise_when_changed(despite))
                result = await work
                watching.cancel()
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

    async def _edit(self, change: Change[ax.Task]) -> TaskRecord | None:
        return await self._records.edit(ax.Task, self.key.atespace, self.key.name, change, announce="")

    async def _raise_when_changed(self, despite: Test) -> None:
        await asyncio.sleep(_UNWATCHED_SECONDS)
        async with aclosing(self._records.follow(ax.Task, self.key.atespace, self.key.name)) as states:
            async for stored in states:
                if not (stored and (self._is_current(stored) or despite(stored))):
                    raise Superseded

    def _is_same_task(self, stored: TaskRecord | None) -> bool:
        return stored is not None and stored.intent.uid == self.record.intent.uid

    def _is_current(self, stored: TaskRecord | None) -> bool:
        return stored is not None and stored.intent == self.record.intent

    def _merge(self, stored: TaskRecord | None) -> TaskRecord | None:
        if stored is None or not self._is_same_task(stored):
            return stored
        # Only the API writes this.
        self.record.resource.status.ClearField("pending_approval")
        if stored.resource.status.HasField("pending_approval"):
            self.record.resource.status.pending_approval.CopyFrom(stored.resource.status.pending_approval)
        if self._is_current(stored):
            return self.record
        theirs, merged = stored.resource.status, copy.deepcopy(self.record.resource.status)
        merged.phase = theirs.phase
        merged.ClearField("exit_code")
        if theirs.HasField("exit_code"):
            merged.exit_code = theirs.exit_code
        ready, their_ready = status.condition(merged, "Ready"), status.condition(theirs, "Ready")
        if ready and their_ready:
            ready.CopyFrom(their_ready)
        if (rules := status.condition(theirs, "GatewayReady")) and rules.reason == status.RULES_PENDING:
            status.await_rules(merged)
        theirs.CopyFrom(merged)
        stored.progress = self.record.progress
        return stored
