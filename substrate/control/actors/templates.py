"""Stores templates, completes specs, and creates actors with or without a template."""

from __future__ import annotations

import time
from collections.abc import Mapping
from secrets import token_hex

import msgspec
from redis.asyncio import Redis

from scheduler import Actor, NewActor, Scheduler
from substrate.errors import AlreadyExists, InvalidArgument, NotFound, SuspendFailed
from substrate.images.inheritance import inherit
from substrate.model import actor_status, specs
from substrate.model import annotations as user_annotations
from substrate.model.names import check_labels, check_name
from substrate.proto import control_pb2 as pb
from substrate.storage.image_catalog import ImageCatalog
from substrate.storage.secrets import Secrets
from substrate.storage.table import Table

HOLDER_PREFIX = "template:"
GOLDEN_TTL = 3600  # Removes the actor behind a golden snapshot if the server dies while taking it.


class Golden(msgspec.Struct):
    holder: str
    snapshot: str
    needs: frozenset[str]
    needs_timer_wakes: bool = msgspec.field(name="needs_turns")  # As it is stored.
    secrets: bytes = b""  # The fingerprint of the secrets in its RAM.
    saved: bool = False  # It is of a prepared actor, so no boot gives the same state.
    held_bytes: int = 0


class StoredTemplate(msgspec.Struct):
    asked: bytes  # The Template as it was sent.
    spec: bytes
    created_at: float
    golden: Golden | None = None


def make_up_name(stem: str) -> str:
    return f"{stem[:50].rstrip('-')}-{token_hex(5)}"


