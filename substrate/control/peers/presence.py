"""Tells the leader which peers' processes are gone, as opposed to being between two links."""

from __future__ import annotations

import asyncio
import math
import secrets
from collections.abc import Callable
from typing import NamedTuple

from substrate.control.peers.hub import PeerHub
from substrate.control.peers.leader_link import LeaderLink
from substrate.net.rpc import Rpc

BEAT_SECONDS = 1.0
GONE_BEATS = 90  # Well past the time for which a parent lets its proxy stall.
FORGOTTEN_BEATS = 3600


class Heartbeat:
    """The peer's end. `owner` names its process, and so differs from that of any other with its name."""

    def __init__(self, name: str, leader: LeaderLink) -> None:
        self.owner, self._leader = f"{name}#{secrets.token_hex(4)}", leader
        leader.on_link.append(lambda rpc: rpc.notify("alive", self.owner))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            self._leader.notify("alive", self.owner)


class _Heard(NamedTuple):
    owner: str
    link: Rpc
    beat: int


class Presence:
    """The leader's end. It counts its own beats, and not seconds, so that its own stall blames no peer."""

    def __init__(self, hub: PeerHub) -> None:
        hub.handlers["alive"] = self._alive
        self.on_change: list[Callable[[], None]] = []  # Called whenever `is_gone` may have a new answer.
        self._heard: dict[str, _Heard] = {}  # By name.
        self._beats = 0

    def is_gone(self, owner: str) -> bool:
        """Whether the process has been replaced, or silent for long. In that case it may yet come back."""
        return self._silence(owner) > GONE_BEATS

    def is_forgotten(self, owner: str) -> bool:
        """Whether the process will never be heard from again."""
        return self._silence(owner) > FORGOTTEN_BEATS

    def _silence(self, owner: str) -> float:
        if heard := self._heard.get(_name(owner)):
            return self._beats - heard.beat if heard.owner == owner else math.inf
        return self._beats

    def is_latest_link(self, owner: str, link: Rpc) -> bool:
        heard = self._heard.get(_name(owner))
        return heard is not None and heard.link is link

    async def run(self) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            self._beats += 1
            oldest = self._beats - FORGOTTEN_BEATS
            self._heard = {name: heard for name, heard in self._heard.items() if heard.beat >= oldest}
            self._changed()

    def _alive(self, link: Rpc, owner: str) -> None:
        before, self._heard[_name(owner)] = self._heard.get(_name(owner)), _Heard(owner, link, self._beats)
        if before and before.link is not link:
            before.link.link.close()  # It may look open for a while yet.
        if not before or before.owner != owner:
            self._changed()

    def _changed(self) -> None:
        for callback in self.on_change:
            callback()


def _name(owner: str) -> str:
    return owner.rpartition("#")[0]
