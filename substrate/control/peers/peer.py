"""Builds the parts with which a proxy, or a server that need not lead, opens and serves actors' streams."""

from __future__ import annotations

from collections.abc import Callable

from redis.asyncio import Redis

from scheduler import Actor, Event, RedisRecords
from substrate.control.actors.open_calls import OpenCalls
from substrate.control.peers.attachments import Attachments
from substrate.control.peers.leader_link import LeaderLink
from substrate.control.peers.records import RecordCache
from substrate.control.peers.remote_scheduler import RemoteScheduler
from substrate.control.peers.roster import Listing
from substrate.control.peers.worker_links import PeerLinks
from substrate.control.streams.sessions import Sessions
from substrate.control.workers.python_calls import PythonCalls
from substrate.net.session import Service
from substrate.system.background import Background


class Peer:
    """No two live peers may share a `name`. A process that takes over another's kept streams takes its name.

    Others fill `services`, for the streams that guests open, and listen through `on_record` and `on_event`.
    Those two tell only of the actors that this peer has read.
    """

    def __init__(self, name: str, key: bytes, redis: Redis, python_calls: PythonCalls) -> None:
        self.name, self.python_calls = name, python_calls
        self.services: dict[str, Service] = {}
        self.on_record: list[Callable[[Actor], None]] = []
        self.on_event: list[Callable[[Event], None]] = []
        stored = RedisRecords(redis)
        self.leader = LeaderLink(key, redis, stored)
        self.listing = Listing(name, redis)
        self.leader.on_no_leader.append(self.listing.add)  # Before anything is read again.
        records = RecordCache(
            name, self.leader, stored, lambda id: id in self.sessions.by_actor, self._changed, self._happened
        )
        self.links = PeerLinks(
            name,
            key,
            self.leader,
            stored,
            lambda link, message: self.attachments.on_message(link, message),
            lambda worker_id: self.attachments.on_link_lost(worker_id),
        )
        self.scheduler = RemoteScheduler(self.leader, records, self.links, lambda: self.attachments)
        self.sessions: Sessions = Sessions(self.scheduler, lambda _: None, lambda: self.services)
        self.attachments: Attachments = Attachments(records, self.links, self.sessions, python_calls)
        self.open_calls = OpenCalls(self.scheduler)
        self.leader.on_link.append(lambda _: self.sessions.ask_for_wakes_again())
        self._background = Background()

    def start(self) -> None:
        self._background.keep_running(self.leader.run)
        self._background.keep_running(self.links.run)

    async def stop(self) -> None:
        await self.sessions.close()
        await self.attachments.background.cancel()
        await self._background.cancel()
        await self.listing.remove()

    def _changed(self, actor: Actor) -> None:
        self.attachments.on_record(actor)
        for listener in self.on_record:
            listener(actor)

    def _happened(self, event: Event) -> None:
        for part in (self.open_calls, self.sessions, self.attachments):
            part.on_event(event)
        self.sessions.unattached.clear()  # Only the leader attaches to every actor.
        for listener in self.on_event:
            listener(event)
