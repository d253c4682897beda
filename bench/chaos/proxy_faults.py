"""Faults of the proxy on the node that the operation concerns."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from bench.chaos.rig import BaseRig
from bench.chaos.scene import Fault, Scene, stalled
from substrate.worker.peers import PAUSE_SECONDS


@contextmanager
def _kill(scene: Scene[BaseRig]) -> Iterator[None]:
    scene.victims.add(proxy := scene.rig.proxy_of(scene.worker))
    proxy.kill()
    yield


@contextmanager
def _pause(scene: Scene[BaseRig]) -> Iterator[None]:
    """Too briefly to be cut off."""
    with stalled(scene.rig.proxy_of(scene.worker)):
        yield
        time.sleep(2)


@contextmanager
def _stall(scene: Scene[BaseRig]) -> Iterator[None]:
    """Until it has been cut off. It keeps its connections, unless a save has stopped waiting for it."""
    with stalled(proxy := scene.rig.proxy_of(scene.worker)):
        yield
        scene.lasts_past_edits()
    if time.monotonic() - scene.struck_at > PAUSE_SECONDS:
        scene.victims.add(proxy)


@contextmanager
def _cut_off(scene: Scene[BaseRig]) -> Iterator[None]:
    with scene.rig.cut_off(scene.rig.proxy_of(scene.worker)):
        yield
        scene.lasts_past_edits()


@contextmanager
def _drain(scene: Scene[BaseRig]) -> Iterator[None]:
    """It must keep its connections, and end once they have."""
    scene.rig.proxy_of(scene.worker).terminate()
    yield


FAULTS = {
    "kill-proxy": Fault(_kill, 14, lossless=True, needs=("gvisor",)),
    "pause-proxy": Fault(_pause, 6, lossless=True),
    "stall-proxy": Fault(_stall, 2, lossless=True),
    "cut-off-proxy": Fault(_cut_off, 3, lossless=True),
    "drain-proxy": Fault(_drain, 10, lossless=True, needs=("joined", "gvisor")),
}
