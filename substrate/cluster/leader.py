"""Builds the parts of a server for one term as the leader, and gives each what it uses."""

from __future__ import annotations

import os
import urllib.request
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from redis.asyncio import Redis

from scheduler import Actor, Event, Policy, RedisRecords, Scheduler
from snapshot import Repository
from substrate.control.actors.actors import Actors
from substrate.control.actors.events import Events
from substrate.control.actors.exit_handler import ExitHandler
from substrate.control.actors.metadata import Metadata
from substrate.control.actors.open_calls import OpenCalls
from substrate.control.actors.quotas import Quotas
from substrate.control.actors.templates import ActorFactory
from substrate.control.api.methods.actors import ActorMethods
from substrate.control.api.methods.base import StreamMethods
from substrate.control.api.methods.cluster import ClusterMethods, Stopper
from substrate.control.api.methods.commits import CommitMethods
from substrate.control.api.methods.entries import EntryMethods
from substrate.control.api.methods.files import FileMethods
from substrate.control.api.methods.images import ImageMethods
from substrate.control.api.methods.jobs import JobMethods
from substrate.control.api.methods.logs import LogMethods
from substrate.control.api.methods.previews import PreviewMethods
from substrate.control.api.methods.processes import ProcessMethods
from substrate.control.api.methods.python_actors import CallMethods, SpawnMethods
from substrate.control.api.methods.quotas import QuotaMethods
from substrate.control.api.methods.resources import ResourceMethods
from substrate.control.api.methods.store import StoreMethods
from substrate.control.api.methods.traces import TraceMethods
from substrate.control.auth.guard import Guard
from substrate.control.maintenance.checking import Check
from substrate.control.maintenance.collecting import Collection
from substrate.control.maintenance.image_collection import ImageCollection
from substrate.control.maintenance.recovery import Recovery
from substrate.control.metrics.gauges import read_gauges
from substrate.control.metrics.held_bytes import HeldBytes
from substrate.control.metrics.operations import Operations
from substrate.control.peers.hub import PeerHub
from substrate.control.peers.proxies import Proxies
from substrate.control.peers.shared import Sharing
from substrate.control.streams.sessions import Sessions
from substrate.control.workers.attacher import SessionAttacher
from substrate.control.workers.boot import Booter
from substrate.control.workers.fleet import Fleet
from substrate.control.workers.links import WorkerLinks
from substrate.control.workers.log_followers import LogFollowers
from substrate.control.workers.python_calls import PythonCalls
from substrate.model.egress_rules import endpoint
from substrate.model.previews import Seals
from substrate.model.settings import Settings
from substrate.net.rpc import Rpc
from substrate.net.session import Service
from substrate.proxy.guests import GuestHandlers
from substrate.proxy.inbound.previews import Previews
from substrate.proxy.outbound import own_ports
from substrate.proxy.outbound.bookkeeper import Bookkeeper
from substrate.proxy.outbound.dialer import Dialer
from substrate.proxy.outbound.kept_calls import Keeper, KeptCalls
from substrate.proxy.outbound.waits import Waits
from substrate.storage.backups.pins import Backups
from substrate.storage.image_catalog import ImageCatalog
from substrate.storage.images import StoredImages
from substrate.storage.secrets import Secrets
from substrate.system.background import Background
from substrate.traces.service import TraceService


class _LateFleet:
    """Forwards to the fleet, which cannot be built before the scheduler that needs it."""

    def __init__(self, fleet: Callable[[], Fleet]) -> None:
        self._fleet = fleet

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fleet(), name)


