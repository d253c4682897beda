"""A joined cluster that can be hurt: three nodes, each with a server, a proxy and a worker, on Sentinel."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

import psutil

from bench.chaos.rig import BaseRig, Router, descendants, proxies_of
from bench.chaos.stores import RelayedS3
from bench.chaos.subject import retry
from bench.joined.node import Node
from bench.joined.site import PROXY_PORT, SERVICES, Site
from bench.seaweed import S3Server
from bench.sentinel import Replicated
from substrate.client.endpoint import Endpoint
from substrate.proto.control_pb2 import Worker


class JoinedRig(BaseRig):
    """Its client uses the first node's server, which leads only at times."""

    workers = 3

    def __init__(self, s3: S3Server, folder: Path, sabotage: str = "") -> None:
        super().__init__(folder, sabotage)
        self._s3 = s3

    def _set_up(self, cleanup: ExitStack) -> Endpoint:
        (folder := self._folder / "site").mkdir()
        site = Site(self._s3, folder, self.workers, {"PYTHONPATH": str(self._wires)})
        self.site = cleanup.enter_context(site)
        self.store = RelayedS3(self._s3, site.relays["s3"])
        self.sentinel = cleanup.enter_context(
            Replicated(self._folder, host=SERVICES, enter=site.switch.command())
        )
        site.start(**self._settings())
        with site.head.connect() as client:
            retry(lambda: len(client.workers()) == self.workers, "every node has a worker")
            return client.endpoint

    def processes(self, program: str = "") -> list[psutil.Process]:
        parents = [parent for node in self.site.nodes for parent in (node.ray, node.server) if parent]
        return [found for parent in parents for found in descendants(parent.pid, program)]

    def routers(self) -> list[Router]:
        routers = []
        for node in self.site.nodes:
            if len(proxies := _proxies_on(node)) != 1 or not node.is_healthy():
                return []
            routers += [
                Router(f"the proxy on {node.address}", proxies[0], partial(node.dial, PROXY_PORT)),
                Router(
                    f"the server on {node.address}",
                    server_on(node),
                    partial(node.dial, self.site.router_port),
                ),
            ]
        return routers

    def proxy_of(self, worker: Worker) -> psutil.Process:
        return _proxies_on(self.node_of(worker))[0]

    def offered(self, port: int) -> AbstractContextManager[tuple[str, int]]:
        return self.site.offered(("127.0.0.1", port))

    def node_of(self, worker: Worker) -> Node:
        return next(node for node in self.site.nodes if worker.address.startswith(f"{node.address}:"))

    def leader(self, asked: Node | None = None) -> Node:
        def find() -> list[Node]:
            with (asked or self.site.head).connect() as client:
                pid = client.cluster().pid
            return [node for node in self.site.nodes if node.server and node.server.pid == pid]

        return retry(find, "a server leads")[0]


def server_on(node: Node) -> psutil.Process:
    assert node.server
    return psutil.Process(node.server.pid)


def _proxies_on(node: Node) -> list[psutil.Process]:
    return proxies_of(node.ray.pid) if node.ray else []
