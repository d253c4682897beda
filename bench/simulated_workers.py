"""Workers that speak the link protocol to a real server, and whose steps take no time.

Their actors are HTTP servers that answer every request at once, and have changed at every save. No sandbox
runs and nothing is uploaded, but each snapshot is entered in the real catalog.
"""

from __future__ import annotations

import asyncio
import itertools
import os
import time
from collections import deque
from dataclasses import dataclass, field

import msgspec
from redis.asyncio import Redis

from scheduler import ActivationId, Resident, Saved, Started, WorkerInfo, WorkerLease
from scheduler.fleet import Report, Usage
from snapshot import Location, Publication
from substrate.guest import frames
from substrate.net.link import Link
from substrate.protocol import messages
from substrate.storage.catalog import RedisCatalog
from substrate.system.background import Background
from substrate.worker.load_reporter import REPORT_SECONDS

ACTOR_BYTES, PACK_BYTES = 32 << 20, 128 << 10
LEASE_SECONDS = 3600  # So that no worker need renew.
NEEDS = frozenset({"simulated"})
# As on a real worker, an idle actor is frozen after a second, and its use is reported for one more.
FROZEN_AFTER, AT_REST_AFTER = 1.0, 2.0
# For `sitecustomize.py`. It stands in for a server's Ray driver, so that Ray and real workers never start.
WITHOUT_RAY = """
import os, sys
if "substrate.cluster.ray_driver" in sys.orig_argv:
    print('{"type": "Nodes", "count": 1, "names": [], "places": [], "hosts": []}', flush=True)
    sys.stdin.read()
    os._exit(0)
"""

_DECODER = msgspec.msgpack.Decoder(messages.ToWorker)
_REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
_WAKE = messages.Timing("wake", "gvisor", "cached", dict.fromkeys(("checkout", "sandbox"), 0.1))
_SUSPEND = messages.Timing(
    "suspend", "gvisor", "", dict.fromkeys(("queue", "barrier", "checkpoint", "upload"), 0.1)
)


@dataclass
class _Sandbox:
    name: str
    peers: set[Link] = field(default_factory=set)  # Those attached, other than the leader.


class SimulatedWorkers:
    def __init__(self, redis: Redis, key: bytes) -> None:
        self.key, self.background = key, Background()
        self.parked: deque[str] = deque()  # Actors' names. Each joins when its eviction has been committed.
        self.starts = self.evictions = 0
        self._redis, self._catalog = redis, RedisCatalog(redis)
        self._binding, self._writer, self._serials = "", os.urandom(8), itertools.count(1)

    async def add(self, name: str, slots: int, residents: dict[ActivationId, str]) -> None:
        """Start a worker that holds these actors, by name. It holds one actor for each slot."""
        worker = _Worker(self, 2 * slots * ACTOR_BYTES, residents)
        server = await asyncio.get_running_loop().create_server(worker.accept, "127.0.0.1", 0)
        self.background.start(worker.keep_reporting()).add_done_callback(lambda _: server.close())
        address, offers = f"127.0.0.1:{server.sockets[0].getsockname()[1]}", NEEDS | {messages.PEER_LINKS}
        info = WorkerInfo(name, name, name, 1, address, slots, worker.memory, offers, max_residents=slots)
        await WorkerLease(self._redis, info, LEASE_SECONDS).register()

    async def publish(self, snapshot: str) -> None:
        self._binding = self._binding or (await self._catalog.state()).binding or ""
        pack = self._writer + next(self._serials).to_bytes(4)
        await self._catalog.register(self._binding, pack, PACK_BYTES, [snapshot], 0)
        publication = Publication(snapshot, Location(pack, 0, 1), {pack: PACK_BYTES}, [])
        if await self._catalog.publish([publication]) != [True]:
            raise RuntimeError(f"the catalog refused the snapshot {snapshot}")


