"""Keeps one link open to each registered worker, and routes the workers' notifications."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import NoneType

from scheduler import Scheduler, Unreachable
from substrate.control.streams.sessions import Sessions
from substrate.control.workers.link import Result, WorkerLink
from substrate.protocol import messages
from substrate.system.background import Background

RECONCILE_SECONDS = 0.5
PRUNE_SECONDS = 60


class WorkerLinks:
    def __init__(
        self,
        key: bytes,
        scheduler: Scheduler,
        sessions: Sessions,
        on_timing: Callable[[messages.Timing], None],
    ) -> None:
        self._key, self._scheduler, self._sessions, self._on_timing = key, scheduler, sessions, on_timing
        self._dials: dict[str, asyncio.Task[WorkerLink | str]] = {}
        self._background = Background()

    async def get(self, worker: str) -> WorkerLink:
        """The link to a worker, dialled first if need be. Raises Unreachable."""
        dial = self._dialling(worker)
        link = dial.result() if dial.done() else await asyncio.shield(dial)
        if isinstance(link, str):
            raise Unreachable(link)
        return link

    async def call(self, worker: str, command: messages.Command, result: type[Result]) -> Result:
        return await (await self.get(worker)).call(command, result)

    def count(self) -> int:
        """How many workers are connected."""
        return sum(self._dialling(info.id).done() for info in self._scheduler.worker_infos())

    async def prune_caches(self) -> None:
        """Have workers drop collected data from their caches. One that is out of reach does so later."""

        async def prune(worker: str) -> None:
            with suppress(Unreachable, TimeoutError):
                async with asyncio.timeout(PRUNE_SECONDS):
                    await self.call(worker, messages.PruneCache(), NoneType)

        workers = self._scheduler.worker_infos()
        await asyncio.gather(*(prune(info.id) for info in workers if messages.CACHE_PRUNING in info.offers))

    async def run(self) -> None:
        """Dial the workers that join and hang up on those that leave, until cancelled."""
        try:
            while True:
                workers = {info.id for info in self._scheduler.worker_infos()}
                for worker in self._dials.keys() - workers:
                    dial = self._dials[worker]  # One that is still under way is closed in a later round.
                    if dial.done() and isinstance(link := dial.result(), WorkerLink):
                        link.close()
                for worker in workers:
                    self._dialling(worker)
                await asyncio.sleep(RECONCILE_SECONDS)
        finally:
            await self._background.cancel()

    def _dialling(self, worker: str) -> asyncio.Task[WorkerLink | str]:
        if worker not in self._dials:
            self._dials[worker] = self._background.start(self._dial(worker))
        return self._dials[worker]

    async def _dial(self, worker: str) -> WorkerLink | str:
        """The link, or why there is none."""
        info = self._scheduler.worker_info(worker)
        link = WorkerLink(self._key, partial(self._on_notification, worker), self._sessions.open_streams)
        policy = self._scheduler.policy
        try:
            if info is None:
                raise ConnectionError("it has left")
            periods = policy.freeze_after, policy.checkpoint_every
            await link.dial(info, messages.Hello(self._scheduler.term, *periods, has_proxies=True))
        except OSError as error:
            del self._dials[worker]
            return f"cannot reach the worker {info.name if info else worker}: {error or 'it does not answer'}"
        self._background.start(self._redial_when_lost(worker, link))
        return link

    async def _redial_when_lost(self, worker: str, link: WorkerLink) -> None:
        await link.run()
        del self._dials[worker]
        self._sessions.end_all_on(worker)
        self._dialling(worker)

    def _on_notification(self, worker: str, message: messages.Notification) -> None:
        match message:
            case messages.Frames(activation_id, data):
                self._sessions.receive(activation_id, data)
            case messages.Lost(activation_id, reason):
                self._sessions.lose(activation_id, reason)
            case messages.MemoryUse(activation_id, memory):
                self._scheduler.report_memory(activation_id, memory)
            case messages.SaveDue(activation_id):
                self._scheduler.save_due(activation_id)
            case messages.WakeWanted(activation_id):
                self._scheduler.wake_for_data(activation_id.actor)
            case messages.Captured(activation_id):
                if session := self._sessions.find(activation_id):
                    session.unpause()
            case messages.Stalled(activation_id, stalled):
                if session := self._sessions.find(activation_id):
                    session.set_stalled(stalled)
            case messages.Load(report):
                self._scheduler.report(worker, report)
            case messages.Timing():
                self._on_timing(message)
