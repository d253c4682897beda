"""Starts all that a server needs, in order, and takes it down again."""

from __future__ import annotations

import asyncio
import logging
import os
import shutil
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from logging.handlers import RotatingFileHandler
from pathlib import Path

import uvloop
from redis.asyncio import Redis

from snapshot import Repository, WrongKey
from substrate.background import Background
from substrate.cluster.home import Home, read_key, write_durably
from substrate.cluster.listeners import Listeners
from substrate.cluster.redis_server import RedisServer
from substrate.cluster.workers import Workers
from substrate.diagnostics import log_as_json
from substrate.errors import Error, SetupError, SuspendFailed
from substrate.failures import as_user_error
from substrate.images import ImageCache
from substrate.provision import Report, cache_dir
from substrate.provision.programs import runsc
from substrate.provision.sockets import short_folder
from substrate.router import Router
from substrate.server.api import serving_api
from substrate.server.auth import Guard
from substrate.server.core import Core
from substrate.server.front import Front
from substrate.server.metrics import Metrics
from substrate.settings import Settings
from substrate.storage.backend import Backend
from substrate.storage.images import StoredImages
from substrate.worker.config import WorkerConfig

log = logging.getLogger(__name__)

WORKERS_START_SECONDS = 180
LOG_BYTES = 32 << 20


@dataclass(frozen=True)
class Addresses:
    api: str
    router: str
    metrics: str


def run(settings: Settings, report: Report, on_ready: Callable[[Addresses], None]) -> None:
    """Serve until asked to stop, by the API or by a signal. Raises an `Error` if it cannot start."""
    settings = settings.checked()
    home = Home(Path(settings.home))
    with ExitStack() as cleanup:
        cleanup.enter_context(home.claimed())
        listeners = Listeners(settings, cleanup)
        log_as_json(RotatingFileHandler(home.log_file, maxBytes=LOG_BYTES, backupCount=2))
        runsc(report)
        ImageCache().default(report)
        redis_url = settings.redis
        if not redis_url:
            redis = RedisServer(home.path / "redis", report)
            redis.start()
            cleanup.callback(redis.stop)
            redis_url = redis.url
        try:
            uvloop.run(Server(settings, home, listeners, report).serve(redis_url, on_ready))
        except Exception as error:
            raise as_user_error(error) or error from None


