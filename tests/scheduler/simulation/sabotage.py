"""Deliberate bugs, to show that the simulation would notice them."""

from unittest import mock

from scheduler import Reason
from scheduler.fleet import Saved
from scheduler.leader.directory import Directory
from scheduler.leader.stays import Stays
from tests.scheduler.fakes.records import MemoryRecords


def no_epoch_check():
    """News of any stay is taken for news of the present one."""

    def stay_of(self, activation):
        entry = self.entries.get(activation.actor)
        return entry and entry.stay

    return mock.patch.object(Directory, "stay_of", stay_of)


def no_leader_fence():
    return mock.patch.object(MemoryRecords, "fence", lambda self, term: None)


def pointer_before_data():
    write = Stays._write_snapshot

    async def write_later(self, stay, snapshot, reason):
        self._lead.spawn(write(self, stay, snapshot, reason))
        return Saved(True, frozenset(), False, 0, 0, 0)

    return mock.patch.object(Stays, "_write_snapshot", write_later)


def release_before_commit():
    write = Stays._write_snapshot

    async def write_and_release(self, stay, snapshot, reason):
        saved = await write(self, stay, snapshot, reason)
        if reason is not Reason.CHECKPOINT:
            await self._link.release(stay.worker, stay.activation, committed=True)
        return saved

    return mock.patch.object(Stays, "_write_snapshot", write_and_release)


SABOTAGE = {
    bug.__name__: bug for bug in (no_epoch_check, no_leader_fence, pointer_before_data, release_before_commit)
}
