"""A worker's process. It reads its configuration from stdin, and ends when stdin does."""

from __future__ import annotations

import asyncio
import logging
import os
import resource
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec
import uvloop

from scheduler import WorkerLease
from scheduler.fleet import WorkerInfo
from snapshot import Snapshots
from substrate.model.error_mapping import as_user_error
from substrate.model.specs import CPU_LIMITS, IMAGE_USERS, PYTHON, WORKSPACE
from substrate.net.tls import link_tls
from substrate.proto.control_pb2 import ActorSpec
from substrate.protocol.messages import CACHE_PRUNING, PEER_LINKS
from substrate.provision import cache_dir
from substrate.provision.gvisor import Runsc
from substrate.storage.backend import connect_redis
from substrate.storage.images import StoredImages
from substrate.storage.runsc_builds import StoredBuilds
from substrate.system.gc_tuning import collect_less_often
from substrate.system.json_logging import log_as_json
from substrate.worker.command_handler import CommandHandler
from substrate.worker.compatibility import cpu_labels
from substrate.worker.config import WorkerConfig
from substrate.worker.lease import keep_lease
from substrate.worker.node_memory import node_memory
from substrate.worker.permits import Permits
from substrate.worker.sandbox import SandboxClass
from substrate.worker.sandbox.cgroups import CpuLimits
from substrate.worker.sandbox.gvisor.adoption import adopt_runsc
from substrate.worker.sandbox.gvisor.layout import Layout
from substrate.worker.sandbox.gvisor.other_builds import OtherBuild, need_of
from substrate.worker.sandbox.gvisor.pool import GvisorClass
from substrate.worker.sandbox.process_tree import is_short_of_cpu
from substrate.worker.sandbox.python.templates import PythonClass
from substrate.worker.starter import Starter
from substrate.worker.watchdog import exit_when_stuck

log = logging.getLogger("substrate.worker")

SHARE_OF_NODE_MEMORY = 0.7
SLOTS_PER_CORE = LEAST_SLOTS = 4  # A running actor spends much of its time waiting for another process.


async def serve(config: WorkerConfig) -> None:
    loop = asyncio.get_running_loop()
    loop.add_reader(sys.stdin.fileno(), os._exit, 0)
    cores = len(os.sched_getaffinity(0))
    slots = config.slots or max(LEAST_SLOTS, SLOTS_PER_CORE * cores // config.workers_on_node)
    loop.set_default_executor(ThreadPoolExecutor(2 * slots + 16))
    directory = Path(config.directory)
    redis, repository = await config.backend.open()
    images, builds = StoredImages(repository, redis), StoredBuilds(redis, repository)
    cpu_limits = CpuLimits.detect()
    adopted = adopt_runsc(await images.get(config.default_image), log.info)
    own_cpu, offers = await cpu_labels(redis)
    offers |= {name for name, able in ((CPU_LIMITS, cpu_limits), (IMAGE_USERS, _maps_all_users())) if able}
    permits = Permits(cores, config.workers_on_node)

    def gvisor_under(build: Runsc) -> GvisorClass:
        folder = directory / "run" / f"{config.name}-{build.build_id}"
        needs = frozenset({need_of(build.build_id), own_cpu})
        return GvisorClass(build, folder, images.get, needs, cpu_limits, permits.sandbox)

    gvisor = gvisor_under(adopted)
    by_need = await _classes_by_need(builds, {adopted.build_id: gvisor}, gvisor_under)
    usual = ActorSpec(image_digest=config.default_image, runtime_digest=config.default_image)
    await gvisor.warm_up(Layout.of(usual, [WORKSPACE]))
    python = PythonClass(directory / "run" / "python", [directory, cache_dir()], permits.sandbox, cpu_limits)
    offers |= python.needs | {CACHE_PRUNING, PEER_LINKS, *by_need}
    classes: dict[str, SandboxClass] = {"gvisor": gvisor, PYTHON: python, **by_need}
    snapshots = Snapshots(
        repository,
        directory / "cache",
        config.cache_bytes,
        config.name,
        limits=config.limits,
        is_short_of_cpu=is_short_of_cpu,
    )
    memory = config.memory or int(node_memory().total * SHARE_OF_NODE_MEMORY / config.workers_on_node)

    def memory_now() -> int:
        return node_memory().share(memory, 0, config.workers_on_node)

    starter = Starter(snapshots, permits, gvisor, usual, memory_now, repository.catalog.locate)
    handler = CommandHandler(
        config.backend.key, snapshots, classes, starter, permits, slots, memory, config.workers_on_node
    )

    tls = link_tls(config.backend.key, config.host, dialled=False)
    server = await loop.create_server(handler.accept, config.host, 0, ssl=tls)
    info = WorkerInfo(
        id=config.id,
        name=config.name,
        node=f"{socket.gethostname()}/{config.host}",
        pid=config.pid,
        address=f"{config.host}:{server.sockets[0].getsockname()[1]}",
        slots=slots,
        max_residents=config.max_residents,
        memory=memory,
        offers=offers,
        background_limit=permits.background_limit,
    )
    exit_when_stuck(loop)
    handler.watch_limits()
    handler.evict_from(images)

    async def open_lease() -> WorkerLease:
        return WorkerLease(await connect_redis(config.backend.redis_url), info)

    await keep_lease(open_lease, handler)


async def _classes_by_need(
    builds: StoredBuilds, classes: dict[str, SandboxClass], make: Callable[[Runsc], GvisorClass]
) -> dict[str, SandboxClass]:
    """A class for each build of gVisor that the cluster has. `classes` are those that exist, by build id."""
    build_ids = await builds.exchange()
    classes = {each: OtherBuild(partial(builds.get, each), make) for each in build_ids.values()} | classes
    return {need_of(name): classes[build_id] for name, build_id in build_ids.items()}


def _maps_all_users() -> bool:
    return sum(map(int, Path("/proc/self/uid_map").read_text().split()[2::3])) > 1


def main() -> None:
    config = msgspec.json.decode(sys.stdin.buffer.readline(), type=WorkerConfig)
    log_as_json(Path(config.directory, "logs", f"{config.name}.log"))
    os.umask(0o022)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    collect_less_often()
    try:
        uvloop.run(serve(config))
    except Exception as error:
        log.exception("the worker failed")
        print(as_user_error(error) or repr(error), flush=True)
    os._exit(1)  # Without waiting for threads: ending the namespace ends all that they wait for.


if __name__ == "__main__":
    main()
