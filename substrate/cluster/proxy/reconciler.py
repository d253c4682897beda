"""The Ray driver's part for proxies: one supervisor on each node that has workers, and on no other."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

from substrate.cluster.driver_protocol import ProxyProblem
from substrate.system.background import Background

PROXY_PREFIX = "proxy-"
CHECK_SECONDS = 2


class ProxyReconciler:
    """`options` gives Ray's options for a supervisor, by its name and its node's id."""

    def __init__(
        self,
        config: dict[str, Any],
        namespace: str,
        options: Callable[[str, str], dict[str, Any]],
        send: Callable[[ProxyProblem], object],
        background: Background,
    ) -> None:
        self._config, self._namespace = config | {"cluster": namespace}, namespace
        self._options, self._send, self._background = options, send, background
        self._wanted: dict[str, asyncio.Task[None]] = {}
        self._unwanted: dict[str, asyncio.Task[None]] = {}

    def reconcile(self, node_ids: Collection[str], existing: Collection[str]) -> None:
        wanted = {f"{PROXY_PREFIX}{id[:8]}": id for id in node_ids}
        for name in self._wanted.keys() - wanted.keys():
            self._wanted.pop(name).cancel()
        for name in wanted.keys() - self._wanted.keys():
            if retiring := self._unwanted.pop(name, None):
                retiring.cancel()
            self._wanted[name] = self._background.keep_running(partial(self._keep, name, wanted[name]))
        self._unwanted = {name: task for name, task in self._unwanted.items() if not task.done()}
        for name in set(existing) - wanted.keys() - self._unwanted.keys():
            self._unwanted[name] = self._background.start(self._retire(name))

    async def _keep(self, name: str, node_id: str) -> None:
        """Again and again, since a supervisor that Ray has restarted knows nothing."""
        import ray

        from substrate.cluster.proxy.supervisor import ProxySupervisor  # Not for an embedded cluster.

        config = self._config | {"name": name, "worker_prefix": f"worker-{node_id[:8]}-"}
        supervisor: Any = None
        reported = ""
        while True:
            try:
                create = ray.remote(ProxySupervisor).options(**self._options(name, node_id)).remote
                supervisor = supervisor or await asyncio.to_thread(create)
                problem = await supervisor.keep.remote(config)
            except Exception as error:  # Ray raises many types.
                supervisor, problem = None, str(error)
            if problem and problem != reported:
                self._send(ProxyProblem(name, problem))
            reported = problem
            await asyncio.sleep(CHECK_SECONDS)

    async def _retire(self, name: str) -> None:
        import ray

        with suppress(ValueError, ray.exceptions.RayActorError):  # It has gone already.
            supervisor = await asyncio.to_thread(ray.get_actor, name, self._namespace)
            while not await supervisor.drain.remote():
                await asyncio.sleep(CHECK_SECONDS)
            await asyncio.to_thread(ray.kill, supervisor)