class Leader:
    """What the server starts, serves and stops in each term."""

    def __init__(
        self,
        settings: Settings,
        key: bytes,
        guard: Guard,
        redis: Redis,
        repository: Repository,
        images: StoredImages,
        default_image: str,
        *,
        operations: Operations,
        on_event: Callable[[Event], None],
        shutdown: Stopper,
        router_port: int,
        e2b_port: int,
        ray_hosts: Callable[[], list[str]],
        peers_api: tuple[str, int] | None,
    ) -> None:
        policy = Policy(
            idle_timeout=settings.idle_timeout,
            checkpoint_every=settings.checkpoint_every,
            queue_limit=settings.queue_limit,
        )

        tracing = self._tracing = TraceService(redis, repository.store, key, settings.trace_retention)
        traces = self.traces = tracing.traces

        def notify(event: Event) -> None:
            for part in (traces, open_calls, sessions, exit_handler, keeper, bookkeeper, hub):
                part.on_event(event)
            on_event(event)
            operations.event(event)
            recovery.on_event(event)

        events, late = Events(notify), _LateFleet(lambda: fleet)
        scheduler = Scheduler(
            RedisRecords(redis), cast(Fleet, late), policy, events, on_write=lambda actor: hub.on_write(actor)
        )
        hub: PeerHub = PeerHub(key, redis, scheduler, is_sole=settings.embedded)
        secrets = Secrets(redis, key, settings.secrets_dir)

        exit_handler = ExitHandler(scheduler, events)
        sessions = Sessions(scheduler, exit_handler.on_exit, lambda: services)
        links = WorkerLinks(key, scheduler, sessions, operations.timing)
        attacher, booter = SessionAttacher(scheduler, sessions, links), Booter(images, secrets, scheduler)
        python_calls, followers = PythonCalls(enabled=settings.runs_python_actors), LogFollowers()
        fleet: Fleet = Fleet(
            scheduler, links, sessions, booter, python_calls, followers, operations.failure, hub.holders
        )
        open_calls = OpenCalls(scheduler)
        actors = Actors(scheduler, attacher, open_calls, traces)

        def ray_nodes() -> list[str]:
            return [endpoint(host, 0) for host in ray_hosts()]

        async def is_paused(_: Rpc, actor_id: str) -> bool:
            return await actors.is_paused(await scheduler.get_by_id(actor_id))

        async def api_address(_: Rpc) -> tuple[str, int] | None:
            await self.guest_handlers.loaded.wait()  # The API starts then.
            return peers_api

        hub.handlers |= {"is_paused": is_paused, "api_address": api_address}

        def nodes() -> list[str]:
            workers = [worker.address for worker in scheduler.worker_infos()]
            return [settings.ray, *workers, *ray_nodes()]

        own = own_ports.OwnPorts(own_ports.services(settings, os.environ), nodes)
        dialer = Dialer(settings.allow_loopback, own.includes, urllib.request.getproxies())
        bookkeeper = self._bookkeeper = Bookkeeper(redis, scheduler, events.event)
        ledger = self.ledger = bookkeeper.ledger
        self.guest_handlers, waits = GuestHandlers(), Waits(scheduler.expect_idle)
        self._sharing = Sharing(hub, redis, scheduler, guard, ledger, tracing.writer, self.guest_handlers)

        async def enforce(edited: Actor, has_new_spec: bool) -> None:
            bookkeeper.share_budget(edited)
            await hub.sync(edited.id, even_unlinked=has_new_spec)

        keeper = self.keeper = Keeper(KeptCalls(redis, key), sessions, waits, ledger.count_cut)
        services: dict[str, Service] = {"metadata": Metadata(scheduler, self.guest_handlers, waits).serve}

        image_catalog = ImageCatalog(redis, images, default_image)
        factory, backups = (
            ActorFactory(redis, scheduler, image_catalog, secrets, default_image),
            Backups(redis, key),
        )
        collection = Collection(redis, scheduler, repository, backups, factory.release_stray_goldens)
        image_collection = ImageCollection(
            redis, repository, image_catalog, backups, lambda: scheduler.term, collection.refusal
        )
        recovery = self._recovery = Recovery(redis, scheduler, repository, guard.tokens.load)
        new_check = partial(Check, scheduler, repository, redis, factory, backups, collection, image_catalog)
        self._quotas = Quotas(redis, scheduler, ledger, factory.stored_bytes)
        proxies = self.proxies = Proxies(hub, secrets, actors.calls_by_tier, ray_nodes)
        shared = guard, actors, scheduler
        self.previews = Previews(seals := Seals(key), scheduler.get_by_id)
        self.api_methods: list[StreamMethods] = [
            ActorMethods(*shared, factory, sessions, ledger, enforce, events),
            ClusterMethods(*shared, settings, router_port, e2b_port, shutdown, proxies),
            FileMethods(*shared, repository),
            LogMethods(*shared, repository, links, followers),
            JobMethods(*shared, repository),
            EntryMethods(*shared),
            PreviewMethods(*shared, seals, settings.preview_base(router_port)),
            ImageMethods(*shared, image_catalog, self._quotas),
            CommitMethods(*shared, image_catalog, self._quotas),
            ProcessMethods(*shared),
            calls := CallMethods(*shared, sessions, python_calls),
            SpawnMethods(*shared, calls),
            ResourceMethods(*shared, factory, secrets, dialer, self._quotas),
            QuotaMethods(*shared, self._quotas, ledger.totals),
            TraceMethods(*shared, tracing.reader),
            StoreMethods(
                *shared, collection, image_collection, backups, links, new_check, tracing.retention, recovery
            ),
        ]
        held = HeldBytes(redis)
        self.read_gauges = partial(
            read_gauges, settings, scheduler, actors, ledger, proxies, held, tracing, recovery
        )
        self.scheduler, self.sessions, self.links = scheduler, sessions, links
        self.actors, self.hub = actors, hub
        self._guard, self._exit_handler = guard, exit_handler
        self._loops = (
            links.run,
            attacher.run,
            collection.run,
            image_collection.run,
            recovery.run,
            images.keep_evicting,
            held.run,
            self._quotas.keep_recounting,
            *tracing.loops,
            partial(tracing.retention.keep_collecting, collection.refusal),
        )
        self._images, self._background = images, Background()

    async def start(self, address: str, peer_host: str) -> None:
        """Wait until this server is elected, and then start its background work."""
        await self.scheduler.start(address, self._quotas.load, self._recovery.examine)
        await self.keeper.restore()  # At once: before any actor wakes.
        await self._bookkeeper.start()
        await self._tracing.writer.take_over()
        await self._guard.tokens.load()
        await self.hub.start(peer_host)
        self._sharing.start()
        self._images.forget_store()  # Another leader may have collected images, our default one too.
        await self._images.add("")
        for loop in self._loops:
            self._background.keep_running(loop)

    async def stop(self) -> None:
        await self.scheduler.stop()
        await self.hub.stop()
        await self._sharing.stop()
        await self.sessions.close()
        await self._bookkeeper.stop()
        await self._exit_handler.background.cancel()
        await self._background.cancel()
        await self._tracing.writer.stop()
