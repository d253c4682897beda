"""Manages workers through a child process, `ray_driver`, which is what creates the Ray actors."""

from __future__ import annotations

import asyncio
import logging
import os
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import msgspec

from scheduler import NotFound, Scheduler, SchedulerError
from snapshot import Limits
from substrate.cluster import driver_protocol
from substrate.cluster.autoscaling import Growth, residents_on_node
from substrate.cluster.idle_nodes import IdleNodes
from substrate.cluster.proxy.config import ProxyConfig
from substrate.control.peers.proxies import Proxies
from substrate.model.settings import Settings
from substrate.protocol.messages import PEER_LINKS
from substrate.provision import cache_dir
from substrate.provision.programs import runsc
from substrate.storage.backend import Backend
from substrate.system.background import Background
from substrate.worker.config import WorkerConfig

log = logging.getLogger(__name__)

RELEASE = version("ax-substrate")
RESTART_SECONDS = 1
STOP_SECONDS = 40
EVACUATE_SECONDS = 50  # Ray's nodes outlive their head by a minute.
DRAIN_RETRY_SECONDS = 5
QUEUE_POLL_SECONDS = 0.5
_DECODER = msgspec.json.Decoder(driver_protocol.Report)


def worker_config(settings: Settings, backend: Backend, default_image: str) -> WorkerConfig:
    environment = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("AWS_") or name.lower().endswith("_proxy")
    }
    if settings.embedded:  # The workers are on this machine, and should see what we see.
        environment |= {"HOME": str(Path.home()), "AX_CACHE": str(cache_dir()), "AX_RUNSC": str(runsc().path)}
    return WorkerConfig(
        name="",
        backend=backend,
        slots=settings.slots,
        max_residents=settings.max_residents,
        memory=settings.memory,
        workers_on_node=settings.workers,
        cache_bytes=settings.cache_size,
        default_image=default_image,
        environment=environment,
        directory=settings.home if settings.embedded else "",
        limits=Limits(settings.disk_limit, settings.file_limit),
        release=RELEASE,
    )