class ActorFactory:
    def __init__(
        self, redis: Redis, scheduler: Scheduler, images: ImageCatalog, secrets: Secrets, default_image: str
    ) -> None:
        self._secrets = secrets
        self._creating = 0
        self._table = Table(redis, "template", StoredTemplate)
        self._scheduler, self._images, self._default_image = scheduler, images, default_image

    async def create_actor(self, atespace: str, request: pb.CreateActorRequest) -> Actor:
        name = check_name(request.name or make_up_name(request.template or "actor"))
        spec, labels, ttl, golden = request.spec, dict(request.labels), request.ttl, None
        annotations = dict(request.annotations)
        own_image = bool(spec.image or spec.image_digest)
        if request.template:
            stored = await self._table.get(atespace, check_name(request.template, "template"))
            template = _shown(stored)
            spec = specs.overlay(_as_asked(stored) if own_image else template.spec, spec)
            labels, ttl = dict(template.labels) | labels, ttl or template.ttl
            annotations = dict(template.annotations) | annotations
        await self.complete(atespace, spec)
        if own_image:
            await self.inherit_from_image(spec, command=bool(request.template))
        if request.template and stored.golden and stored.golden.saved:
            _require_same_boot(template, spec)
            golden = stored.golden
        elif request.template and stored.golden and specs.boots_alike(template.spec, spec):
            current = stored.golden.secrets == await self._secrets.fingerprint(atespace, spec.secret_env)
            golden = stored.golden if current else None
        new = msgspec.structs.replace(
            new_actor(atespace, name, spec, labels, ttl, golden),
            annotations=user_annotations.to_store(annotations, {}),
            suspend_at_expiry=request.suspend_at_expiry,
        )
        return await self._scheduler.create(new)

    async def complete(self, atespace: str, spec: pb.ActorSpec, has_seeds: tuple[str, ...] = ()) -> None:
        """Check the spec and name its images by digest. The seeds in `has_seeds` are not checked."""
        specs.normalize(spec)
        for path, seed in spec.seeds.items():
            if seed.id in has_seeds:
                continue
            source = await self._scheduler.get(atespace, seed.actor.name)
            if all(kept.snapshot != seed.id for kept in source.checkpoints):
                raise NotFound(f"{seed.id!r} is not a checkpoint of {source}")
            if path not in specs.layer_paths(pb.ActorSpec.FromString(source.spec)):
                raise InvalidArgument(f"{source} does not keep the folder {path}")
        if spec.image_digest:
            await self._images.require(atespace, spec.image_digest)
        else:
            spec.image_digest = await self._images.resolve(atespace, spec.image)
        if not spec.runtime_digest or not await self._images.images.has(spec.runtime_digest):
            spec.runtime_digest = self._default_image

    async def inherit_from_image(self, spec: pb.ActorSpec, *, command: bool = False) -> None:
        """Give a complete spec the image's WORKDIR, and with `command` or for a job, its command.

        They are written into the spec once, so that a stored actor never starts differently than it did.
        """
        if spec.image_digest != self._default_image:
            inherit(spec, await self._images.images.get(spec.image_digest), command=command or spec.job)

    async def create_template(self, template: pb.Template) -> pb.Template:
        atespace, name = template.atespace, check_name(template.name)
        check_labels(template.labels)
        user_annotations.check(template.annotations)
        specs.check_seconds(template.ttl, "ttl")
        if template.spec.seeds:
            raise InvalidArgument("a template cannot have seeds")
        asked = template.SerializeToString(deterministic=True)
        if not (stored := await self._table.find(atespace, name)):
            await self.complete(atespace, template.spec)
            await self.inherit_from_image(template.spec, command=True)
            self._creating += 1
            try:
                golden = await self._take_golden(template) if template.golden else None
                stored = StoredTemplate(asked, template.spec.SerializeToString(), time.time(), golden)
                added = await self._table.add(atespace, name, stored)
            finally:
                self._creating -= 1
            if not added:
                await self._drop_golden(stored)
                stored = await self._table.get(atespace, name)
        if pb.Template.FromString(stored.asked) != pb.Template.FromString(asked):
            raise AlreadyExists(f'a different template "{name}" already exists in atespace "{atespace}"')
        return _shown(stored)

    async def save_template(self, actor: Actor, request: pb.SaveTemplateRequest) -> pb.Template:
        """Make a golden template of the actor as it is now. The actor runs on."""
        atespace, name = actor.atespace, check_name(request.name)
        template = pb.Template(atespace=atespace, name=name, golden=True, labels=check_labels(request.labels))
        template.ttl = specs.check_seconds(request.ttl, "ttl") or 0
        template.annotations.update(user_annotations.check(request.annotations))
        if actor.kind == specs.PYTHON or actor.pins:
            what = "starts from a Workspace's files" if actor.pins else "is a Python object"
            raise InvalidArgument(f"actor {actor} {what}, so it cannot be a template: fork it")
        taken = AlreadyExists(f'template "{name}" already exists in atespace "{atespace}"')
        if not request.replace and await self._table.find(atespace, name):
            raise taken
        await self._scheduler.checkpoint(actor.id, keep=False)
        actor = await self._scheduler.get_by_id(actor.id)
        actor_status.require_seen(
            actor, request.actor.rollbacks if request.actor.HasField("rollbacks") else None
        )
        if actor.boot:
            raise SuspendFailed(f"actor {actor} has only its files stored, and not its processes: resume it")
        template.spec.ParseFromString(actor.spec)
        await self._images.require(atespace, template.spec.image_digest)  # The actor may go meanwhile.
        self._creating += 1
        try:
            golden = await self._pin(actor, saved=True)
            stored = StoredTemplate(template.SerializeToString(), actor.spec, time.time(), golden)
            if request.replace and (earlier := await self._table.find(atespace, name)):
                await self._table.put(atespace, name, stored)
                await self._drop_golden(earlier)
            elif not await self._table.add(atespace, name, stored):
                await self._drop_golden(stored)
                raise taken
        finally:
            self._creating -= 1
        return _shown(stored)

    async def get_template(self, atespace: str, name: str) -> pb.Template:
        return _shown(await self._table.get(atespace, name))

    async def list_templates(self, atespace: str | None) -> list[pb.Template]:
        return [_shown(stored) for _, _, stored in await self._table.list(atespace)]

    async def stored_bytes(self, atespace: str) -> int:
        """The size of the atespace's golden snapshots and images."""
        rows = await self._table.list(atespace)
        goldens = sum(stored.golden.held_bytes for _, _, stored in rows if stored.golden)
        return goldens + await self._images.stored_bytes(atespace)

    async def golden_holders(self) -> dict[str, str]:
        """`atespace/name` of each golden template, by the holder of its pin."""
        rows = await self._table.list(None)
        return {
            stored.golden.holder: f"{atespace}/{name}" for atespace, name, stored in rows if stored.golden
        }

    async def release_stray_goldens(self) -> None:
        """Unpin golden snapshots that have no template, as after a crash between the two writes."""
        pinned = {holder for holder in await self._scheduler.pins() if holder.startswith(HOLDER_PREFIX)}
        if pinned and not self._creating:
            for holder in pinned - (await self.golden_holders()).keys():
                await self._scheduler.unpin(holder)

    async def delete_template(self, atespace: str, name: str) -> None:
        stored = await self._table.get(atespace, name)
        await self._table.remove(atespace, name)
        await self._drop_golden(stored)

    async def _take_golden(self, template: pb.Template) -> Golden:
        name = make_up_name(f"golden-{template.name}")
        secrets = await self._secrets.fingerprint(template.atespace, template.spec.secret_env)
        actor = await self._scheduler.create(
            new_actor(template.atespace, name, template.spec, {}, GOLDEN_TTL, None)
        )
        try:
            await self._scheduler.resume(actor.id)
            await self._scheduler.suspend(actor.id)
            return await self._pin(await self._scheduler.get_by_id(actor.id), secrets)
        finally:
            await self._scheduler.delete(actor.id)

    async def _pin(self, actor: Actor, secrets: bytes = b"", *, saved: bool = False) -> Golden:
        assert actor.snapshot
        await self._scheduler.pin(holder := HOLDER_PREFIX + token_hex(10), actor.snapshot)
        return Golden(
            holder, actor.snapshot, actor.ram_needs, actor.needs_timer_wakes, secrets, saved, actor.held_bytes
        )

    async def _drop_golden(self, stored: StoredTemplate) -> None:
        if stored.golden:
            await self._scheduler.unpin(stored.golden.holder)


