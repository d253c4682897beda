"""A simulated worker with the real links, peers and multiplexers. Its guests take numbers on any stream."""

import asyncio
from collections import deque
from copy import deepcopy
from functools import partial
from types import SimpleNamespace

import msgspec

from scheduler import Reason
from substrate.guest import frames
from substrate.net.link import Link
from substrate.protocol import messages
from substrate.worker.multiplexer import Multiplexer
from substrate.worker.peers import Peers
from tests.scheduler.fakes.clock import now
from tests.scheduler.fakes.network import HOST, Process
from tests.scheduler.fakes.worker import FakeWorker

KEY = b"k" * 32
_DECODER = msgspec.msgpack.Decoder(messages.ToWorker)


class Guest:
    """It stands in for the worker's `Activation` too. It answers a number with its epoch and rollbacks."""

    runner = SimpleNamespace(only_serves_calls=False)

    def __init__(self, worker, box, rollbacks):
        self._worker, self._box, self._rollbacks = worker, box, rollbacks
        self.activation_id, self.inbox, self.lock = box.id, deque(), asyncio.Lock()
        self.multiplexer = Multiplexer(
            box.id, box.launch.incarnation, worker.peers.serving, self._receive, lambda: box.frozen
        )

    @property
    def state(self):
        return self._box.state

    def set_reading(self, _):
        pass

    def _receive(self, data, _):
        for kind, number, payload in frames.Decoder().feed(data):
            if kind == frames.ATTACH:
                answer = frames.encode(frames.ATTACHED, number, b'{"kept": true}')
                asyncio.get_running_loop().call_soon(self.multiplexer.from_guest, answer, now())
            elif kind == frames.DATA:
                self.inbox.append((number, int(payload)))
                self._worker.world.spawn(self.take_inbox())

    async def take_inbox(self):
        while self.inbox and await self._worker.deliver(self.activation_id):
            while self.inbox:
                stream, value = self.inbox.popleft()
                self._worker.world.on_number(self._box, self._rollbacks, value)
                reply = b"%d %d %d" % (value, self.activation_id.epoch, self._rollbacks)
                self.multiplexer.from_guest(frames.encode(frames.DATA, stream, reply), now())


class PeeredWorker(FakeWorker):
    def __init__(self, world, info):
        self._port = world.network.free_port()
        offers = info.offers | {messages.PEER_LINKS}
        super().__init__(world, msgspec.structs.replace(info, address=f"{HOST}:{self._port}", offers=offers))
        self.guests, self._deferred = {}, deque()
        self.peers, self.process = Peers(self.guests, self._under_lease), Process()
        self._serving = self.process.run(self._serve())

    async def _serve(self):
        await self.world.network.create_server(self._accept, HOST, self._port)
        await self.peers.keep_expiring()

    def _accept(self):
        async def remove_when_closed():
            await link.closed.wait()
            self._under_lease(partial(self.peers.remove, link))

        def on_message(message):
            self._under_lease(partial(handlers[type(message)], link, message))

        peers = self.peers
        handlers = {
            messages.Frames: peers.on_frames,
            messages.Paused: peers.on_paused,
            messages.PeerHello: peers.on_hello,
        }
        link = Link(KEY, _DECODER, on_message, dialled=False)
        self.world.spawn(remove_when_closed())
        return link

    def _under_lease(self, work):
        if self._deferred or not self.may_run:
            self._deferred.append(work)
        else:
            work()

    def report(self):
        if self.may_run:
            deferred, self._deferred = self._deferred, deque()
            for work in deferred:
                self._under_lease(work)
        super().report()

    def die(self):
        super().die()
        self.world.lost_at |= dict.fromkeys((id.actor for id in self.guests), now())
        self.guests.clear()
        self._serving.cancel()
        self.process.kill()

    def remove(self, activation_id):
        box = super().remove(activation_id)
        if guest := self.guests.pop(activation_id, None):
            self.world.lost_at[activation_id.actor] = now()
            guest.multiplexer.end(messages.Lost(activation_id, box.state.lost or "it crashed"))
        return box

    async def start(self, launch):
        world, id = self.world, launch.activation_id
        actor, asking = world.records.actors.get(id.actor), world.spawn(world.holders(id.actor))
        started = await super().start(launch)
        holders = asking.result() if asking.done() else None
        guest = self.guests[id] = Guest(self, self.sandboxes[id], actor.rollbacks if actor else 0)
        # They are kept beside the store, whose snapshots hold only the history.
        earlier = [epoch for epoch in world.streams[id.actor] if epoch < id.epoch]
        if earlier and not launch.boot:
            guest.multiplexer.restore(deepcopy(world.streams[id.actor][max(earlier)]), holders, now())
        return started

    async def save(self, activation_id, snapshot, reason):
        if not (guest := self.guests.get(activation_id)):
            return await super().save(activation_id, snapshot, reason)
        async with guest.lock:
            try:
                self.sandbox(activation_id)
                if reason is not Reason.CHECKPOINT:
                    await self.peers.pause(guest, reason)
                    self._proceed(activation_id, committed=False)
                    await guest.take_inbox()
                saved = await super().save(activation_id, snapshot, reason)
            except BaseException:
                guest.multiplexer.resume(now())
                raise
        self.world.streams[activation_id.actor][activation_id.epoch] = guest.multiplexer.state()
        return saved

    async def proceed(self, activation_id, committed):
        if not (guest := self.guests.get(activation_id)):
            await super().proceed(activation_id, committed)
            return
        async with guest.lock:
            guest.multiplexer.resume(now())
            await super().proceed(activation_id, committed)

    async def release(self, activation_id, committed):
        if committed and (guest := self.guests.pop(activation_id, None)):
            guest.multiplexer.end(messages.Parked(activation_id))
        await super().release(activation_id, committed)
