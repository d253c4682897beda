"""What a server and its Ray driver tell each other, one JSON object a line."""

from __future__ import annotations

from typing import Any

from msgspec import Struct


def worker_prefix(node_id: str) -> str:
    """How the names of a joined node's workers start."""
    return f"worker-{node_id[:8]}-"


class Message(Struct, tag=True):
    pass


class Keep(Message):
    """Keep workers with this `WorkerConfig` on every node. None leaves them to another server."""

    config: dict[str, Any] | None
    proxy_config: dict[str, Any] | None = None  # On a joined cluster, a `ProxyConfig` for every node.


class Grow(Message):
    """Ask the autoscaler for this many nodes beyond the present ones. Zero gives the request up."""

    nodes: int


class Release(Message):
    """Keep nothing on these nodes, and everything on all others."""

    nodes: frozenset[str]


class Retire(Message):
    """End an outdated worker, which is now empty."""

    name: str


class Nodes(Message):
    count: int  # Those that can host workers.
    names: set[str]  # The names of the workers that they should have.
    hosts: list[str]  # Of all of Ray's nodes, and so of every server.
    releasable: list[str] = []  # The ids of the counted nodes that are not the head, and run no server.


class Ended(Message):
    name: str
    worker: str  # The id of a worker that is known to have ended.
    reason: str


class ProxyProblem(Message):
    name: str
    problem: str


class Outdated(Message):
    """A worker runs with other settings or another release, or is one too many."""

    name: str


class Failing(Message):
    """The private Ray has lost a process that it needs, and will take the workers with it."""


Command = Keep | Grow | Release | Retire
Report = Nodes | Ended | ProxyProblem | Outdated | Failing
