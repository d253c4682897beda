"""The Control API's methods that create, change, suspend, fork, watch and delete actors."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import scheduler
from scheduler import Actor
from substrate.control.actors.actors import PAGE, pages
from substrate.control.actors.events import MAX_UNREAD, Events
from substrate.control.actors.templates import ActorFactory, make_up_name
from substrate.control.api.methods.base import Context, Methods, seen_rollbacks
from substrate.control.api.methods.views import show_actor, why_stalled
from substrate.control.streams.sessions import Sessions
from substrate.errors import InvalidArgument, Unavailable
from substrate.model import actor_status, specs
from substrate.model import annotations as user_annotations
from substrate.model.access import rules_request
from substrate.model.names import check_labels, check_name
from substrate.proto import control_pb2 as pb
from substrate.proxy.outbound.ledger import Ledger

MAX_PAGE = 2000
MAX_FORKS = 10_000


@dataclass
class ActorMethods(Methods):
    factory: ActorFactory
    sessions: Sessions
    ledger: Ledger
    # Gets an edited actor, and whether its spec was set. Returns once its rules hold everywhere.
    enforce: Callable[[Actor, bool], Awaitable[None]]
    events: Events

    async def CreateActor(self, request: pb.CreateActorRequest, context: Context) -> pb.Actor:
        atespace = self.allowed_atespace(context, request.atespace)
        self.guard.caller_of(context).vet(request.spec)
        return show_actor(await self.factory.create_actor(atespace, request), self.scheduler, with_spec=True)

    async def GetActor(self, request: pb.Ref, context: Context) -> pb.Actor:
        return await self._show_now(await self.allowed_actor(context, request))

    async def ListActors(self, request: pb.ListRequest, context: Context) -> pb.ActorList:
        scope = self.allowed_scope(context, request.atespace)
        limit = min(request.page_size, MAX_PAGE) if request.page_size > 0 else PAGE
        actors, token = await self.scheduler.list(scope, dict(request.labels), request.page_token, limit)
        shown = [show_actor(actor, self.scheduler) for actor in actors]
        return pb.ActorList(actors=shown, next_page_token=token)

    async def UpdateActor(self, request: pb.UpdateActorRequest, context: Context) -> pb.Actor:
        actor = await self.allowed_actor(context, request.actor)
        check_labels(request.labels.labels)
        specs.check_priority(request.priority)
        specs.check_seconds(request.ttl, "ttl")
        restart = request.HasField("restart_with")
        if restart and request.HasField("egress"):
            raise InvalidArgument("with `restart_with`, the egress rules go in its `access`")
        if restart:
            old_spec = pb.ActorSpec.FromString(actor.spec)
            self.guard.caller_of(context).vet(request.restart_with, old_spec.image_digest)
        if actor.kind == specs.PYTHON and (
            restart or request.HasField("access") or request.HasField("egress")
        ):
            raise InvalidArgument(
                f"actor {actor} is a Python object: only its labels, priority and ttl can change"
            )
        if restart:  # It may pull an image, which must hold up no other request.
            _merge_changes(request.restart_with, request)
            await self.factory.complete(actor.atespace, request.restart_with, has_seeds=actor.pins)
            # Restarted as it is, an actor keeps its folder and command, whatever its image says.
            if _inherited_parts(request.restart_with) != _inherited_parts(old_spec):
                await self.factory.inherit_from_image(request.restart_with)
        await self.actors.changes.apply(actor.id, partial(self._update, request))
        return await self._show_now(actor)

    async def _update(self, request: pb.UpdateActorRequest, actor: Actor) -> None:
        if request.HasField("egress"):
            if not request.HasField("access"):
                request.access.CopyFrom(pb.ActorSpec.FromString(actor.spec).access)
                request.access.SetInParent()
            request.access.egress[:] = request.egress.rules
        labels, spec = None, None
        annotations = user_annotations.to_store(request.annotations, actor.annotations)
        if request.HasField("labels"):
            labels = check_labels(
                (actor.labels if request.labels.merge else {}) | dict(request.labels.labels)
            )
        if request.HasField("restart_with"):
            await self.actors.restart(actor, _with_token_account(request.restart_with, actor))
        elif request.HasField("access") or request.HasField("priority"):
            _merge_changes(spec := pb.ActorSpec.FromString(actor.spec), request)
        if spec and request.HasField("access"):
            await self.factory.complete(
                actor.atespace, _with_token_account(spec, actor), has_seeds=actor.pins
            )
        if request.HasField("ttl"):
            await self.scheduler.set_ttl(actor.id, request.ttl or None, suspend=request.suspend_at_expiry)
        changed = spec.SerializeToString(deterministic=True) if spec else None
        priority = spec.priority if spec else None
        edited = await self.scheduler.update(
            actor.id, spec=changed, labels=labels, annotations=annotations, priority=priority
        )
        await self.enforce(edited, request.HasField("access") or request.HasField("restart_with"))
        if spec and request.HasField("access") and (session := self.sessions.by_actor.get(actor.id)):
            session.open(rules_request(spec)).write_eof()

    async def SuspendActor(self, request: pb.SuspendRequest, context: Context) -> pb.Actor:
        actor = await self.allowed_actor(context, request.actor)
        async with nullcontext() if request.park else self.actors.changes.setting_pause(actor.id, True):
            await self.scheduler.suspend(actor.id, explicit=not request.park)
        return await self._show_now(actor)

    async def ResumeActor(self, request: pb.ResumeRequest, context: Context) -> pb.ResumeResponse:
        actor = await self.allowed_actor(context, request.actor)
        async with self.actors.changes.setting_pause(actor.id, False):
            actor = await self.scheduler.get_by_id(actor.id)
            grant = await self.actors.resume(actor, worker=request.worker or None, boot=request.boot)
        return pb.ResumeResponse(actor=await self._show_now(actor), tier=grant.tier)

    async def DeleteActor(self, request: pb.Ref, context: Context) -> pb.Empty:
        await asyncio.shield(self.actors.delete(await self.allowed_actor(context, request)))
        return pb.Empty()

    async def DeleteActors(self, request: pb.ListRequest, context: Context) -> pb.Count:
        scope = self.allowed_scope(context, request.atespace)
        if not request.labels:
            raise InvalidArgument("deleting several actors needs at least one label")
        return pb.Count(count=await asyncio.shield(self._delete_all(scope, dict(request.labels))))

    async def Checkpoint(self, request: pb.Ref, context: Context) -> pb.CheckpointRef:
        actor = await self.allowed_actor(context, request)
        actor_status.require_seen(actor, seen_rollbacks(request))
        mark = await self.scheduler.checkpoint(actor.id, annotations=actor_status.ENDING)
        return pb.CheckpointRef(actor=request, id=mark)

    async def DropCheckpoint(self, request: pb.CheckpointRef, context: Context) -> pb.Empty:
        actor = await self.allowed_actor(context, request.actor)
        await self.scheduler.drop_checkpoint(actor.id, request.id)
        return pb.Empty()

    async def Rollback(self, request: pb.CheckpointRef, context: Context) -> pb.Actor:
        actor = await self.allowed_actor(context, request.actor)
        await self.actors.roll_back(actor, request.id)
        return await self._show_now(actor)

    async def Fork(self, request: pb.ForkRequest, context: Context) -> pb.ActorList:
        actor = await self.allowed_actor(context, request.actor)
        actor_status.require_seen(actor, seen_rollbacks(request.actor))
        if not 0 < (count := len(request.names) or request.count) <= MAX_FORKS:
            raise InvalidArgument(f"a fork makes from 1 to {MAX_FORKS} children, not {count}")
        names = [check_name(name) for name in request.names] or [
            make_up_name(actor.name) for _ in range(count)
        ]
        labels = check_labels(actor.labels | dict(request.labels))
        ttl = specs.check_seconds(request.ttl, "ttl")
        if request.seeds and (actor.kind != specs.PYTHON or len(request.seeds) != count):
            raise InvalidArgument("seeds are for the forks of a Python actor, one for each")
        # A child never inherits its parent's seed.
        seeds = request.seeds or ([""] * count if actor_status.SEED in actor.annotations else [])
        if _lacks_token_account(pb.ActorSpec.FromString(actor.spec)):
            await self.actors.changes.apply(actor.id, self._record_token_account)
        shared = user_annotations.to_store(request.annotations, actor.annotations)
        annotations = [shared | {actor_status.SEED: str(seed)} for seed in seeds] or [shared] * count
        position = self.actors.traces.position(actor)  # Now, since it runs on while its snapshot is stored.
        children = await self.scheduler.fork(
            actor.id,
            names,
            labels=labels,
            ttl=ttl,
            annotations=annotations,
            suspend_at_expiry=request.suspend_at_expiry,
        )
        self.actors.traces.forked(actor, position, children)
        return pb.ActorList(actors=[show_actor(child, self.scheduler) for child in children])

    async def WatchActors(self, request: pb.ListRequest, context: Context) -> AsyncIterator[pb.Event]:
        scope, labels = self.allowed_scope(context, request.atespace), dict(request.labels)
        with self.events.watching(
            lambda actor: scope in (None, actor.atespace) and labels.items() <= actor.labels.items()
        ) as unread:
            yield pb.Event(time=time.time(), kind="watching")
            while unread.qsize() <= MAX_UNREAD:
                event = await unread.get()
                usage = await self.ledger.usage(event.actor.id)
                shown = pb.Event(kind=event.kind, detail=event.detail, tier=event.tier, seconds=event.seconds)
                shown.time = time.time()
                shown.actor.CopyFrom(show_actor(event.actor, self.scheduler, usage=usage))
                yield shown
        raise Unavailable("the watch fell too far behind; start it again")

    async def ListEvents(self, request: pb.Ref, context: Context) -> pb.EventList:
        history = self.events.history(await self.allowed_actor(context, request))
        return pb.EventList(events=[pb.Event(**past._asdict()) for past in history])

    async def _record_token_account(self, actor: Actor) -> None:
        spec = _with_token_account(pb.ActorSpec.FromString(actor.spec), actor)
        await self.scheduler.update(actor.id, spec=spec.SerializeToString(deterministic=True))

    async def _show_now(self, actor: Actor) -> pb.Actor:
        actor = await self.scheduler.get_by_id(actor.id)
        usage = await self.ledger.usage(actor.id)
        shown = show_actor(actor, self.scheduler, with_spec=True, usage=usage)
        shown.waiting = self.scheduler.why_waiting(actor.id)
        if not shown.waiting and (session := self.sessions.by_actor.get(actor.id)) and session.stalled:
            shown.waiting = why_stalled(actor, self.scheduler)
        return shown

    async def _delete_all(self, scope: str | None, labels: dict[str, str]) -> int:
        async def delete(actor: Actor) -> None:
            with suppress(scheduler.NotFound):
                await self.actors.delete(actor)

        count = 0
        async for actors in pages(self.scheduler, scope, labels):
            count += len(await asyncio.gather(*map(delete, actors)))
        return count


def _inherited_parts(spec: pb.ActorSpec) -> tuple[object, ...]:
    return spec.image_digest, spec.cwd, list(spec.command)


def _merge_changes(spec: pb.ActorSpec, request: pb.UpdateActorRequest) -> None:
    if request.HasField("priority"):
        spec.priority = request.priority
    if request.HasField("access"):
        account = request.access.token_account or spec.access.token_account
        spec.access.CopyFrom(request.access)
        spec.access.token_account = account


def _lacks_token_account(spec: pb.ActorSpec) -> bool:
    return bool(spec.access.max_tokens and not spec.access.token_account)


def _with_token_account(spec: pb.ActorSpec, actor: Actor) -> pb.ActorSpec:
    """Name the actor as its budget's account, so that forks, which copy the spec, share the budget."""
    if _lacks_token_account(spec):
        spec.access.token_account = actor.id
    return spec
