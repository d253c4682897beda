"""The process that is our Ray driver. It keeps the wanted workers running on every node.

It is apart from the server because Ray ends a driver whose head it loses. Arguments: the folder and the
address for `RayRuntime`. It reads a worker's configuration from stdin, reports on stdout, and ends when
stdin does.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Any, TextIO

from substrate.cluster.ray_runtime import RayRuntime
from substrate.errors import Error
from substrate.worker.supervisor import Supervisor

NODES_POLL_SECONDS = 2
MAX_RESTART_PAUSE = 10


class Driver:
    def __init__(self, config: dict[str, Any], reports: TextIO, *, private: bool) -> None:
        self._config, self._reports, self._private = config, reports, private
        self._keepers: dict[tuple[str, int], asyncio.Task[None]] = {}

    async def run(self) -> None:
        import ray

        while True:
            nodes = {
                node["NodeID"]: node for node in await asyncio.to_thread(ray.nodes) if _hosts_workers(node)
            }
            for place in [place for place in self._keepers if place[0] not in nodes]:
                self._keepers.pop(place).cancel()
            for node in nodes.values():
                for index in range(self._config["workers_on_node"]):
                    if (node["NodeID"], index) not in self._keepers:
                        self._keepers[node["NodeID"], index] = asyncio.create_task(self._keep(node, index))
            await asyncio.sleep(NODES_POLL_SECONDS)

    async def _keep(self, node: dict[str, Any], index: int) -> None:
        import ray

        name = f"worker-{index}" if self._private else f"worker-{node['NodeID'][:6]}-{index}"
        config = self._config | {
            "name": name,
            "host": "127.0.0.1" if self._private else node["NodeManagerAddress"],
        }
        options = {
            "name": name,
            "namespace": "ax-"
            + hashlib.sha256(self._config["backend"]["store_url"].encode()).hexdigest()[:12],
            "get_if_exists": True,
            "lifetime": "detached",
            "max_restarts": -1,
            "num_cpus": 0,
            "enable_task_events": False,
            "label_selector": {"ray.io/node-id": node["NodeID"]},
        }
        pause = 0.0
        while True:
            began, worker, reason = asyncio.get_running_loop().time(), "", ""
            try:
                supervisor: Any = await asyncio.to_thread(ray.remote(Supervisor).options(**options).remote)
                worker = await supervisor.start.remote(config)
                reason = await supervisor.wait.remote()
            except ray.exceptions.RayError as error:
                # The worker may be alive behind a partition, so its lease or its link must decide.
                worker, reason = "", "" if isinstance(error, ray.exceptions.RayActorError) else str(error)
            print(
                json.dumps({"name": name, "ended": worker, "reason": reason}), file=self._reports, flush=True
            )
            ran_well = asyncio.get_running_loop().time() - began > MAX_RESTART_PAUSE
            pause = 0.1 if ran_well else min(2 * pause + 0.1, MAX_RESTART_PAUSE)
            await asyncio.sleep(pause)


def _hosts_workers(node: dict[str, Any]) -> bool:
    """A head is kept free of work, as Ray advises, by giving it no CPUs."""
    return bool(node["Alive"] and node["Resources"].get("CPU"))


async def _drive(driver: Driver) -> None:
    running = asyncio.create_task(driver.run())
    asyncio.get_running_loop().add_reader(sys.stdin.fileno(), running.cancel)
    await asyncio.wait([running])
    if not running.cancelled():
        running.result()


def main() -> None:
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Ray prints to stdout.
    runtime = RayRuntime(Path(sys.argv[1]), sys.argv[2] or None)
    try:
        runtime.start()
        if line := sys.stdin.readline():
            asyncio.new_event_loop().run_until_complete(
                _drive(Driver(json.loads(line), reports, private=not sys.argv[2]))
            )
    except Error as error:
        print(json.dumps({"name": "Ray", "ended": "", "reason": str(error)}), file=reports, flush=True)
    finally:
        runtime.stop()
    os._exit(0)


if __name__ == "__main__":
    main()
