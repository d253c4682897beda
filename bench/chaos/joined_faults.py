"""Faults of a joined cluster's servers and network."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from bench.chaos.joined_rig import JoinedRig, server_on
from bench.chaos.rig import descendants
from bench.chaos.scene import Fault, Scene, stalled
from bench.chaos.subject import retry
from bench.joined.node import Node

Choice = Callable[[Scene[JoinedRig]], Node]


def _leader(scene: Scene[JoinedRig]) -> Node:
    return scene.rig.leader()


def _follower(scene: Scene[JoinedRig]) -> Node:
    leader = scene.rig.leader()
    followers = [node for node in scene.rig.site.nodes if node is not leader]
    return followers[scene.number % len(followers)]


def _await_successor(rig: JoinedRig, node: Node) -> None:
    other = next(each for each in rig.site.nodes if each is not node)
    retry(lambda: rig.leader(other) is not node, "another server leads")


@contextmanager
def _kill_server(choose: Choice, scene: Scene[JoinedRig]) -> Iterator[None]:
    scene.victims.add(server_on(node := choose(scene)))
    node.kill_server()
    yield
    _await_successor(scene.rig, node)
    node.start_server()


@contextmanager
def _replace_server(choose: Choice, scene: Scene[JoinedRig]) -> Iterator[None]:
    """As a deploy does. The connection through it outlasts its drain."""
    scene.victims.add(server := server_on(node := choose(scene)))
    server.terminate()
    yield
    node.stop_server()
    node.start_server()


@contextmanager
def _stall_leader(scene: Scene[JoinedRig]) -> Iterator[None]:
    """It wakes once another leads."""
    with stalled(server_on(node := _leader(scene))):
        yield
        _await_successor(scene.rig, node)


@contextmanager
def _cut_node(scene: Scene[JoinedRig]) -> Iterator[None]:
    """With its server, proxy and worker. Never the first, which has Ray's head and our client."""
    rig = scene.rig
    node = rig.site.nodes[-1] if rig.node_of(scene.worker) is rig.site.head else rig.node_of(scene.worker)
    assert node.ray
    scene.victims.update([server_on(node), *descendants(node.ray.pid)])
    node.set_cable("down")
    try:
        yield
        retry(lambda: node not in map(rig.node_of, rig.client.workers()), "the lease is revoked")
        scene.lasts_past_edits()
    finally:
        node.set_cable("up")


_JOINED = ("joined",)
FAULTS = {
    "kill-leader": Fault(partial(_kill_server, _leader), 10, lossless=True, needs=_JOINED),
    "stall-leader": Fault(_stall_leader, 10, lossless=True, needs=_JOINED),
    "kill-follower": Fault(partial(_kill_server, _follower), 3, lossless=True, needs=_JOINED),
    "replace-leader": Fault(partial(_replace_server, _leader), 4, lossless=True, needs=_JOINED),
    "replace-follower": Fault(partial(_replace_server, _follower), 2, lossless=True, needs=_JOINED),
    "cut-node": Fault(_cut_node, 3, lossless=False, needs=_JOINED),
}
