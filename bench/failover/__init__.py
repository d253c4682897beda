"""Agents wait on model calls on three nodes, while the leader is killed and then each server is replaced.

It fails if a model call is lost, repeated or charged wrongly, or if a stream or a request through a process
that survives breaks. Its figures are the longest waits of requests to resident actors.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from bench.chaos.subject import retry
from bench.failover.agents import KEY, Agents, Model
from bench.failover.residents import Residents
from bench.harness import Bench
from bench.joined.node import Node
from bench.joined.site import PROXY_PORT, Site
from substrate.proto import control_pb2 as pb
from substrate.proto.control_pb2_grpc import ControlStub

NODES = 3
# Agents, how many actors a node keeps in memory, the mean seconds of a model call, and those of a calm.
FULL, QUICK = (64, 8, 30, 10), (8, 3, 6, 2)
TARGET_SECONDS = 1


def run(bench: Bench) -> None:
    count, room, thinking, calm = QUICK if bench.quick else FULL
    (folder := bench.scratch / "site").mkdir()
    model = Model(thinking)
    with ExitStack() as cleanup:
        site = cleanup.enter_context(Site(bench.s3, folder, NODES))
        site.start(slots=room)
        provider = cleanup.enter_context(site.provider(model.answer, KEY))
        cleanup.callback(model.finishing.set)
        token = _tenants_token(site.head)
        with site.head.connect() as client:
            residents = Residents(client, site, token)
            agents = Agents(client, provider.url, count, model)
        agents.start([partial(node.dial, PROXY_PORT) for node in site.nodes], token)

        def step(name: str, node: Node | None, action: Callable[[], None]) -> None:
            with residents.in_use(but=node) as waits:
                action()
                time.sleep(calm)
            agents.require_no_problem()
            name = f"{count} agents, {name}: the longest wait of a request to a resident actor"
            bench.compare(name, "s", max(waits), at_most=TARGET_SECONDS if node else None)

        step("no fault", None, lambda: None)
        step("the leader is killed", leader := _leader(site), partial(_kill, leader))
        left = list(site.nodes)
        while left:
            node = leader if (leader := _leader(site)) in left else left[0]
            role = "leads" if node is leader else "follows"
            left.remove(node)
            name = f"server {NODES - len(left)} of {NODES}, which {role}, is replaced"
            step(name, node, partial(_replace, node))

        with site.head.connect() as client:
            parked = agents.count_parked(client)
            calls = agents.finish(client)
            residents.require_no_rollback(client)
    bench.compare(f"{count} agents: model calls, each sent, relayed and charged once", "calls", calls)
    bench.compare(f"{count} agents: those parked at the end, with a call open", "agents", parked)


def _tenants_token(node: Node) -> str:
    """Unlike the administrator's, it can be revoked, so a proxy takes it only while it is in touch."""
    with node.connect() as client, client.endpoint.channel() as channel:
        request = pb.Token(atespace=client.atespace, name="clients")
        return str(ControlStub(channel).CreateToken(request, metadata=client.endpoint.metadata).secret)


def _leader(site: Site) -> Node:
    with site.head.connect() as client:
        pid = retry(client.cluster, "a server leads").pid
    return next(node for node in site.nodes if node.server and node.server.pid == pid)


def _kill(leader: Node) -> None:
    leader.kill_server()
    survivor = next(node for node in leader.site.nodes if node is not leader)
    with survivor.connect() as client:
        retry(client.cluster, "another server leads")
    leader.start_server()


def _replace(node: Node) -> None:
    node.stop_server()
    node.start_server()
