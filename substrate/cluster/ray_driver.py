"""The process that is our Ray driver. It keeps the wanted workers and proxies running on every node.

It is apart from the server because Ray ends a driver whose head it loses. Arguments: the folder and the
address for `RayRuntime`. It takes commands on stdin, reports on stdout, and ends when stdin does.
"""

from __future__ import annotations

import asyncio
import hashlib
import logging
import math
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import psutil
from filelock import FileLock, Timeout

from substrate.cluster import driver_protocol, server_nodes
from substrate.cluster.proxy.reconciler import PROXY_PREFIX, ProxyReconciler
from substrate.cluster.ray_runtime import STOP_SECONDS, RayRuntime
from substrate.errors import Error
from substrate.system.background import Background, until_one_ends
from substrate.system.json_logging import log_as_json
from substrate.worker.supervisor import Supervisor

log = logging.getLogger(__name__)

NODES_POLL_SECONDS = 2
PROCESS_POLL_SECONDS = 0.5
MAX_RESTART_PAUSE = 10
VITAL_PROGRAMS = ("gcs_server", "raylet")

Node = dict[str, Any]
Send = Callable[[driver_protocol.Report], object]


class WorkerReconciler:
    """Keeps each wanted worker running, and retires each that is not wanted, with a task for each."""

    def __init__(
        self, config: dict[str, Any], proxy_config: dict[str, Any] | None, send: Send, *, private: bool
    ) -> None:
        self._send, self._private = send, private
        identity = config["backend"]["store_url"].rstrip("/") + config["backend"]["key"]
        self._namespace = "ax-" + hashlib.sha256(identity.encode()).hexdigest()[:12]
        self._config: dict[str, Any] = config | {"cluster": self._namespace}
        self.wanted: dict[str, asyncio.Task[None]] = {}
        self._unwanted: dict[str, asyncio.Task[None]] = {}
        self._emptied: dict[str, asyncio.Event] = {}
        self.background = Background()
        self._proxies = (
            ProxyReconciler(proxy_config, self._namespace, self._options, send, self.background)
            if proxy_config
            else None
        )

    def reconcile(self, nodes: list[Node], named: list[dict[str, str]]) -> None:
        wanted = {
            f"worker-{index}"
            if self._private
            else f"{driver_protocol.worker_prefix(node['NodeID'])}{index}": node
            for node in nodes
            for index in range(self._config["workers_on_node"])
        }
        for name in self.wanted.keys() - wanted.keys():
            self.wanted.pop(name).cancel()
        for name in wanted.keys() - self.wanted.keys():
            self.wanted[name] = self.background.keep_running(partial(self._keep, name, wanted[name]))
        self._unwanted = {name: task for name, task in self._unwanted.items() if not task.done()}
        existing = {actor["name"] for actor in named if actor["namespace"] == self._namespace}
        proxies = {name for name in existing if name.startswith(PROXY_PREFIX)}
        for name in existing - proxies - wanted.keys() - self._unwanted.keys():
            self._unwanted[name] = self.background.start(self._retire(name))
        if self._proxies:
            self._proxies.reconcile([node["NodeID"] for node in nodes], proxies)

    def emptied(self, name: str) -> None:
        if waiting := self._emptied.pop(name, None):
            waiting.set()

    def grow(self, more: int, nodes: list[Node]) -> None:
        """Ask Ray's autoscaler for more nodes. Zero withdraws the cluster's one request, if it is ours."""
        from ray.autoscaler.sdk import request_resources
        from ray.experimental import internal_kv

        if more:
            cpus = [node["Resources"]["CPU"] for node in nodes]
            internal_kv._internal_kv_put("asked", "yes", namespace=self._namespace)
            request_resources(num_cpus=math.ceil(sum(cpus) + more * min(cpus, default=1)))
        elif internal_kv._internal_kv_exists("asked", namespace=self._namespace):
            request_resources(num_cpus=0)
            internal_kv._internal_kv_del("asked", namespace=self._namespace)

    def _options(self, name: str, node_id: str) -> dict[str, Any]:
        """Ray's options for a supervisor."""
        return {
            "name": name,
            "namespace": self._namespace,
            "get_if_exists": True,
            "lifetime": "detached",
            "max_restarts": -1,
            "num_cpus": 0,
            "enable_task_events": False,
            "label_selector": {"ray.io/node-id": node_id},
        }

    async def _keep(self, name: str, node: Node) -> None:
        import ray

        host = "127.0.0.1" if self._private else node["NodeManagerAddress"]
        config = self._config | {"name": name, "host": host}
        options = self._options(name, node["NodeID"])
        pause = 0.0
        while True:
            began = asyncio.get_running_loop().time()
            try:
                supervisor: Any = await asyncio.to_thread(ray.remote(Supervisor).options(**options).remote)
                if worker := await supervisor.start.remote(config):
                    self._send(driver_protocol.Ended(name, worker, await supervisor.wait.remote()))
                else:
                    await self._retire(name)
            except Exception as error:  # Ray raises many types.
                # The worker may be alive behind a partition, so its lease or its link must decide.
                reason = "" if isinstance(error, ray.exceptions.RayActorError) else str(error)
                self._send(driver_protocol.Ended(name, "", reason))
            ran_well = asyncio.get_running_loop().time() - began > MAX_RESTART_PAUSE
            pause = 0.1 if ran_well else min(2 * pause + 0.1, MAX_RESTART_PAUSE)
            await asyncio.sleep(pause)

    async def _retire(self, name: str) -> None:
        """Have the server drain a worker, and then kill its supervisor, whose own code may be old."""
        import ray

        emptied = self._emptied[name] = asyncio.Event()
        self._send(driver_protocol.Outdated(name))
        await emptied.wait()
        with suppress(ValueError):  # It has gone already.
            await asyncio.to_thread(lambda: ray.kill(ray.get_actor(name, self._namespace)))