class Workers:
    """The server's handle on the Ray driver. Ray starts early; workers run only while this server leads."""

    def __init__(self, home: Path, settings: Settings, parking: asyncio.Lock) -> None:
        self.failure = ""  # Why Ray or a worker last gave up.
        self.nodes: int | None = None  # Known once the driver has reached Ray.
        self.hosts: list[str] = []
        self._home, self._ray_address, self._parking = home, settings.ray, parking
        self._settings = settings
        self._releasable: list[str] = []
        self._scheduler: Scheduler | None = None
        self._keep = driver_protocol.Keep(None)
        self._wanted: set[str] = set()
        self._background = Background()
        self._replacing = asyncio.Lock()
        self._driver = self._start_driver()

    async def run(self) -> None:
        while True:
            assert self._driver.stdout
            while line := await asyncio.to_thread(self._driver.stdout.readline):
                await self._on_report(_DECODER.decode(line))
            self.failure = (
                self.failure or f"the Ray driver ended; see {self._home / 'logs' / 'ray-driver.log'}"
            )
            await asyncio.to_thread(self.stop)
            await asyncio.sleep(RESTART_SECONDS)
            try:
                self._driver = self._start_driver()
            except OSError as error:  # The old driver's output has ended, so this is tried again.
                log.warning("cannot start the Ray driver: %s", error)
            self._send(self._keep)

    @asynccontextmanager
    async def managed(
        self, config: WorkerConfig, proxy: ProxyConfig, scheduler: Scheduler, proxies: Proxies
    ) -> AsyncIterator[None]:
        """Keep workers and their nodes' proxies running, and scale them, for one term as the leader."""
        configs = msgspec.to_builtins((config, None if proxy.embedded else proxy))
        self._scheduler, self._keep = scheduler, driver_protocol.Keep(*configs)
        self._send(self._keep)
        if self._ray_address:
            self._background.keep_running(lambda: self._follow_queue(scheduler, config))
        if self._settings.idle_node_timeout:
            self._background.keep_running(lambda: self._release_idle_nodes(scheduler, proxies))
        try:
            yield
        finally:
            self._scheduler, self._keep = None, driver_protocol.Keep(None)
            self._send(self._keep)
            await self._background.cancel()

    def stop(self) -> None:
        """End the driver. A private Ray ends too, with its workers; those on a joined cluster go on."""
        assert self._driver.stdin
        self._driver.stdin.close()
        try:
            self._driver.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._driver.kill()
            self._driver.wait()

    async def _on_report(self, report: driver_protocol.Report) -> None:
        scheduler = self._scheduler
        match report:
            case driver_protocol.Nodes(count, names, hosts, releasable):
                self.nodes, self._wanted, self.hosts, self._releasable = count, names, hosts, releasable
            case driver_protocol.Ended(name, worker, reason):
                log.warning("%s ended: %s", name, reason or "no reason given", extra={"worker": name})
                self.failure = reason and f"{name}: {reason}"
                if worker and scheduler:
                    scheduler.worker_lost(worker)
            case driver_protocol.ProxyProblem(name, problem):
                log.error("%s: %s", name, problem)
            case driver_protocol.Outdated(name) if scheduler:
                self._background.start(self._replace(scheduler, name))
            case driver_protocol.Failing():
                log.error("Ray has lost a process that it needs, and is started again")
                if scheduler:
                    await self._evacuate(scheduler)
                else:
                    self._driver.kill()

    async def _evacuate(self, scheduler: Scheduler) -> None:
        """Suspend as many actors as possible before a failing Ray ends its workers."""
        async with self._parking:
            try:
                with suppress(SchedulerError, TimeoutError):
                    async with asyncio.timeout(EVACUATE_SECONDS):
                        while await scheduler.park_all():
                            await asyncio.sleep(RESTART_SECONDS)
                self._driver.kill()
                for worker in scheduler.worker_infos():
                    scheduler.worker_lost(worker.id)
            finally:
                scheduler.reopen()

    async def _replace(self, scheduler: Scheduler, name: str) -> None:
        """Drain and replace an outdated worker, one at a time. One that never starts halts the rest.

        Actors on workers of release 0.1.0 have no network, so those go together once a newer one works.
        """
        async with self._replacing:
            is_new = {info.name: PEER_LINKS in info.offers for info in scheduler.worker_infos()}
            if is_new.get(name, True) or not any(is_new.values()):
                await self._replace_now(scheduler, name)
                return
        await self._replace_now(scheduler, name)

    async def _replace_now(self, scheduler: Scheduler, name: str) -> None:
        log.info("replacing an outdated worker", extra={"worker": name})
        while True:
            try:
                await scheduler.drain(name, lasting=False)  # The next leader may want to keep it.
                break
            except NotFound:
                break
            except SchedulerError as error:
                log.warning("cannot replace it yet: %s", error, extra={"worker": name})
                await asyncio.sleep(DRAIN_RETRY_SECONDS)
        self._send(driver_protocol.Retire(name))
        while name in self._wanted and all(
            view.draining for view in scheduler.workers(residents=False) if view.info.name == name
        ):
            await asyncio.sleep(QUEUE_POLL_SECONDS)

    async def _follow_queue(self, scheduler: Scheduler, config: WorkerConfig) -> None:
        growth, cap = Growth(), config.max_residents * config.workers_on_node
        while True:
            await asyncio.sleep(QUEUE_POLL_SECONDS)
            now, stats, nodes = asyncio.get_running_loop().time(), scheduler.stats(), self.nodes or 0
            mean = stats.memory_used / max(stats.residents, 1)
            on_node = residents_on_node(cap, stats.memory / max(nodes, 1), mean)
            more = growth.observe(now, stats.queue_depth, stats.oldest_wait, nodes, on_node)
            if more is not None:
                log.info("asking Ray's autoscaler for %d more nodes", more)
                self._send(driver_protocol.Grow(more))

    async def _release_idle_nodes(self, scheduler: Scheduler, proxies: Proxies) -> None:
        idle = IdleNodes(self._settings.idle_node_timeout, self._settings.min_nodes)
        told = None
        while True:
            await asyncio.sleep(QUEUE_POLL_SECONDS)
            now, views = asyncio.get_running_loop().time(), scheduler.workers(residents=False)
            before = idle.released
            connected = {
                each.worker_prefix for each in proxies.reports.values() if each.inbound or each.outbound
            }
            released = idle.observe(
                now, scheduler.stats(), views, self.nodes or 0, self._releasable, connected
            )
            for node in released - before:
                log.info("emptying the idle node %s, for Ray's autoscaler to remove", node)
            if told != (released, self._driver.pid):
                told = released, self._driver.pid
                self._send(driver_protocol.Release(released))

    def _send(self, command: driver_protocol.Command) -> None:
        assert self._driver.stdin
        with suppress(BrokenPipeError, ValueError):  # The next driver is told what to keep.
            self._driver.stdin.write(msgspec.json.encode(command) + b"\n")

    def _start_driver(self) -> subprocess.Popen[bytes]:
        arguments = ["substrate.cluster.ray_driver", str(self._home / "ray"), self._ray_address]
        with (self._home / "logs" / "ray-driver.log").open("ab") as errors:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                cwd="/",
                start_new_session=True,  # A terminal's Ctrl-C is for the server, which must suspend first.
            )
