"""The faults of workers, disks, the store and an embedded server, and the table of all faults."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from bench.chaos import joined_faults, proxy_faults, redis_faults
from bench.chaos.history import Violation
from bench.chaos.relay import Mode
from bench.chaos.rig import BaseRig, Rig, is_alive, python_processes_of, sandboxes_of
from bench.chaos.scene import Fault, Scene, stalled
from bench.chaos.stores import filled
from bench.chaos.subject import retry

STALE_COPY_SECONDS = 10


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def _kill_sandboxes(scene: Scene[BaseRig]) -> Iterator[None]:
    """The actor's, its neighbour's, and those that were created ahead of time, or Python's templates."""
    scene.victims.add(psutil.Process(scene.worker.pid))
    kill(sandboxes_of(scene.worker.pid) + python_processes_of(scene.worker.pid))
    yield


@contextmanager
def _kill_worker(scene: Scene[BaseRig]) -> Iterator[None]:
    scene.victims.add(worker := psutil.Process(scene.worker.pid))
    worker.kill()
    yield


@contextmanager
def _stall_worker(scene: Scene[BaseRig]) -> Iterator[None]:
    """Its sandboxes run on. It wakes once its actors have been given to another."""
    copies = sandboxes_of(scene.worker.pid) + python_processes_of(scene.worker.pid)
    scene.victims.add(worker := psutil.Process(scene.worker.pid))
    with stalled(worker):
        yield
        client = scene.rig.client
        retry(lambda: all(each.pid != scene.worker.pid for each in client.workers()), "the lease is revoked")
        time.sleep(1)
    deadline = time.monotonic() + STALE_COPY_SECONDS
    while stale := [each.pid for each in copies if is_alive(each)]:
        if time.monotonic() > deadline:
            raise Violation(f"stale copies of actors run on beside the current ones, in sandboxes {stale}")
        time.sleep(0.05)


@contextmanager
def _kill_server(scene: Scene[Rig]) -> Iterator[None]:
    """The controller, Redis, Ray and the workers go with it."""
    scene.hits_every_process()
    scene.rig.kill()
    yield
    scene.rig.start()


@contextmanager
def _kill_part_of_ray(program: str, scene: Scene[BaseRig]) -> Iterator[None]:
    if program != "gcs_server":  # Without the head alone, actors are suspended first.
        scene.victims.update(scene.rig.processes("substrate.worker"))
    scene.rig.processes(program)[0].kill()
    yield
    client = scene.rig.client
    retry(lambda: all(each.pid != scene.worker.pid for each in client.workers()), "Ray is started again")


@contextmanager
def _spoil_store(mode: Mode, scene: Scene[BaseRig]) -> Iterator[None]:
    with scene.rig.store.spoiled(mode):
        yield
        scene.lasts(3)
        time.sleep(0.3)  # For an upload that wrongly outlives its operation.


@contextmanager
def _fill_disk(scene: Scene[Rig]) -> Iterator[None]:
    scene.stops_redis = not scene.rig.sentinel  # Its own writes to this disk.
    with filled(scene.rig.disk):
        yield
        scene.lasts(1.5)


_EMBEDDED = ("embedded",)
FAULTS = {
    "kill-sandbox": Fault(_kill_sandboxes, 20, lossless=False),
    "kill-worker": Fault(_kill_worker, 14, lossless=False),
    "stall-worker": Fault(_stall_worker, 3, lossless=False),
    "kill-server": Fault(_kill_server, 4, lossless=False, needs=_EMBEDDED),
    "kill-driver": Fault(
        partial(_kill_part_of_ray, "substrate.cluster.ray_driver"), 1, lossless=False, needs=_EMBEDDED
    ),
    "kill-raylet": Fault(partial(_kill_part_of_ray, "raylet"), 1, lossless=False, needs=_EMBEDDED),
    "kill-ray-head": Fault(partial(_kill_part_of_ray, "gcs_server"), 1, lossless=True, needs=_EMBEDDED),
    "slow-store": Fault(partial(_spoil_store, "slow"), 5, lossless=True),
    "failing-store": Fault(partial(_spoil_store, "failing"), 6, lossless=True),
    "deaf-store": Fault(partial(_spoil_store, "deaf"), 5, lossless=True),
    "full-store": Fault(partial(_spoil_store, "full"), 7, lossless=True),
    "full-disk": Fault(_fill_disk, 10, lossless=True, needs=_EMBEDDED),
    **proxy_faults.FAULTS,
    **redis_faults.FAULTS,
    **joined_faults.FAULTS,
}
