"""Faults of the proxy on the node that the operation concerns."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from bench.chaos.rig import BaseRig
from bench.chaos.scene import Fault, Scene, stalled


@contextmanager
def _kill(scene: Scene[BaseRig]) -> Iterator[None]:
    scene.victims.add(proxy := scene.rig.proxy_of(scene.worker))
    proxy.kill()
    yield


@contextmanager
def _pause(scene: Scene[BaseRig]) -> Iterator[None]:
    """Too briefly to cost a connection."""
    with stalled(scene.rig.proxy_of(scene.worker)):
        yield
        time.sleep(2)


@contextmanager
def _stall(scene: Scene[BaseRig]) -> Iterator[None]:
    scene.victims.add(proxy := scene.rig.proxy_of(scene.worker))
    with stalled(proxy):
        yield
        scene.lasts_past_edits()


@contextmanager
def _cut_off(scene: Scene[BaseRig]) -> Iterator[None]:
    scene.victims.add(proxy := scene.rig.proxy_of(scene.worker))
    with scene.rig.cut_off(proxy):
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