class _Worker:
    def __init__(self, fleet: SimulatedWorkers, memory: int, residents: dict[ActivationId, str]) -> None:
        self._fleet, self.memory = fleet, memory
        self._sandboxes = {id: _Sandbox(name) for id, name in residents.items()}
        self._started_at: dict[ActivationId, float] = {}  # Of those whose use is still reported.
        self._pausing: dict[tuple[Link, ActivationId], asyncio.Future[str]] = {}
        self._leader: Link | None = None
        self._takes_reports = False

    def accept(self) -> Link:
        link: Link = Link(self._fleet.key, _DECODER, lambda each: self._on_message(link, each), dialled=False)
        return link

    async def keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            now = time.monotonic()
            ages = {id: now - at for id, at in self._started_at.items() if id in self._sandboxes}
            self._started_at = {id: now - age for id, age in ages.items() if age < AT_REST_AFTER}
            if self._leader and self._takes_reports:
                grown = ACTOR_BYTES + (1 << 20)
                usage = [Usage(id, grown, 0.01, 0.0, age > FROZEN_AFTER, False) for id, age in ages.items()]
                oldest = max(ages.values(), default=0.0)
                self._leader.send(messages.Load(Report(self.memory, oldest, 0, 0, usage)))

    def _on_message(self, link: Link, message: messages.ToWorker) -> None:
        match message:
            case messages.Frames(id, data):
                self._on_frames(link, id, data)
            case messages.Call(number, messages.Save() as save):
                self._fleet.background.start(self._save(link, number, save))
            case messages.Call(number, command):
                _reply(link, number, self._perform(link, command))
            case messages.Paused(id, refusal):
                self._pausing.pop((link, id)).set_result(refusal)
            case messages.Hello():
                self._leader, self._takes_reports = link, message.takes_reports

    def _on_frames(self, link: Link, id: ActivationId, data: bytes) -> None:
        answer = b""
        for kind, number, _ in frames.Decoder().feed(data):
            if kind == frames.ATTACH and id not in self._sandboxes and link is not self._leader:
                link.send(messages.Parked(id))
            elif kind == frames.ATTACH:
                answer += frames.encode(frames.ATTACHED, number, b'{"kept": false}')
                if link is not self._leader:
                    self._sandboxes[id].peers.add(link)
            elif kind == frames.DATA:
                answer += frames.encode(frames.DATA, number, _REPLY) + frames.encode(frames.END, number)
        if answer:
            link.send(messages.Frames(id, answer))

    def _perform(self, link: Link, command: messages.Command) -> object:
        match command:
            case messages.Start(launch):
                self._sandboxes[launch.activation_id] = _Sandbox(launch.name)
                self._started_at[launch.activation_id] = time.monotonic()
                self._fleet.starts += 1
                link.send(_WAKE)
                return messages.Woken(Started("cached", ACTOR_BYTES), booted=False)
            case messages.Release(id, committed) if committed:
                sandbox = self._sandboxes.pop(id)
                for peer in sandbox.peers:
                    peer.send(messages.Parked(id))
                self._fleet.evictions += 1
                self._fleet.parked.append(sandbox.name)
            case messages.ListResidents():
                return [Resident(id, False, ACTOR_BYTES) for id in self._sandboxes]
        return None

    async def _save(self, link: Link, number: int, save: messages.Save) -> None:
        id, answers = save.activation_id, []
        for peer in (peers := list(self._sandboxes[id].peers)):
            answers.append(answer := asyncio.get_running_loop().create_future())
            self._pausing[peer, id] = answer
            peer.send(messages.Pause(id, save.reason))
        if refusal := "".join([await answer for answer in answers]):
            for peer in peers:
                peer.send(messages.Resume(id))
            _reply(link, number, None, messages.Fault("Busy", refusal))
            return
        await self._fleet.publish(save.snapshot)
        link.send(_SUSPEND)
        _reply(link, number, Saved(True, NEEDS, False, ACTOR_BYTES, ACTOR_BYTES, PACK_BYTES))


def _reply(link: Link, number: int, result: object, fault: messages.Fault | None = None) -> None:
    link.send(messages.Reply(number, msgspec.Raw(msgspec.msgpack.encode(result)), fault))
