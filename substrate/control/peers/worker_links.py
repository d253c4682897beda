"""A peer's own links to workers, which carry only actors' frames. Each is dialled when it is first needed."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec

import scheduler
from scheduler import RedisRecords, WorkerInfo
from substrate.control.peers.leader_link import LeaderLink
from substrate.errors import Unavailable
from substrate.net.link import Link
from substrate.net.rpc import Rpc
from substrate.protocol import messages
from substrate.system.background import Background, is_cancelled
from substrate.system.singleflight import SingleFlight

REDIAL_SECONDS = 0.25
_DECODER = msgspec.msgpack.Decoder(messages.ToPeer)


class PeerLinks:
    def __init__(
        self,
        name: str,
        key: bytes,
        leader: LeaderLink,
        records: RedisRecords,
        on_message: Callable[[Link, messages.ToPeer], None],
        on_lost: Callable[[str], None],
    ) -> None:
        self._name, self._key, self._records = name, key, records
        self._on_message, self._on_lost = on_message, on_lost
        self.workers: dict[str, WorkerInfo] = {}
        self.reach_all = False  # A leader has named the workers, and none is of release 0.1.0.
        self._is_proxy_for: Callable[[WorkerInfo], bool] = lambda _: False
        self._links: dict[str, Link] = {}
        self._dials: SingleFlight[Link] = SingleFlight()
        self._changed = asyncio.Event()
        self._background = Background()
        leader.handlers["workers"] = self._set_workers

    def act_as_proxy_for(self, wanted: Callable[[WorkerInfo], bool]) -> None:
        """Take the new outbound connections of these workers' actors, and of no others'."""
        self._is_proxy_for = wanted
        for id, link in self._links.items():
            link.send(self._hello(self.workers[id]))
        self._changed.set()

    async def get(self, worker_id: str) -> Link:
        """Raises Unavailable."""
        return self._links.get(worker_id) or await self._dials.join(worker_id, partial(self._dial, worker_id))

    async def run(self) -> None:
        """Stay linked to the workers that this peer is a proxy for."""
        try:
            while not is_cancelled():
                for id, worker in self.workers.items():
                    if id not in self._links and self._is_proxy_for(worker):
                        self._background.start(self._try_dialling(id))
                self._changed.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), REDIAL_SECONDS)
        finally:
            await self._dials.close()
            await self._background.cancel()

    def _set_workers(self, _: Rpc, workers: list[WorkerInfo]) -> None:
        self.workers = {worker.id: worker for worker in workers}
        self.reach_all = all(messages.PEER_LINKS in worker.offers for worker in workers)
        for id in self._links.keys() - self.workers.keys():  # Its lease has ended.
            self._links.pop(id).close()
        self._changed.set()

    def _hello(self, worker: WorkerInfo) -> messages.PeerHello:
        return messages.PeerHello(self._name, self._is_proxy_for(worker))

    async def _try_dialling(self, worker_id: str) -> None:
        with suppress(Unavailable):
            await self.get(worker_id)

    async def _dial(self, worker_id: str) -> Link:
        link = Link(self._key, _DECODER, lambda message: self._on_message(link, message), dialled=True)
        try:
            if worker_id not in self.workers:
                registered = {each.info.id: each.info for each in await self._records.registrations()}
                self.workers = self.workers | registered
            if not (worker := self.workers.get(worker_id)):
                raise ConnectionError("it has left")
            if messages.PEER_LINKS not in worker.offers:
                raise ConnectionError("it is of an older release, and is about to be replaced")
            await link.dial(worker.address)
        except (OSError, scheduler.Unavailable) as error:
            raise Unavailable(f"cannot reach the actor's worker: {error or 'it does not answer'}") from None
        self.workers[worker_id], self._links[worker_id] = worker, link
        link.send(self._hello(worker))
        self._background.start(self._watch(worker_id, link))
        return link

    async def _watch(self, worker_id: str, link: Link) -> None:
        try:
            await link.closed.wait()
        finally:
            link.close()
            if self._links.get(worker_id) is link:
                del self._links[worker_id]
        self._on_lost(worker_id)
