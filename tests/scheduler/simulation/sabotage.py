"""Deliberate bugs, to show that the simulation would notice them."""

import asyncio
import contextlib
from unittest import mock

from scheduler import Reason
from scheduler.fleet import Saved
from scheduler.leader.actor_table import ActorTable
from scheduler.leader.snapshot_commit import Saver
from scheduler.leader.state import Entry
from scheduler.placement.room import Room
from substrate.control.peers.hub import PeerHub
from substrate.control.peers.leader_link import LeaderLink
from substrate.proxy.outbound.ledger import Ledger
from substrate.worker import lifecycle
from substrate.worker.multiplexer import Multiplexer
from substrate.worker.sandbox.admission import Admission
from substrate.worker.unsaved_work import UnsavedWork
from tests.scheduler.fakes.records import MemoryRecords


def no_epoch_check():
    """News of any activation is taken for news of the present one."""

    def activation_of(self, activation_id):
        entry = self.entries.get(activation_id.actor)
        return entry and entry.activation

    return mock.patch.object(ActorTable, "activation_of", activation_of)


def no_leader_fence():
    def fence(self, term):
        if term.token != self.term.token:
            self.batch = (0, [])  # Or the old leader's write might pass for a repeat of the new one's.

    return mock.patch.object(MemoryRecords, "fence", fence)


def pointer_before_data():
    write = Saver._write_snapshot

    async def write_later(self, activation, snapshot, reason):
        self._lead.spawn(write(self, activation, snapshot, reason))
        return Saved(True, frozenset(), False, 0, 0, 0)

    return mock.patch.object(Saver, "_write_snapshot", write_later)


def release_before_commit():
    write = Saver._write_snapshot

    async def write_and_release(self, activation, snapshot, reason):
        saved = await write(self, activation, snapshot, reason)
        if reason is not Reason.CHECKPOINT:
            await self._calls.release(activation.worker, activation.activation_id, committed=True)
        return saved

    return mock.patch.object(Saver, "_write_snapshot", write_and_release)


def worker_adopts_uncommitted_snapshot():
    """The worker's table takes every snapshot for committed, so a later save may wrongly find no change."""
    key = lifecycle.Phase.SAVED, lifecycle.Proceed
    proceed = lifecycle.RULES[key]
    return mock.patch.dict(lifecycle.RULES, {key: lambda state, _: proceed(state, lifecycle.Proceed(True))})


def no_fence():
    """A worker whose lease has run out lets its actors run on."""
    ignored = {key: lambda state, _: (state, ()) for key in lifecycle.RULES if key[1] is lifecycle.Fence}
    return mock.patch.dict(lifecycle.RULES, ignored)


def uncounted_change():
    """The leader's running sums are not told of an operation on an actor, or of a write to its record."""
    return mock.patch.object(Entry, "changed", lambda self: None)


@contextlib.contextmanager
def unpaced():
    """Saves and wakes start when they fall due, and a job that has waited 1 s for a permit goes without."""

    @contextlib.asynccontextmanager
    async def impatient(self, *job):
        async with contextlib.AsyncExitStack() as held:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await held.enter_async_context(permit(self, *job))
            yield

    def all_that_are_due(self, now):
        due = [key for key in self._unrequested() if now >= self._dirty[key].since + self.interval]
        self._due = len(due)

    permit = Admission.permit
    with (
        mock.patch.object(Admission, "permit", impatient),
        mock.patch.object(UnsavedWork, "_has_room", lambda *_: True),
        mock.patch.object(UnsavedWork, "review", all_that_are_due),
        mock.patch.object(UnsavedWork, "_room", lambda *_, **__: 10_000),
        mock.patch.object(Room, "starts", lambda *_, **__: 10_000),
    ):
        yield


def never_cut_off():
    """A proxy that hears nothing from the leader goes on trusting its tokens and records."""
    return mock.patch.object(LeaderLink, "is_cut_off", False)


def unconfirmed_edits():
    """A revocation or an edit returns before the proxies have it."""
    return mock.patch.object(PeerHub, "sync", mock.AsyncMock())


def forgotten_reservations():
    """A new leader knows nothing of the model calls that are under way."""

    async def take_over(self):
        await self._store.take_over()

    return mock.patch.object(Ledger, "take_over", take_over)


def unsaved_streams():
    """A snapshot does not say which proxy holds which connection."""
    return mock.patch.object(Multiplexer, "state", lambda _: None)


PROXY_SABOTAGE = {
    bug.__name__: bug for bug in (never_cut_off, unconfirmed_edits, forgotten_reservations, unsaved_streams)
}
LOAD_SABOTAGE = {unpaced.__name__: unpaced}
SABOTAGE = {
    bug.__name__: bug
    for bug in (
        no_epoch_check,
        no_fence,
        no_leader_fence,
        uncounted_change,
        pointer_before_data,
        release_before_commit,
        worker_adopts_uncommitted_snapshot,
    )
}
