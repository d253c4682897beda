"""A worker's links to its peers: the leader, other servers and proxies. It pauses them for a save."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from scheduler.fleet import ActivationId, Busy, Reason
from substrate.net.link import Link
from substrate.protocol import messages
from substrate.worker.activation import Activation
from substrate.worker.multiplexer import ANY_PROXY, Peer, refuse

log = logging.getLogger(__name__)

EXPIRY_SECONDS = 0.5
PAUSE_SECONDS = 30  # A peer that takes longer to stop sending is taken for dead.
CALL_SECONDS = 20  # What it may take beyond that, for a Python call to return.


@dataclass
class Peers:
    _activations: Mapping[ActivationId, Activation]  # A live view.
    _under_lease: Callable[[Callable[[], None]], None]
    _by_link: dict[Link, Peer] = field(default_factory=dict)
    _leader: Peer | None = None
    _leader_is_proxy: bool = True
    _proxies: list[Peer] = field(default_factory=list)  # The last takes new connections.
    _congested: set[Peer] = field(default_factory=set)
    _pausing: dict[tuple[Peer, ActivationId], asyncio.Future[str]] = field(default_factory=dict)

    def serving(self, role: str) -> Peer | None:
        if role == ANY_PROXY and not self._leader_is_proxy:
            return self._proxies[-1] if self._proxies else None
        return self._leader

    def add_leader(self, link: Link, hello: messages.Hello) -> None:
        self._leader, self._leader_is_proxy = self._add(link, messages.LEADER), not hello.has_proxies
        self._invite()

    def on_hello(self, link: Link, hello: messages.PeerHello) -> None:
        """A peer says it again to change its role, as a proxy does that drains."""
        peer = self._by_link.get(link) or self._add(link, hello.name)
        self._proxies = [each for each in self._proxies if each is not peer] + [peer] * hello.is_proxy
        self._invite()

    def remove(self, link: Link) -> None:
        if not (peer := self._by_link.pop(link, None)):
            return
        self._leader = None if self._leader is peer else self._leader
        self._proxies = [each for each in self._proxies if each is not peer]
        for activation in list(self._activations.values()):
            activation.multiplexer.drop(peer, time.monotonic())
        for (waited_for, _), answer in self._pausing.items():
            if waited_for is peer and not answer.done():
                answer.set_result("")
        self._set_congested(peer, False)
        self._invite()

    def on_pressure(self, link: Link, full: bool) -> None:
        if peer := self._by_link.get(link):
            self._set_congested(peer, full)

    def on_frames(self, link: Link, message: messages.Frames) -> None:
        if not (peer := self._by_link.get(link)):
            return
        activation = self._activations.get(message.activation_id)
        if activation and activation.state.is_usable:
            activation.multiplexer.from_peer(peer, message.data, message.streams, time.monotonic())
        else:
            refuse(peer, message.activation_id, message.data)

    def on_paused(self, link: Link, message: messages.Paused) -> None:
        if peer := self._by_link.get(link):
            answer = self._pausing.get((peer, message.activation_id))
            if answer and not answer.done():
                answer.set_result(message.refusal)

    async def pause(self, activation: Activation, reason: Reason) -> None:
        """Wait until no frame is on its way to the actor. Raises Busy if a peer needs it to stay."""
        multiplexer, id = activation.multiplexer, activation.activation_id
        if reason is Reason.IDLE and multiplexer.has_streams:
            raise Busy("it has connections open")
        multiplexer.pause()
        if not (peers := multiplexer.others):
            return
        answers = {(peer, id): asyncio.get_running_loop().create_future() for peer in peers}
        self._pausing |= answers
        multiplexer.tell(messages.Pause(id, reason))
        try:
            patience = PAUSE_SECONDS + CALL_SECONDS * activation.runner.only_serves_calls
            await asyncio.wait(answers.values(), timeout=patience)
            for link, peer in list(self._by_link.items()):
                if (answer := answers.get((peer, id))) and not answer.done():
                    log.warning("closing the link to %s, which does not answer", peer.name)
                    link.close()
                    self.remove(link)
        finally:
            for key in answers:
                del self._pausing[key]
        if refusal := next((each.result() for each in answers.values() if each.result()), ""):
            raise Busy(refusal)

    async def keep_expiring(self) -> None:
        while True:
            await asyncio.sleep(EXPIRY_SECONDS)
            self._under_lease(self._expire)

    def _expire(self) -> None:
        for activation in [each for each in self._activations.values() if each.multiplexer.is_waiting]:
            activation.multiplexer.expire(time.monotonic())

    def _add(self, link: Link, name: str) -> Peer:
        def send(message: messages.Message) -> None:
            # Also a guest that had no stream to this peer when the link filled up.
            if (
                peer in self._congested
                and isinstance(message, messages.Frames)
                and (activation := self._activations.get(message.activation_id))
            ):
                activation.set_reading(False)
            self._under_lease(lambda: link.send(message))

        peer = self._by_link[link] = Peer(name, send)
        return peer

    def _invite(self) -> None:
        for activation in self._activations.values():
            activation.multiplexer.invite()

    def _set_congested(self, peer: Peer, full: bool) -> None:
        """Stop reading the guests that write to a full link, so that the others go on."""
        if full == (peer in self._congested):
            return
        (self._congested.add if full else self._congested.discard)(peer)
        for activation in self._activations.values():
            activation.set_reading(not any(map(activation.multiplexer.has_streams_with, self._congested)))
