"""Saves a resident actor and commits its snapshot. The caller holds the actor's lock.

The commit point is the write of `lifecycle.Commit` (or `CommitFiles`) to Redis. Before it the actor has its
old snapshot, and after it the whole new one. A checkpoint's actor runs during the upload, so it may
already be ahead of the snapshot at the commit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from scheduler import lifecycle
from scheduler.errors import NotFound, RamNotSaved, SuspendFailed
from scheduler.fleet import Busy, Failed, Gone, Reason, Saved, Unreachable, Unsaveable
from scheduler.leader.activations import Activations, require_present
from scheduler.leader.actor_table import ActorTable
from scheduler.leader.leadership import Leadership
from scheduler.leader.state import Activation
from scheduler.leader.worker_calls import WorkerCalls
from scheduler.views import Event

Then = Callable[[Saved], Sequence[lifecycle.Step]]  # Further steps, written along with the commit.


class Declined(SuspendFailed):
    """The worker refused to save the actor, because it is working."""


@dataclass(eq=False)
class Saver:
    _lead: Leadership
    _actors: ActorTable
    _calls: WorkerCalls
    _activations: Activations

    async def save(
        self,
        activation: Activation,
        reason: Reason,
        why: str,
        then: Then = lambda saved: (),
        *,
        files_suffice: bool = False,
    ) -> None:
        """Save and commit. After a checkpoint the actor runs on; any other reason frees its memory.

        If the RAM cannot be saved, the files are stored alone. Unless `files_suffice`, it then still fails.
        """
        park = reason is not Reason.CHECKPOINT
        try:
            await self._save_and_commit(activation, reason, why, then, park)
        except RamNotSaved as error:
            if files_suffice and error.has_files and activation.open:
                await self._save_and_commit(activation, Reason.FILES, why, then, park)
                return
            if error.has_files and activation.open:
                with suppress(SuspendFailed):
                    await self._save_files(activation)
                    error.args = (f"{error}. Its files are stored",)
            raise

    async def _save_files(self, activation: Activation) -> None:
        entry, snapshot = activation.entry, self._lead.new_id()
        await self._actors.apply(entry, lifecycle.BeginSave(activation.epoch, snapshot, park=False))
        require_present(entry)
        saved = await self._write_snapshot(activation, snapshot, Reason.FILES)
        await self._actors.apply(entry, lifecycle.CommitFiles(activation.epoch, saved))
        require_present(entry)
        await self._activations.proceed(activation, committed=True)
        await self._activations.reopen(activation)

    async def _save_and_commit(
        self, activation: Activation, reason: Reason, why: str, then: Then, park: bool
    ) -> None:
        """Write a snapshot and commit it.

        The id is referenced before any data is written, and becomes the actor's only once all of it is
        durable. The sandbox is released only after that commit.
        """
        entry, began = activation.entry, self._lead.now()
        if park:
            activation.leave()
        snapshot = self._lead.new_id()
        await self._actors.apply(entry, lifecycle.BeginSave(activation.epoch, snapshot, park))
        require_present(entry)
        saved = await self._write_snapshot(activation, snapshot, reason)
        # The larger figure keeps an actor that was evicted for memory from coming straight back.
        saved = replace(saved, memory=max(saved.memory, activation.memory))
        try:
            await self._actors.apply(entry, lifecycle.Commit(activation.epoch, saved), *then(saved))
        except NotFound as error:
            await self._activations.reconcile(activation, str(error))
            raise
        require_present(entry)
        activation.save_failures, activation.unsaved_since = 0, began
        activation.changed()
        kind = "suspended" if park else "checkpointed"
        self._lead.emit(Event(kind, entry.actor, why, self._lead.now() - began))
        if park:
            await self._activations.release(activation, committed=True)
        else:
            await self._activations.proceed(activation, committed=True)
            await self._activations.reopen(activation)

    async def _write_snapshot(self, activation: Activation, snapshot: str, reason: Reason) -> Saved:
        entry = activation.entry
        try:
            return await self._calls.save(activation, snapshot, reason)
        except Busy as error:
            await self._actors.apply(entry, lifecycle.AbortSave(activation.epoch))
            await self._activations.reopen(activation)
            raise Declined(f"{entry.actor} is busy and still running: {error}") from error
        except (Failed, Gone, Unreachable) as error:
            cause = str(error) or "its sandbox is gone"
            if isinstance(error, Failed):
                abort = lifecycle.AbortSave(activation.epoch, cause, isinstance(error, Unsaveable))
                await self._actors.apply(entry, abort)
                await self._activations.reopen(activation)
            elif isinstance(error, Gone):
                cause = activation.crash = activation.crash or cause  # A worker tells us why only once.
                await self._activations.reopen(activation)
            else:
                await self._activations.reconcile(activation, cause)
            require_present(entry)
            self._lead.emit(Event("suspend-failed", entry.actor, cause))
            fate = "it is still running" if activation.open else "it is back at its last snapshot"
            message = f"{entry.actor} could not be saved, and {fate}: {cause}"
            if isinstance(error, Unsaveable):
                raise RamNotSaved(message, error.has_files) from error
            raise SuspendFailed(message, cause) from error