class Driver:
    def __init__(self, send: Send, *, private: bool) -> None:
        self._send, self._private = send, private
        self._reconciler: WorkerReconciler | None = None
        self._growth: int | None = None  # What Ray has yet to hear.
        self._released: frozenset[str] = frozenset()
        self._commanded = asyncio.Event()
        self._background = Background()

    async def run(self) -> None:
        if self._private:
            self._background.keep_running(self._watch_ray_processes)
        try:
            await until_one_ends(self._read_commands(), self._follow_nodes())
        finally:
            await self._background.cancel()

    async def _read_commands(self) -> None:
        lines = asyncio.StreamReader(limit=1 << 24)
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(lines), sys.stdin
        )
        decoder = msgspec.json.Decoder(driver_protocol.Command)
        async for line in lines:
            match decoder.decode(line):
                case driver_protocol.Keep(config, proxy):
                    earlier = self._reconciler
                    self._reconciler = (
                        WorkerReconciler(config, proxy, self._send, private=self._private) if config else None
                    )
                    if earlier:
                        await earlier.background.cancel()
                    self._growth = None if self._private else 0  # An earlier leader may have asked.
                    self._released = frozenset()
                case driver_protocol.Release(released):
                    self._released = released
                case driver_protocol.Grow(nodes):
                    self._growth = nodes
                case driver_protocol.Retire(name) if self._reconciler:
                    self._reconciler.emptied(name)
            self._commanded.set()

    async def _follow_nodes(self) -> None:
        import ray

        while True:
            self._commanded.clear()
            try:
                known = await asyncio.to_thread(ray.nodes)
                nodes = [node for node in known if _hosts_workers(node)]
                hosts = [node["NodeManagerAddress"] for node in known if node["Alive"]]
                releasable = [] if self._private else await asyncio.to_thread(server_nodes.releasable, nodes)
                if reconciler := self._reconciler:
                    named: Any = await asyncio.to_thread(ray.util.list_named_actors, all_namespaces=True)
                    if reconciler is self._reconciler:
                        reconciler.reconcile([n for n in nodes if n["NodeID"] not in self._released], named)
                    if (growth := self._growth) is not None:
                        await asyncio.to_thread(reconciler.grow, growth, nodes)
                        self._growth = None if self._growth == growth else self._growth
                self._send(
                    driver_protocol.Nodes(
                        len(nodes), set(reconciler.wanted if reconciler else ()), hosts, releasable
                    )
                )
            except (ray.exceptions.RayError, OSError) as error:  # Its head may come back.
                log.warning("Ray does not answer: %s", error)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._commanded.wait(), NODES_POLL_SECONDS)

    async def _watch_ray_processes(self) -> None:
        """Report the death of a vital process. Ray would take a minute, and end the workers unwarned."""
        with suppress(psutil.NoSuchProcess):
            vital = [each for each in psutil.Process().children(recursive=True) if _is_vital(each)]
            while all(each.status() != psutil.STATUS_ZOMBIE for each in vital):
                await asyncio.sleep(PROCESS_POLL_SECONDS)
        self._send(driver_protocol.Failing())


def _is_vital(process: psutil.Process) -> bool:
    try:
        return process.name() in VITAL_PROGRAMS
    except psutil.NoSuchProcess:
        return False


def _hosts_workers(node: Node) -> bool:
    """Whether a node is alive and has CPUs. Ray advises giving a head none, to keep it free of work."""
    return bool(node["Alive"] and node["Resources"].get("CPU"))


def main() -> None:
    reports = os.dup(1)
    os.dup2(2, 1)  # Ray prints to stdout.

    def send(report: driver_protocol.Report) -> None:
        with suppress(BrokenPipeError):
            os.write(reports, msgspec.json.encode(report) + b"\n")

    folder, address = Path(sys.argv[1]), sys.argv[2]
    log_as_json(folder.with_name("logs") / "ray-driver.log")
    runtime = RayRuntime(folder, address)
    try:
        if not address:  # The driver of a killed server may still be ending its Ray.
            with suppress(Timeout), FileLock(folder / "owner.lock", timeout=STOP_SECONDS):
                pass
        runtime.start()
        asyncio.new_event_loop().run_until_complete(Driver(send, private=not address).run())
    except Error as error:
        send(driver_protocol.Ended("Ray", "", str(error)))
    except Exception:
        log.exception("the driver failed")
    finally:
        runtime.stop()
    os._exit(0)  # Without waiting for threads that Ray may never answer.


if __name__ == "__main__":
    main()