def _shown(stored: StoredTemplate) -> pb.Template:
    template = pb.Template.FromString(stored.asked)
    template.spec.ParseFromString(stored.spec)
    template.created_at = stored.created_at
    return template


def _require_same_boot(template: pb.Template, spec: pb.ActorSpec) -> None:
    if not specs.boots_alike(template.spec, spec):
        changed = [
            field for field in specs.BOOT_FIELDS if getattr(template.spec, field) != getattr(spec, field)
        ]
        raise InvalidArgument(
            f'template "{template.name}" was saved from a running sandbox, so its '
            f"{', '.join(changed) or 'Models and repositories'} cannot be changed"
        )


def _as_asked(stored: StoredTemplate) -> pb.ActorSpec:
    """A template's spec without what it inherited from its image."""
    spec, asked = pb.ActorSpec.FromString(stored.spec), pb.Template.FromString(stored.asked).spec
    spec.cwd, spec.command[:] = asked.cwd, asked.command
    return spec


def new_actor(
    atespace: str, name: str, spec: pb.ActorSpec, labels: Mapping[str, str], ttl: float, golden: Golden | None
) -> NewActor:
    return NewActor(
        atespace,
        name,
        spec.SerializeToString(deterministic=True),
        specs.memory_request(spec),
        labels=check_labels(labels),
        ttl=specs.check_seconds(ttl, "ttl"),
        snapshot=golden.snapshot if golden else None,
        needs=golden.needs if golden else frozenset(),
        pins=specs.seed_snapshots(spec),
        kind=spec.sandbox_class,
        priority=spec.priority,
        needs_timer_wakes=golden.needs_timer_wakes if golden else specs.runs_unprompted(spec),
    )
