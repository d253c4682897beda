"""The methods for garbage collection, checks of the store, and backups."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from snapshot import CollectReport
from substrate.control.api.methods.base import Context, Methods
from substrate.control.maintenance import checking
from substrate.control.maintenance.collecting import Collection
from substrate.control.maintenance.image_collection import ImageCollection
from substrate.control.maintenance.recovery import Recovery
from substrate.control.workers.links import WorkerLinks
from substrate.model.specs import check_seconds
from substrate.proto import control_pb2 as pb
from substrate.storage.backups.pins import Backups
from substrate.traces.retention import Retention

CHUNK_BYTES = 1 << 20


@dataclass
class StoreMethods(Methods):
    collection: Collection
    image_collection: ImageCollection
    backups: Backups
    links: WorkerLinks
    new_check: Callable[[bool], checking.Check]  # Takes `read_data`.
    traces: Retention
    recovery: Recovery

    async def Collect(self, request: pb.CollectRequest, context: Context) -> pb.Collected:
        self.require_administrator(context)
        grace = check_seconds(request.grace, "grace") or 0
        if request.adopt:
            await self.recovery.accept()
        report = await self.collection.collect(thorough=True, grace=grace, adopt=request.adopt)
        shown = _shown(report)
        if not report.refused:
            shown.deleted_trace_segments = await asyncio.shield(self.traces.collect())
            shown.image_bytes = await asyncio.shield(self.image_collection.collect(grace))
            await self.image_collection.catalog.images.evict()
        await self.links.prune_caches()
        return shown

    async def Check(self, request: pb.CheckRequest, context: Context) -> AsyncIterator[pb.CheckResult]:
        self.require_administrator(context)
        check = self.new_check(request.read_data)
        async for damage in check.run():
            yield pb.CheckResult(damage=damage)
        async for damage in self.traces.check(request.read_data):
            yield pb.CheckResult(damage=damage)
        yield pb.CheckResult(summary=check.summary)

    async def CreateBackup(self, request: pb.Empty, context: Context) -> AsyncIterator[pb.BackupPiece]:
        self.require_administrator(context)
        async with self.backups.spooled() as (backup, file):
            yield pb.BackupPiece(backup=backup)
            while data := await asyncio.to_thread(file.read, CHUNK_BYTES):
                yield pb.BackupPiece(data=data)

    async def ListBackups(self, request: pb.Empty, context: Context) -> pb.BackupList:
        self.require_administrator(context)
        return pb.BackupList(backups=await self.backups.list())

    async def DropBackup(self, request: pb.Backup, context: Context) -> pb.Collected:
        self.require_administrator(context)
        await self.backups.drop(request.name)
        return _shown(await asyncio.shield(self.collection.collect(thorough=True)))


def _shown(report: CollectReport) -> pb.Collected:
    return pb.Collected(
        deleted_packs=report.deleted_packs, repacked_packs=report.repacked_packs, refused=report.refused or ""
    )
