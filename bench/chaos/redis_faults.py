"""Faults of Redis: of an embedded cluster's own, or of the primary under Sentinel."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress

import substrate
from bench.chaos.history import Violation
from bench.chaos.rig import BaseRig
from bench.chaos.scene import Fault, Scene, stalled
from bench.chaos.subject import retry
from substrate.proto import control_pb2 as pb


@contextmanager
def _kill(scene: Scene[BaseRig]) -> Iterator[None]:
    scene.stops_redis = True
    scene.rig.redis().kill()
    yield


@contextmanager
def _stall(scene: Scene[BaseRig]) -> Iterator[None]:
    with stalled(scene.rig.redis()):
        yield
        scene.lasts(1.5)


@contextmanager
def _fail_over(scene: Scene[BaseRig]) -> Iterator[None]:
    sentinel = scene.rig.sentinel
    assert sentinel
    scene.stops_redis = True
    sentinel.kill_primary()
    yield
    sentinel.fail_over()
    sentinel.bring_old_primary_back()
    retry(lambda: not scene.rig.call("Collect", pb.CollectRequest()).refused, "collection goes on")


@contextmanager
def _lose_writes(scene: Scene[BaseRig]) -> Iterator[None]:
    """The operation, the visits and the edits reach only the primary, which is then killed."""
    rig, sentinel = scene.rig, scene.rig.sentinel
    assert sentinel
    scene.stops_redis = scene.loses_writes = True
    scene.hits_every_process()
    durable = [each.history.durable for each in scene.subjects]
    sentinel.hold_replica_back()
    yield
    wait([scene.operation, *scene.meanwhile])
    for each, count in zip(scene.subjects, durable, strict=True):
        each.history.durable = count  # More may be lost, though not in silence.

    with ThreadPoolExecutor() as threads:
        reporting = threads.submit(_fail_over_and_await_report, scene)
        visiting = threads.submit(retry, lambda: _try_visits(scene) and reporting.done(), "it is reported")
        while wait([reporting], 0.05).not_done:
            scene.edits.try_token()
        reporting.result(), visiting.result()
    if not retry(lambda: rig.call("Collect", pb.CollectRequest()), "it answers").refused:
        raise Violation("snapshots were collected by records that had lost writes")
    scene.edits.try_token()

    retry(lambda: not rig.call("Collect", pb.CollectRequest(adopt=True)).refused, "the records are accepted")
    scene.edits.make()  # As the manual tells the administrator to.


def _fail_over_and_await_report(scene: Scene[BaseRig]) -> None:
    sentinel = scene.rig.sentinel
    assert sentinel
    sentinel.fail_over()
    sentinel.bring_old_primary_back()

    def is_reported() -> bool:
        return any(
            each.damage.affects == "the records" for each in scene.rig.call("Check", pb.CheckRequest())
        )

    retry(is_reported, "`ax check` reports the lost writes")


def _try_visits(scene: Scene[BaseRig]) -> bool:
    """They may fail, but the history lets none bring older state in silence."""
    for each in scene.subjects:
        with suppress(substrate.Error):
            each.try_visit()
    return True


FAULTS = {
    "kill-redis": Fault(_kill, 18, lossless=True, needs=("own-redis",)),
    "stall-redis": Fault(_stall, 5, lossless=True),
    "fail-over": Fault(_fail_over, 10, lossless=True, needs=("sentinel",)),
    # After a lost fork or delete, the actors themselves would differ.
    "lose-writes": Fault(
        _lose_writes, 4, lossless=False, needs=("sentinel",), operations=("suspend", "resume")
    ),
}
