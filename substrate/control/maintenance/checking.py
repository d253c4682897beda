"""Checks what actors, templates, named images and backups need of the store, and says who is affected."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field

from redis.asyncio import Redis

from scheduler import Scheduler
from snapshot import Collector, Corrupt, Repository, check
from substrate.control.actors.actors import pages
from substrate.control.actors.templates import ActorFactory
from substrate.control.maintenance.collecting import Collection
from substrate.proto import control_pb2 as pb
from substrate.storage import lost_writes
from substrate.storage.backups.pins import Backups
from substrate.storage.image_catalog import ImageCatalog
from substrate.storage.runsc_builds import StoredBuilds

REMEMBERED = 100_000  # Snapshots. Past that, one that is shared may be checked and counted again.


@dataclass
class Check:
    """One run of the check. `summary` is complete once `run` has ended."""

    scheduler: Scheduler
    repository: Repository
    redis: Redis
    factory: ActorFactory
    backups: Backups
    collection: Collection
    catalog: ImageCatalog
    read_data: bool
    summary: pb.CheckSummary = field(default_factory=pb.CheckSummary)
    _intact: set[str] = field(default_factory=set)
    _seen: set[str] = field(default_factory=set)
    _intact_layers: set[str] = field(default_factory=set)
    _images: dict[str, Corrupt | None] = field(default_factory=dict)

    async def run(self) -> AsyncIterator[pb.Damage]:
        async for found in self._steps():
            for damage in found:
                yield damage
        self.summary.images = len(self._images)
        # The catalog is marked only once a collection has looked.
        marked = (await self.repository.catalog.state()).outdated
        self.summary.outdated = marked or await Collector(self.repository).is_newer_than_records()

    async def _steps(self) -> AsyncIterator[list[pb.Damage]]:
        if lost := await lost_writes.reason(self.redis):
            yield [pb.Damage(problem=lost, affects="the records")]
        async for actors in pages(self.scheduler, None, {}):
            self.summary.actors += len(actors)
            users = defaultdict(list)
            for actor in actors:
                for snapshot in {*actor.references()} - {actor.pending}:
                    users[snapshot].append(f"actor {actor}")
                yield await self._images_of(pb.ActorSpec.FromString(actor.spec), f"actor {actor}")
            yield await self._snapshots(users)
        for template in await self.factory.list_templates(None):
            yield await self._images_of(template.spec, f"template {template.atespace}/{template.name}")
        for atespace, name, named in await self.catalog.names.list(None):
            yield await self._images_of(pb.ActorSpec(image_digest=named.digest), f"image {atespace}/{name}")
        yield await self._pins()
        for backup in await self.backups.list():
            async for snapshots in self.backups.snapshots(backup.name):
                found = await self._snapshots({each: [f"backup {backup.name}"] for each in snapshots})
                # A backup also names saves that were under way, and may have failed.
                yield [damage for damage in found if damage.object]
        for build, fault in (await StoredBuilds(self.redis, self.repository).check(self.read_data)).items():
            yield [pb.Damage(object=fault.object, problem=fault.problem, affects=f"runsc build {build}")]

    async def _pins(self) -> list[pb.Damage]:
        goldens, users = await self.factory.golden_holders(), defaultdict(list)
        for holder, snapshot in (await self.scheduler.pins()).items():
            users[snapshot].append(f"template {goldens[holder]}" if holder in goldens else f"pin {holder}")
        return await self._snapshots(users)

    async def _snapshots(self, users: Mapping[str, list[str]]) -> list[pb.Damage]:
        if len(self._seen) > REMEMBERED:
            self._seen, self._intact = set(), set()
        unknown = [snapshot for snapshot in users if snapshot not in self._intact]
        found = await check(self.repository, unknown, read_data=self.read_data)
        damaged = {damage.snapshot for damage in found}
        self.summary.snapshots += len(set(unknown) - self._seen)
        self._seen.update(unknown)
        self._intact.update(set(unknown) - damaged)
        wanted = await self.collection.referenced(list(damaged))  # The others were replaced meanwhile.
        return [
            pb.Damage(object=damage.object, problem=damage.problem, affects=user)
            for damage in found
            if damage.snapshot in wanted
            for user in users[damage.snapshot]
        ]

    async def _images_of(self, spec: pb.ActorSpec, user: str) -> list[pb.Damage]:
        digests = {spec.image_digest, spec.runtime_digest} - {""}
        for digest in digests - self._images.keys():
            try:
                await self.catalog.images.check(digest, self.read_data, self._intact_layers)
                self._images[digest] = None
            except Corrupt as error:
                self._images[digest] = error
        faults = filter(None, (self._images[digest] for digest in digests))
        return [pb.Damage(object=fault.object, problem=fault.problem, affects=user) for fault in faults]
