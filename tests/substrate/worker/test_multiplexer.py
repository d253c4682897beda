import json
from random import Random
from unittest.mock import Mock

import msgspec
import pytest

from scheduler import ActivationId
from substrate.guest import frames
from substrate.net.link import MAX_MESSAGE_BYTES
from substrate.protocol import messages
from substrate.protocol.messages import LEADER, Streams
from substrate.worker.multiplexer import (
    ANY_LEADER,
    ANY_PROXY,
    MAX_HELD_BYTES,
    UNCLAIMED_SECONDS,
    UNKNOWN_SECONDS,
    Multiplexer,
    Peer,
    StoredStreams,
)
from substrate.worker.peers import Peers

DIAL, METADATA = b'{"op": "dial"}', b'{"op": "metadata"}'


class Side:
    """A peer, which counts bytes as a session does."""

    def __init__(self, name, session="s"):
        self.peer, self.session = Peer(name, self.receive), session
        self.sent = self.received = 0
        self.frames, self.messages, self.kept = [], [], None

    def receive(self, message):
        if not isinstance(message, messages.Frames):
            return self.messages.append(type(message).__name__)
        for kind, number, payload in frames.Decoder().feed(message.data):
            if kind == frames.ATTACHED:
                self.kept = json.loads(payload)["kept"]
            else:
                self.received += frames.is_stream_frame(kind) * (frames.HEADER.size + len(payload))
                self.frames.append((kind, number, payload))
        return None


class Rig:
    def __init__(self, state=None, live=(), actor="a", incarnation=1, roles=None, guest_keeps=True):
        self.roles, self.guest, self.now, self.guest_keeps = roles or {}, [], 0.0, guest_keeps
        self.id = ActivationId("w", actor, 1)
        self.mux = Multiplexer(self.id, incarnation, self.roles.get, self._to_guest, lambda: False)
        self.mux.restore(
            state and msgspec.json.decode(msgspec.json.encode(state), type=StoredStreams), live, 0
        )

    def _to_guest(self, data, streams):
        self.guest += frames.Decoder().feed(data)
        self.streams = streams

    def attach(self, side):
        side.kept = None
        history = {"session": side.session, "sent": side.sent, "received": side.received}
        frame = frames.encode(frames.ATTACH, 7, json.dumps(history).encode())
        self.mux.from_peer(side.peer, frame, Streams.NONE, self.now)
        if self.guest and self.guest[0][0] == frames.ATTACH:
            self.greeting = json.loads(self.guest.pop(0)[2])
            self.from_guest(frames.ATTACHED, 1, json.dumps({"kept": self.guest_keeps}).encode())
        return side

    def send(self, side, kind, number, payload=b"", streams=Streams.CONNECTION):
        side.sent += len(frame := frames.encode(kind, number, payload))
        self.mux.from_peer(side.peer, frame, streams, self.now)

    def from_guest(self, kind, number, payload=b""):
        self.mux.from_guest(frames.encode(kind, number, payload), self.now)

    def resets(self):
        return [number for kind, number, _ in self.guest if kind == frames.RESET]


def with_two_streams():
    rig, one, two = Rig(), Side("one"), Side("two")
    rig.send(rig.attach(one), frames.OPEN, 2, b"{}")
    rig.send(rig.attach(two), frames.OPEN, 4, b"{}")
    return rig, one, two


def test_each_peer_gets_only_its_own_streams_and_cannot_write_to_anothers():
    rig, one, two = with_two_streams()
    rig.from_guest(frames.DATA, 4, b"x")
    rig.send(one, frames.DATA, 4, b"y")
    assert (one.frames, two.frames) == ([], [(frames.DATA, 4, b"x")])
    assert [kind for kind, _, _ in rig.guest] == [frames.OPEN] * 2


def test_the_kind_of_streams_that_are_open_is_known_without_a_word_from_the_peer():
    side = Side(LEADER)
    rig = Rig(roles={ANY_PROXY: side.peer})
    rig.send(rig.attach(side), frames.OPEN, 2, b"{}", Streams.CALL)
    rig.send(side, frames.END, 2, b"", Streams.CALL)
    assert rig.streams is Streams.CALL
    rig.from_guest(frames.END, 2)
    assert rig.streams is Streams.NONE
    rig.from_guest(frames.OPEN, 1, DIAL)
    assert rig.streams is Streams.CONNECTION
    rig.send(side, frames.CREDIT, 2, frames.COUNT.pack(1), Streams.CALL)  # It crossed the guest's END.
    assert rig.streams is Streams.CONNECTION
    rig.send(side, frames.RESET, 1)
    assert rig.streams is Streams.NONE


