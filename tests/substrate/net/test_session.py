import asyncio
import json
from collections import Counter
from random import Random

import pytest

from scheduler import ActivationId
from substrate.errors import ConnectionLost, Corrupt, Missing, NotFound
from substrate.guest import frames
from substrate.guest.flow import Flow
from substrate.net.session import Session


class Listener:
    def __init__(self):
        self.wakes, self.streams = 0, []

    def opened(self, session, stream, request):
        self.streams.append(stream)

    def noticed(self, session, notice):
        pass

    def wanted(self, session):
        self.wakes += 1


class EchoGuest:
    """Echoes every stream. Frames to and from it lie on the wire until `work` is called."""

    def __init__(self):
        self.inbound, self.outbound, self.flows, self.unsent = [], [], {}, {}
        self.sent = self.received = 0

    def send(self, frame):
        self.sent += len(frame)
        self.outbound.append(frame)

    def work(self, session):
        arrived, self.inbound = b"".join(self.inbound), []
        for kind, number, payload in frames.Decoder().feed(arrived):
            if kind == frames.ATTACH:
                history = json.loads(payload)
                assert (history["sent"], history["received"]) == (self.received, self.sent)
                self.outbound.append(frames.encode(frames.ATTACHED, number, b'{"kept": true}'))
                continue
            self.received += frames.HEADER.size + len(payload)
            if kind == frames.OPEN:
                self.flows[number], self.unsent[number] = Flow(number, self.send), b""
            else:
                self.flows[number].receive(kind, payload)
        for number, flow in self.flows.items():
            if not self.unsent[number] and flow.can_take():
                self.unsent[number] = memoryview(flow.take())
                if not self.unsent[number]:
                    flow.end()
            while self.unsent[number] and flow.can_put():
                self.unsent[number] = flow.put(self.unsent[number])
        leaving, self.outbound = b"".join(self.outbound), []
        session.receive(leaving)


def attached(kept=True):
    listener, wire = Listener(), []
    session = Session("a", 1, listener)
    session.attach(ActivationId("w", "a", 1), wire.append)
    answer(session, wire, kept)
    return session, listener, wire


def answer(session, wire, kept):
    number = next(
        number for kind, number, _ in frames.Decoder().feed(b"".join(wire)) if kind == frames.ATTACH
    )
    wire.clear()
    session.receive(frames.encode(frames.ATTACHED, number, json.dumps({"kept": kept}).encode()))


@pytest.mark.parametrize("seed", range(20))
async def test_no_byte_is_lost_repeated_or_reordered_however_suspends_fall(seed):
    random, guest = Random(seed), EchoGuest()
    session = Session("a", 1, Listener())

    def attach(epoch):
        session.attach(ActivationId("w", "a", epoch), lambda frame: guest.inbound.append(frame))

    async def echo(content):
        stream = session.open({"op": "echo"})

        async def write():
            await stream.write(content)
            stream.write_eof()

        writing, echoed = asyncio.create_task(write()), b""
        while data := await stream.read():
            echoed += data
        await writing
        assert echoed == content

    attach(0)
    echoes = asyncio.gather(*(echo(random.randbytes(random.randrange(3 * frames.WINDOW))) for _ in range(3)))
    for epoch in range(1, 1000):
        await asyncio.sleep(0)
        if echoes.done():
            break
        if random.random() < 0.5:
            guest.work(session)
            continue
        session.pause()
        guest.work(session)  # The barrier.
        await asyncio.sleep(0)
        if random.random() < 0.3:
            session.unpause()
        else:
            session.detach()
            await asyncio.sleep(0)
            attach(epoch)
    await asyncio.wait_for(echoes, 1)
    assert session.streams == {}


async def test_one_stream_at_a_time_goes_beyond_its_credit_and_only_to_a_running_guest_that_accepts_it():
    session, listener, wire = attached()
    for number, request in ((1, b"{}"), (3, b'{"overdraft": true}'), (5, b'{"overdraft": true}')):
        session.receive(frames.encode(frames.OPEN, number, request))
    sent, whole = Counter(), frames.WINDOW + frames.OVERDRAFT

    async def sent_after_credit(number, count):
        session.receive(frames.encode(frames.CREDIT, number, frames.COUNT.pack(count)))
        await asyncio.sleep(0)
        session.unpause()
        for _, stream, payload in frames.Decoder().feed(b"".join(wire)):
            sent[stream] += len(payload)
        wire.clear()
        return [sent[1], sent[3], sent[5]]

    writers = [asyncio.create_task(stream.write(bytes(3 * whole))) for stream in listener.streams]
    assert await sent_after_credit(1, 0) == [frames.WINDOW, whole, frames.WINDOW]
    assert await sent_after_credit(5, 10) == [frames.WINDOW, whole, frames.WINDOW + 10]
    session.pause()
    assert await sent_after_credit(3, whole) == [frames.WINDOW, whole + frames.WINDOW, frames.WINDOW + 10]
    assert await sent_after_credit(5, 10) == [frames.WINDOW, whole + frames.WINDOW, whole + 20]
    for writer in writers:
        writer.cancel()


async def test_streams_are_reset_when_the_guest_has_another_history():
    session, _, wire = attached()
    stream = session.open({})
    session.detach()
    session.attach(ActivationId("w", "a", 2), wire.append)
    answer(session, wire, kept=False)
    with pytest.raises(ConnectionLost, match="went back"):
        await stream.read()


async def test_data_wants_a_parked_actor_but_letting_go_does_not():
    session, listener, _ = attached()
    finished, live = session.open({}), session.open({})
    session.detach()
    finished.reset("")
    assert not session.has_news
    await live.write(b"x")
    assert session.has_news and listener.wakes


@pytest.mark.parametrize(("claimed", "raised"), [(NotFound, Missing), (Corrupt, ConnectionLost)])
async def test_a_guest_cannot_claim_that_the_platform_failed(claimed, raised):
    session, _, _ = attached()
    stream = session.open({})
    session.receive(frames.encode(frames.RESET, stream.flow.id, f"{claimed.__name__}\nwhy".encode()))
    with pytest.raises(raised, match="why"):
        await stream.read()


@pytest.mark.parametrize(
    "garbage",
    [
        frames.encode(99),
        frames.encode(frames.OPEN, 2, b"{}"),
        frames.encode(frames.OPEN, 3, b"[]"),
        frames.encode(frames.OPEN, 1, b"{}"),
        frames.encode(frames.DATA, 1, bytes(frames.WINDOW + 1)),
        frames.encode(frames.CREDIT, 1, frames.COUNT.pack(1)),
        frames.encode(frames.END, 1) + frames.encode(frames.DATA, 1, b"late"),
        frames.HEADER.pack(frames.DATA, 1, frames.MAX_PAYLOAD + 1),
    ],
    ids=range(8),
)
def test_what_an_honest_guest_would_not_send_is_refused(garbage):
    session, _, _ = attached()
    session.receive(frames.encode(frames.OPEN, 1, b"{}"))
    with pytest.raises(frames.ProtocolError):
        session.receive(garbage)