class Server:
    def __init__(self, settings: Settings, home: Home, listeners: Listeners, report: Report) -> None:
        self._settings, self._home, self._listeners, self._report = settings, home, listeners, report
        self._stopping = asyncio.Event()
        self._background = Background()
        self._core: Core | None = None
        self._shutdown_lock = asyncio.Lock()

    async def serve(self, redis_url: str, on_ready: Callable[[Addresses], None]) -> None:
        serving = asyncio.create_task(self._serve(redis_url, on_ready))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, serving)
        await asyncio.wait([serving])
        if not serving.cancelled():
            serving.result()

    async def _serve(self, redis_url: str, on_ready: Callable[[Addresses], None]) -> None:
        settings, listeners = self._settings, self._listeners
        async with AsyncExitStack() as cleanup:
            metrics = Metrics()
            await cleanup.enter_async_context(metrics.serving(listeners.metrics))
            workers = Workers(self._home.path, settings.ray)
            cleanup.push_async_callback(asyncio.to_thread, workers.stop)
            backend, redis, repository = await self._open_backend(redis_url)
            cleanup.push_async_callback(redis.aclose)
            images = StoredImages(repository)
            default_image = (await images.add("")).digest
            token = self._home.token()
            core = Core(settings, backend.key, Guard(token), redis, repository, images, default_image)
            core.router_port, core.shut_down = listeners.router.getsockname()[1], self._shut_down
            workers.on_ended = core.scheduler.worker_lost
            cleanup.push_async_callback(core.stop)
            await cleanup.enter_async_context(metrics.observing(core))
            cleanup.push_async_callback(self._background.cancel)
            self._background.start(workers.run(self._worker_config(backend, default_image)))
            await core.start(listeners.url)
            self._core = core
            await self._await_workers(core, workers)

            sockets = short_folder(self._home.path)
            cleanup.callback(shutil.rmtree, sockets, ignore_errors=True)
            front = Front(sockets / "api", healthy=lambda: not self._stopping.is_set())
            cleanup.push_async_callback(front.close)
            await cleanup.enter_async_context(serving_api(core, sockets / "api", token))
            await front.listen(listeners.api, listeners.tls)
            router = Router(core.actors, core.guard)
            cleanup.push_async_callback(router.close)
            routing = await asyncio.start_server(
                router.handle, sock=listeners.router, ssl=listeners.tls, backlog=4096
            )
            cleanup.callback(routing.close)

            write_durably(self._home.server_file, listeners.url)
            on_ready(Addresses(listeners.url, listeners.router_address, listeners.metrics_address))
            stopping = self._background.start(self._stopping.wait())
            await asyncio.wait(
                [stopping, self._background.start(core.scheduler.deposed())],
                return_when=asyncio.FIRST_COMPLETED,
            )
            if not self._stopping.is_set():
                raise SetupError("another server has taken over this cluster's Redis")

    async def _open_backend(self, redis_url: str) -> tuple[Backend, Redis, Repository]:
        settings = self._settings
        key_file = Path(settings.key_file or self._home.key_file)
        if new_key := not settings.key_file and not key_file.exists():
            self._home.make_key()
        backend = Backend(redis_url, settings.store_url, read_key(key_file), settings.instance_role)
        try:
            return backend, *await backend.open()
        except WrongKey as error:
            if not new_key:
                raise SetupError(f"wrong encryption key in {key_file}: {error}") from None
            key_file.unlink()
            raise SetupError(
                f"the store {settings.store_url} needs the encryption key that it was made with: "
                f"put it in {key_file}, or give --key-file"
            ) from None

    def _worker_config(self, backend: Backend, default_image: str) -> WorkerConfig:
        settings = self._settings
        environment = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("AWS_") or name.lower().endswith("_proxy")
        }
        if settings.embedded:  # The workers are on this machine, and should see what we see.
            environment |= {
                "HOME": str(Path.home()),
                "AX_CACHE": str(cache_dir()),
                "AX_RUNSC": str(runsc().path),
            }
        return WorkerConfig(
            name="",
            backend=backend,
            slots=settings.slots,
            memory=settings.memory,
            workers_on_node=settings.workers,
            cache_bytes=settings.cache_size,
            default_image=default_image,
            environment=environment,
            directory=settings.home if settings.embedded else "",
        )

    async def _await_workers(self, core: Core, workers: Workers) -> None:
        for _ in range(WORKERS_START_SECONDS * 20):
            if core.fleet.linked_workers() >= self._settings.workers or self._stopping.is_set():
                return
            if workers.failure:
                raise SetupError(workers.failure)
            await asyncio.sleep(0.05)
        raise SetupError(
            f"no worker started within {WORKERS_START_SECONDS} s; see {self._home.log_file.parent}"
        )

    async def _shut_down(self, force: bool) -> None:
        """On an embedded cluster the workers end with us, so everything is suspended first."""
        async with self._shutdown_lock:
            if self._core and self._settings.embedded and not self._stopping.is_set():
                try:
                    failures = [f"{actor}: {why}" for actor, why in await self._core.scheduler.park_all()]
                except Exception as error:
                    failures = [str(error)]
                if failures and not force:
                    self._core.scheduler.reopen()
                    raise SuspendFailed(
                        "the cluster stays up, because not every actor could be suspended. "
                        + "; ".join(failures)
                    )
            self._stopping.set()

    def _on_signal(self, serving: asyncio.Task[None]) -> None:
        if self._core is None:
            if not serving.cancelling():
                serving.cancel()
        elif not self._shutdown_lock.locked() and not self._stopping.is_set():
            self._background.start(self._stop_on_signal())

    async def _stop_on_signal(self) -> None:
        self._report("Suspending every actor" if self._settings.embedded else "Stopping this server")
        try:
            await self._shut_down(force=False)
        except Error as error:
            log.error("%s", error)
            self._report(
                f"Error: {error}\nTo stop anyway and lose their unsaved work, run `ax down --force`."
            )