def test_a_lost_peer_has_its_own_streams_reset_and_no_others():
    rig, one, _ = with_two_streams()
    rig.mux.drop(one.peer, 0)
    assert rig.resets() == [2] and rig.mux.has_streams


def test_a_guests_streams_wait_for_the_role_that_serves_them():
    leader, proxy = Side(LEADER), Side("proxy")
    rig = Rig(roles={ANY_LEADER: leader.peer, ANY_PROXY: proxy.peer})
    rig.attach(leader)
    for number, request in ((1, METADATA), (3, DIAL), (5, DIAL)):
        rig.from_guest(frames.OPEN, number, request)
    assert (leader.frames, proxy.messages) == ([(frames.OPEN, 1, METADATA)], ["Invite"])
    rig.attach(proxy)
    assert [number for _, number, _ in proxy.frames] == [3, 5] and not rig.mux.is_waiting


@pytest.mark.parametrize("flood", [False, True])
def test_streams_that_nobody_takes_are_reset_in_time_and_take_bounded_memory(flood):
    rig = Rig()
    rig.attach(Side(LEADER))
    rig.from_guest(frames.OPEN, 1, DIAL)
    for _ in range(flood * (MAX_HELD_BYTES // frames.MAX_DATA + 1)):
        rig.from_guest(frames.DATA, 1, bytes(frames.MAX_DATA))
    rig.mux.expire(1 if flood else UNCLAIMED_SECONDS)
    assert rig.resets() == [1] and not rig.mux.holds_frames


def test_a_guest_cannot_make_a_message_that_would_close_the_link_of_its_proxy():
    before, proxy, sizes = Rig(), Side("proxy"), []
    before.send(before.attach(proxy), frames.OPEN, 2, b"{}")
    rig = Rig(before.mux.state(), live=["proxy"])
    rig.attach(Side(LEADER))
    rig.from_guest(frames.OPEN, 1, DIAL)
    for number, room in ((1, MAX_HELD_BYTES - frames.HEADER.size - len(DIAL)), (2, MAX_HELD_BYTES)):
        for _ in range(8):
            rig.from_guest(frames.DATA, number, bytes(room // 8 - frames.HEADER.size))
    proxy.peer.send = lambda message: sizes.append(len(msgspec.msgpack.encode(message)))
    rig.roles[ANY_PROXY] = proxy.peer
    rig.attach(proxy)
    assert max(sizes) <= MAX_MESSAGE_BYTES < sum(sizes)


def test_a_peer_that_became_the_proxy_during_a_save_gets_the_waiting_streams_after_it():
    rig = Rig()
    proxy = rig.attach(Side("proxy"))
    rig.from_guest(frames.OPEN, 1, DIAL)
    rig.mux.pause()
    rig.roles[ANY_PROXY] = proxy.peer
    rig.mux.invite()
    assert not proxy.frames
    rig.mux.resume(0)
    assert proxy.frames == [(frames.OPEN, 1, DIAL)]


def test_a_guest_that_begins_to_write_to_a_full_link_is_not_read_until_that_has_room():
    rig, link, reading = Rig(), Mock(), []
    peers = Peers({rig.id: Mock(multiplexer=rig.mux, set_reading=reading.append)}, lambda work: work())
    peers.add_leader(link, messages.Hello(term=1))
    leader = Side(LEADER)
    leader.peer = rig.roles[ANY_LEADER] = peers.serving(ANY_LEADER)
    rig.attach(leader)
    peers.on_pressure(link, True)
    rig.from_guest(frames.OPEN, 1, METADATA)
    peers.on_pressure(link, False)
    assert reading == [True, False, True]


def test_a_new_leader_hears_of_an_exit_that_the_last_one_may_have_missed():
    rig = Rig()
    rig.attach(Side(LEADER))
    rig.from_guest(frames.NOTICE, 0, b'{"exit": 0}')
    assert rig.attach(Side(LEADER, "next")).frames == [(frames.NOTICE, 0, b'{"exit": 0}')]


def test_after_a_move_streams_wait_only_for_peers_that_are_alive():
    before, one, _ = with_two_streams()
    after = Rig(before.mux.state(), live=["one"])
    after.attach(Side(LEADER))
    after.from_guest(frames.DATA, 2, b"early")
    assert after.resets() == [4] and after.greeting["sent"] == 2 * (frames.HEADER.size + 2)
    assert after.attach(one).kept and one.frames == [(frames.DATA, 2, b"early")]


def test_a_new_leader_that_cannot_name_the_peers_gives_them_a_moment():
    before, one, _ = with_two_streams()
    after = Rig(before.mux.state(), live=None)
    after.attach(one)
    assert after.resets() == []
    after.mux.expire(UNKNOWN_SECONDS)
    assert after.resets() == [4]


@pytest.mark.parametrize("copy", [{"actor": "fork"}, {"incarnation": 2}])
def test_a_fork_or_a_rollback_keeps_no_stream(copy):
    before, one, _ = with_two_streams()
    after = Rig(state := before.mux.state(), live=["one"], **copy)
    assert not after.attach(one).kept and after.greeting["session"] != state.name


def test_a_guest_with_another_history_has_its_peers_told():
    before, one, _ = with_two_streams()
    after = Rig(before.mux.state(), live=["one", "two"], guest_keeps=False)
    assert [frame[:2] for frame in after.attach(one).frames] == [(frames.RESET, 2)]


def test_frames_in_a_snapshot_are_given_to_nobody_until_the_next_wake():
    proxy = Side("proxy")
    before = Rig(roles={ANY_PROXY: proxy.peer})
    before.attach(Side(LEADER))
    before.mux.pause()
    before.from_guest(frames.OPEN, 1, DIAL)
    state = before.mux.state()
    before.attach(proxy)
    before.mux.end(messages.Parked(before.id))
    assert (proxy.frames, proxy.messages) == ([], ["Invite", "Parked"]) and before.mux.holds_frames
    Rig(state, roles={ANY_PROXY: proxy.peer}).attach(proxy)
    assert proxy.frames == [(frames.OPEN, 1, DIAL)]


@pytest.mark.parametrize(
    "frame", [(frames.OPEN, 2, DIAL), (frames.OPEN, 1, b"[]"), (frames.ATTACHED, 1, b"{}"), (99, 0, b"")]
)
def test_a_guest_that_breaks_the_protocol_is_caught(frame):
    rig = Rig()
    rig.attach(Side(LEADER))
    with pytest.raises(frames.ProtocolError):
        rig.from_guest(*frame)


@pytest.mark.parametrize("seed", range(30))
def test_across_moves_and_late_peers_every_frame_arrives_once_and_in_order(seed):
    random, sides = Random(seed), [Side(LEADER), Side("proxy"), Side("server")]
    roles = {ANY_LEADER: sides[0].peer, ANY_PROXY: sides[1].peer}
    rig, attached, owners = Rig(roles=roles), {sides[0]}, {}
    rig.attach(sides[0])
    outward, inward, arrived = [], [], []
    for step in range(1, 300):
        side, choice, payload = random.choice(sides), random.random(), b"%d" % step
        if choice < 0.1:
            arrived += rig.guest
            rig = Rig(rig.mux.state(), live=["proxy", "server"], roles=roles)
            attached = {rig.attach(sides[0])}
        elif side not in attached:
            attached.add(rig.attach(side))
        elif choice < 0.2:
            owners[2 * step] = side
            inward.append((frames.OPEN, 2 * step, payload))
            rig.send(side, *inward[-1])
        elif choice < 0.3:
            owners[2 * step + 1] = (role := random.choice(sides[:2]))
            outward.append((frames.OPEN, 2 * step + 1, METADATA if role is sides[0] else DIAL))
            rig.from_guest(*outward[-1])
        elif choice < 0.7 and owners:
            outward.append((frames.DATA, random.choice(list(owners)), payload))
            rig.from_guest(*outward[-1])
        elif own := [number for number, owner in owners.items() if owner is side]:
            inward.append((frames.DATA, random.choice(own), payload))
            rig.send(side, *inward[-1])
    for side in set(sides) - attached:
        rig.attach(side)
    assert arrived + rig.guest == inward
    for number, side in owners.items():
        assert [each for each in side.frames if each[1] == number] == [
            each for each in outward if each[1] == number
        ]
