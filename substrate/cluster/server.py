"""Starts all that a server needs, in order, and takes it down again."""

from __future__ import annotations

import asyncio
import logging
import resource
import shutil
import socket
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import uvloop
from prometheus_client.core import Metric
from redis.exceptions import RedisError

import scheduler
from scheduler import RedisRecords
from substrate.cluster.backend_setup import open_backend
from substrate.cluster.e2b_process import serve_e2b
from substrate.cluster.front import Front
from substrate.cluster.home import Home, write_durably
from substrate.cluster.leader import Leader
from substrate.cluster.leader_forwarder import LeaderForwarder
from substrate.cluster.listeners import Listeners
from substrate.cluster.proxy.config import proxy_config
from substrate.cluster.proxy.embedded import EmbeddedProxy
from substrate.cluster.redis_watcher import private_redis
from substrate.cluster.remembered import require_known_backend
from substrate.cluster.shutdown import Shutdown
from substrate.cluster.shutdown_requests import shutdown_socket, taking_requests
from substrate.cluster.workers import RELEASE, Workers, worker_config
from substrate.control.api.server import serving_api
from substrate.control.auth.audit import AuditLog
from substrate.control.auth.guard import Guard
from substrate.control.metrics.exporter import Metrics
from substrate.errors import SetupError
from substrate.images import ImageCache
from substrate.model.error_mapping import as_user_error
from substrate.model.settings import Settings
from substrate.provision import Report
from substrate.proxy.inbound.guest_services import GuestServices, local_api
from substrate.proxy.inbound.router import Router
from substrate.proxy.outbound.own_ports import mark_own_process
from substrate.storage.images import StoredImages
from substrate.system.background import Background, until_one_ends
from substrate.system.gc_tuning import collect_less_often, keep_no_large_buffers, return_memory_when_idle
from substrate.system.json_logging import log_as_json
from substrate.system.socket_paths import short_folder
from substrate.worker.sandbox.gvisor.adoption import adopt_runsc

log = logging.getLogger(__name__)

WORKERS_START_SECONDS = 180
LEAD_SECONDS = 20  # Well past the lease of a leader that has died.
RETRY_SECONDS = 1


@dataclass(frozen=True)
class Addresses:
    api: str
    router: str
    metrics: str


def run(settings: Settings, report: Report, on_ready: Callable[[Addresses], None]) -> None:
    """Serve until asked to stop, by the API or by a signal. Raises an `Error` if it cannot start."""
    home = Home(Path(settings.home))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with ExitStack() as cleanup:
        cleanup.enter_context(home.claimed())
        requests = cleanup.enter_context(shutdown_socket(home.path, embedded=settings.embedded))
        require_known_backend(settings)
        listeners = Listeners(settings, cleanup)
        log_as_json(home.log_file)
        mark_own_process()
        proxy = EmbeddedProxy(home.log_file.parent, listeners.routers) if settings.embedded else None
        if proxy:
            cleanup.callback(proxy.kill)
        default_image = ImageCache().default(report)
        if settings.embedded:  # Otherwise each worker adopts one, and this machine may allow no sandbox.
            adopt_runsc(default_image, report)
        redis_url = settings.redis or cleanup.enter_context(private_redis(home.path / "redis", report)).url
        collect_less_often()
        keep_no_large_buffers()
        try:
            uvloop.run(Server(settings, home, listeners, proxy, report).serve(redis_url, requests, on_ready))
        except Exception as error:
            raise as_user_error(error) or error from None


async def _term_after_term(serve_one_term: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await serve_one_term()
            log.warning("this server no longer leads the cluster")
        except (scheduler.Unavailable, RedisError) as error:
            log.warning("could not take the lead: %s", error)
            await asyncio.sleep(RETRY_SECONDS)


class Server:
    def __init__(
        self,
        settings: Settings,
        home: Home,
        listeners: Listeners,
        proxy: EmbeddedProxy | None,
        report: Report,
    ) -> None:
        self._proxy = proxy
        self._settings, self._home, self._listeners, self._report = settings, home, listeners, report
        self._shutdown = Shutdown(lambda: self._latest_leader, proxy)
        self._stopping = self._shutdown.decided
        self._background = Background()
        self._leader: Leader | None = None  # While we lead.
        self._latest_leader: Leader | None = None
        self._forwarder: LeaderForwarder | None = None

    @property
    def _has_started(self) -> bool:
        return self._forwarder is not None and self._forwarder.started

    async def serve(
        self, redis_url: str, requests: socket.socket, on_ready: Callable[[Addresses], None]
    ) -> None:
        async with taking_requests(self._shutdown, requests, self._report):
            serving = asyncio.create_task(self._serve(redis_url, on_ready))
            stopping = asyncio.create_task(self._stopping.wait())
            await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
            stopping.cancel()
            if not (self._latest_leader or self._has_started):  # It may be in the middle of a slow start.
                serving.cancel()
            await asyncio.wait([serving])
        if not serving.cancelled():
            serving.result()

    async def _serve(self, redis_url: str, on_ready: Callable[[Addresses], None]) -> None:
        settings, listeners = self._settings, self._listeners
        async with AsyncExitStack() as cleanup:
            cleanup.callback(self._background.keep_running(return_memory_when_idle).cancel)
            metrics = Metrics(self._read_gauges)
            await cleanup.enter_async_context(metrics.serving(listeners.metrics))
            backend, redis, repository = await open_backend(settings, redis_url, self._report)
            cleanup.push_async_callback(redis.aclose)
            workers = Workers(self._home.path, settings, self._shutdown.parking)
            cleanup.push_async_callback(asyncio.to_thread, workers.stop)
            images = StoredImages(repository, redis)
            default_image = (await images.add("")).digest
            token = self._home.token(b"" if settings.embedded else backend.key)
            sockets = short_folder(self._home.path)
            cleanup.callback(shutil.rmtree, sockets, ignore_errors=True)
            audit = AuditLog(self._home.log_file.with_name("audit.log"))
            cleanup.callback(audit.close)
            front = (
                None if settings.embedded else Front(settings, backend.key, token, redis, repository, sockets)
            )
            forwarder = self._forwarder = LeaderForwarder(
                listeners, sockets, backend.key, token, front, self._is_healthy
            )
            await cleanup.enter_async_context(forwarder.open(routes=not self._proxy))
            cleanup.push_async_callback(self._background.cancel)
            api = forwarder.clients_socket
            for_proxies = proxy_config(settings, redis_url, backend.key, token, RELEASE, api)
            if front:  # It drains after the term has ended, so that another server leads meanwhile.
                self._background.keep_running(lambda: forwarder.follow(RedisRecords(redis)))
                await cleanup.enter_async_context(
                    front.serving(api, audit, metrics.operations, forwarder.authenticated, self._is_healthy)
                )
                cleanup.callback(forwarder.close_routers)

            async def serve_one_term() -> None:
                """Wait until this server is elected, and then lead until it is deposed."""
                async with AsyncExitStack() as term:
                    guard = Guard(token, redis, no_auth=settings.no_auth)
                    leader = Leader(
                        settings,
                        backend.key,
                        guard,
                        redis,
                        repository,
                        images,
                        default_image,
                        operations=metrics.operations,
                        on_event=self._shutdown.on_event,
                        shutdown=self._shutdown,
                        router_port=listeners.router.getsockname()[1],
                        e2b_port=listeners.e2b.getsockname()[1],
                        ray_hosts=lambda: workers.hosts,
                        peers_api=listeners.peers[0].getsockname()[:2] if listeners.peers else None,
                    )
                    term.push_async_callback(leader.stop)
                    await leader.start(forwarder.address, listeners.peer_host or "127.0.0.1")
                    if self._proxy:  # Kept model calls must be back before any actor wakes.
                        await self._proxy.started.wait()
                    config = worker_config(settings, backend, default_image)
                    await term.enter_async_context(
                        workers.managed(config, for_proxies, leader.scheduler, leader.proxies)
                    )
                    handlers = await term.enter_async_context(
                        serving_api(
                            leader.api_methods,
                            settings,
                            guard,
                            redis,
                            metrics.operations,
                            audit,
                            forwarder.terms_socket,
                            forwarder.authenticated,
                            leader.traces.add_to_task,
                            leader.guest_handlers,
                        )
                    )
                    services = GuestServices(leader.actors.find, partial(local_api, api))
                    router = Router(leader.actors, guard, leader.previews, services)
                    term.push_async_callback(router.close)
                    await term.enter_async_context(forwarder.leading(handlers, router.handle))
                    self._leader = self._latest_leader = leader
                    term.callback(setattr, self, "_leader", None)
                    log.info("this server leads the cluster")
                    await leader.scheduler.deposed()

            async def announce_and_wait() -> None:
                await self._await_service(workers, forwarder)
                forwarder.started = True
                self._background.keep_running(
                    lambda: serve_e2b(settings, listeners, self._home, api, backend.key, token, metrics.e2b)
                )
                write_durably(self._home.server_file, listeners.url)
                if not self._stopping.is_set():
                    on_ready(Addresses(listeners.url, listeners.router_address, listeners.metrics_address))
                await self._stopping.wait()
                if self._proxy:
                    await self._proxy.stop()

            jobs = [workers.run(), _term_after_term(serve_one_term), announce_and_wait()]
            await until_one_ends(*jobs, *([self._proxy.run(for_proxies)] if self._proxy else []))

    async def _read_gauges(self) -> Iterable[Metric]:
        if self._leader:
            await self._leader.proxies.refresh()
        return self._leader.read_gauges() if self._leader else ()

    def _is_healthy(self) -> bool:
        if not (self._forwarder and self._has_started) or self._stopping.is_set():
            return False
        if not self._settings.embedded:  # With no worker too: it is calls that make it ask for nodes.
            return self._forwarder.is_in_touch
        return (
            (leader := self._leader) is not None and leader.scheduler.available and leader.links.count() > 0
        )

    async def _await_service(self, workers: Workers, forwarder: LeaderForwarder) -> None:
        """Wait until this server leads and has workers, or follows and could take over."""
        for attempt in range(WORKERS_START_SECONDS * 20):
            if self._leader:
                has_workers = self._leader.links.count() >= self._settings.workers
                serves = has_workers or (workers.nodes == 0 and not self._settings.embedded)
            else:
                forwarder.require_same_token()
                serves = forwarder.leader is not None and (forwarder.leader_has_workers or workers.nodes == 0)
                if not forwarder.leader and attempt > LEAD_SECONDS * 20:
                    raise SetupError(
                        "another server leads the cluster in this Redis. Several servers must all have --ray"
                    )
            if (serves and workers.nodes is not None) or self._stopping.is_set():
                return
            if workers.failure:
                raise SetupError(workers.failure)
            await asyncio.sleep(0.05)
        where = self._home.log_file.parent if self._settings.embedded else "AX_CACHE/node on the nodes"
        raise SetupError(f"no worker started within {WORKERS_START_SECONDS} s; see {where}")
