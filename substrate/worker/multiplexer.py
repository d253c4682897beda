"""Shares one guest's channel among the leader, other servers and proxies. No I/O and no clock.

The guest knows one session, which is ours. Each peer has a session of its own with us, with the same
handshake, and owns the streams that it opened or was given. The table of them is stored with each snapshot,
so that the peers find their streams again on another worker. See docs/internals/proxies.md.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from scheduler.fleet import ActivationId
from substrate.guest import frames
from substrate.guest.frames import HEADER, ProtocolError
from substrate.protocol import messages
from substrate.protocol.messages import LEADER, Streams

T = TypeVar("T")

# The roles that serve the streams which guests open. Neither is a peer's name.
ANY_LEADER, ANY_PROXY = "any leader", "any proxy"
# How long streams wait for their peer: if it is known to be there, if that is unknown, and if none has them.
LIVE_SECONDS, UNKNOWN_SECONDS, UNCLAIMED_SECONDS = 60.0, 3.0, 30.0
MAX_HELD_BYTES, MAX_STORED_BYTES = 16 << 20, 1 << 20  # Of frames that wait for one peer.
_FROM_GUEST, _FROM_PEER = 1, 2
_GONE = b"\nthe connection's other end is gone"
_DIVERGED = b"\nthe actor went back to a state from before this connection"
_TOO_MANY = b"NoCapacity\nthe actor already has %d streams open" % frames.MAX_STREAMS


@dataclass(eq=False)
class Peer:
    name: str
    send: Callable[[messages.Message], None]


class StoredSession(msgspec.Struct):
    peer: str  # Its name, or a role for the streams that nobody has claimed. Empty if it has left.
    name: str = ""
    sent: int = 0  # Bytes of stream frames, as the peer counts them.
    received: int = 0
    ends: dict[int, int] = {}  # For each open stream, the sides that have finished writing.
    held: bytes = b""  # From the guest, and not yet passed on.


class StoredStreams(msgspec.Struct):
    """A multiplexer's state at a snapshot. It holds only for the same actor, with nothing rolled back."""

    actor: str
    incarnation: int
    name: str
    sent: int
    received: int
    sessions: list[StoredSession]


class _Handshake(msgspec.Struct):
    session: str
    sent: int
    received: int


class _Answer(msgspec.Struct):
    kept: bool = False


class _Open(msgspec.Struct):
    op: object = None


@dataclass(eq=False)
class _Session:
    stored: StoredSession
    deadline: float = 0.0  # While it has no peer.
    peer: Peer | None = None
    held: bytearray = field(default_factory=bytearray)
    streams: Streams = Streams.NONE
    knows_frozen: bool = False


class Multiplexer:
    """`serving` gives the peer that has a role now. `to_guest` gets no bytes if only `streams` changed."""

    def __init__(
        self,
        activation_id: ActivationId,
        incarnation: int,
        serving: Callable[[str], Peer | None],
        to_guest: Callable[[bytes, Streams], None],
        is_frozen: Callable[[], bool],
    ) -> None:
        self._id, self._incarnation = activation_id, incarnation
        self._serving, self._to_guest, self._is_frozen = serving, to_guest, is_frozen
        self._name, self._sent, self._received = secrets.token_hex(8), 0, 0
        self._greeted = self._answered = False  # The handshake with the guest.
        self._has_ended = False
        self._attached: dict[Peer, _Session] = {}
        self._detached: dict[str, _Session] = {}  # By `StoredSession.peer`.
        self._owners: dict[int, _Session] = {}
        self._restored: set[int] = set()
        self._for_guest: list[bytes | memoryview] = []
        self._told_streams = Streams.NONE
        self._invited: Peer | None = None
        self._notice = b""  # The latest, for each new leader.
        self._deferred: list[tuple[Peer, bytes, Streams]] | None = None  # A list while it is paused.

    @property
    def has_streams(self) -> bool:
        return bool(self._owners)

    @property
    def holds_frames(self) -> bool:
        """Whether the guest has sent anything that no peer has taken yet."""
        return any(session.held for name, session in self._detached.items() if name)

    @property
    def is_waiting(self) -> bool:
        return bool(self._detached)

    @property
    def others(self) -> list[Peer]:
        """The attached peers other than the leader, which learns of every step from its own commands."""
        return [peer for peer in self._attached if peer.name != LEADER]

    def has_streams_with(self, peer: Peer) -> bool:
        return peer in self._attached and bool(self._attached[peer].stored.ends)

    # Snapshots

    def state(self) -> StoredStreams | None:
        sessions = []
        for each in (*self._attached.values(), *self._detached.values()):
            if each.stored.ends or each.held:
                stored = msgspec.structs.replace(each.stored, ends=dict(each.stored.ends))
                if len(each.held) > MAX_STORED_BYTES:
                    stored.peer = ""
                stored.held = bytes(each.held) if stored.peer else b""
                sessions.append(stored)
        if not sessions:
            return None
        sessions.sort(key=lambda session: session.peer)
        history = self._name, self._sent, self._received
        return StoredStreams(self._id.actor, self._incarnation, *history, sessions)

    def restore(self, state: StoredStreams | None, live: Collection[str] | None, now: float) -> None:
        """`live` names the peers that are about to attach, if the leader knows them."""
        if not state or (state.actor, state.incarnation) != (self._id.actor, self._incarnation):
            return
        self._name, self._sent, self._received = state.name, state.sent, state.received
        for stored in state.sessions:
            if stored.peer and not stored.name:
                patience = UNCLAIMED_SECONDS
            elif stored.peer == LEADER or stored.peer in (live or ()):
                patience = LIVE_SECONDS
            else:
                patience = UNKNOWN_SECONDS if stored.peer and live is None else 0.0
            session = _Session(stored, now + patience, held=bytearray(stored.held))
            self._owners |= dict.fromkeys(stored.ends, session)
            if patience:
                self._detached[stored.peer] = session
            else:
                self._abandon(session)
        self._restored = set(self._owners)

    def pause(self) -> None:
        """Let no peer attach and no stream expire, so that `state` stays true during a save."""
        if self._deferred is None:
            self._deferred = []

    def resume(self, now: float) -> None:
        if (deferred := self._deferred) is None:
            return
        self._deferred = None
        self.tell(messages.Resume(self._id))
        for peer, data, streams in deferred:
            self.from_peer(peer, data, streams, now)
        self.invite()
        self.expire(now)

    def end(self, message: messages.Message) -> None:
        """The activation is over. Those that were waiting to attach have sent nothing, and try again."""
        self.tell(message)
        for peer, data, _ in self._deferred or ():
            refuse(peer, self._id, data)
        self._attached, self._deferred, self._has_ended = {}, None, True

    # Peers

    def tell(self, message: messages.Message) -> None:
        for peer in self.others:
            peer.send(message)

    def announce_freeze(self) -> None:
        for peer, session in self._attached.items():
            if peer.name != LEADER and not session.knows_frozen:
                session.knows_frozen = True
                peer.send(messages.Frozen(self._id))

    def invite(self) -> None:
        """Ask the proxy to attach, if streams wait for it. The leader attaches to every actor unasked."""
        if ANY_PROXY in self._detached and (peer := self._serving(ANY_PROXY)):
            if peer in self._attached:
                self._claim(self._attached[peer])
            elif peer.name != LEADER and peer is not self._invited:
                self._invited = peer
                peer.send(messages.Invite(self._id, self._incarnation))

    def drop(self, peer: Peer, now: float) -> None:
        """The link to a peer has ended, and with it any frames that were on their way."""
        if self._deferred:
            self._deferred = [each for each in self._deferred if each[0] is not peer]
        if session := self._attached.pop(peer, None):
            self._abandon(session)
            self.expire(now)

    def expire(self, now: float) -> None:
        """Reset the streams whose peer has left, or has not come in time."""
        if self._deferred is None and self._greeted and not self._has_ended:
            self._reset_overdue(now)
            self._flush()

    def from_peer(self, peer: Peer, data: bytes, streams: Streams, now: float) -> None:
        session, attaches = self._attached.get(peer), data.startswith(bytes([frames.ATTACH]))
        if self._has_ended:
            refuse(peer, self._id, data)
            return
        if self._deferred is not None and (attaches or not session):
            self._deferred.append((peer, data, streams))
            return
        for kind, number, frame in _split(data):
            if kind == frames.ATTACH:
                session = self._attach(peer, number, frame, now)
            elif session:
                session.stored.sent += len(frame)
                session.knows_frozen = False
                self._pass_inward(session, kind, number, frame)
        if session:
            session.streams = streams
            self._flush()

    def _attach(self, peer: Peer, number: int, frame: memoryview, now: float) -> _Session:
        theirs = _decode(frame, _Handshake)
        if not self._greeted:
            self._greeted = True
            ours = {"session": self._name, "sent": self._sent, "received": self._received}
            payload = msgspec.json.encode({"actor": self._id.actor, **ours})
            self._for_guest.append(frames.encode(frames.ATTACH, 1, payload))
        history, kept = (theirs.session, theirs.sent, theirs.received), None
        for old in (self._attached.pop(peer, None), self._detached.pop(peer.name, None)):
            if old and not kept and (old.stored.name, old.stored.sent, old.stored.received) == history:
                kept = old
            elif old:
                self._abandon(old)
        session = self._attached[peer] = kept or _Session(StoredSession(peer.name, *history))
        session.peer = peer
        self._reset_overdue(now)
        if self._is_frozen():
            self.announce_freeze()
        answer = frames.encode(frames.ATTACHED, number, msgspec.json.encode({"kept": bool(kept)}))
        peer.send(messages.Frames(self._id, answer + (self._notice if peer.name == LEADER else b"")))
        self._claim(session)
        self.invite()
        return session

    def _claim(self, session: _Session) -> None:
        """Pass on what waits for an attached peer: on its own streams, and on those for its roles."""
        assert session.peer
        self._send_held(session)
        for role in (ANY_LEADER, ANY_PROXY):
            if role in self._detached and self._deferred is None and self._serving(role) is session.peer:
                self._merge(self._detached.pop(role), session)
                self._send_held(session)  # Each by itself: together they could be too long for a message.

    def _send_held(self, session: _Session) -> None:
        if held := bytes(session.held):
            session.held.clear()
            self._send(session, held)

    def _pass_inward(self, session: _Session, kind: int, number: int, frame: memoryview) -> None:
        if kind == frames.OPEN:
            if len(self._owners) >= frames.MAX_STREAMS:
                self._send(session, frames.encode(frames.RESET, number, _TOO_MANY))
                return
            self._owners[number], session.stored.ends[number] = session, 0
        elif self._owners.get(number) is not session:
            return
        self._track(session, kind, number, _FROM_PEER)
        self._write(frame)

    # The guest

    def from_guest(self, data: bytes, now: float) -> None:
        """Raises ProtocolError. What a frame holds is for its peer to check."""
        onward: dict[_Session, list[memoryview]] = {}
        for kind, number, frame in _split(data):
            if kind == frames.ATTACHED:
                self._on_answer(frame)
            elif not self._answered:
                continue  # It belongs to the guest's last session.
            elif kind == frames.NOTICE:
                self._notice = bytes(frame)
                if (leader := self._serving(ANY_LEADER)) and leader in self._attached:
                    leader.send(messages.Frames(self._id, self._notice))
            elif not frames.is_stream_frame(kind):
                raise ProtocolError(f"a frame of the unknown kind {kind}")
            else:
                self._received += len(frame)
                if kind == frames.OPEN:
                    self._assign(number, frame, now)
                if session := self._owners.get(number):
                    self._track(session, kind, number, _FROM_GUEST)
                    onward.setdefault(session, []).append(frame)
        for session, pieces in onward.items():
            self._send(session, b"".join(pieces))
        if onward and self._detached:
            self.invite()
        if self._open_streams() is not self._told_streams:
            self._flush()

    def _on_answer(self, frame: memoryview) -> None:
        """A guest with another history has dropped the streams that we restored, so their peers must too."""
        if self._answered:
            raise ProtocolError("an answer to no handshake")
        self._answered = True
        if _decode(frame, _Answer).kept:
            return
        for number in self._restored & self._owners.keys():
            self._track(session := self._owners[number], frames.RESET, number, _FROM_GUEST)
            self._send(session, frames.encode(frames.RESET, number, _DIVERGED))

    def _assign(self, number: int, frame: memoryview, now: float) -> None:
        # Both ends may be at their limit at once, and closings cross.
        if number % 2 == 0 or number in self._owners or len(self._owners) >= 3 * frames.MAX_STREAMS:
            raise ProtocolError("a stream with a wrong id, or too many streams")
        role = ANY_LEADER if _decode(frame, _Open).op == "metadata" else ANY_PROXY
        peer = self._serving(role)
        if not (peer and (session := self._attached.get(peer))):
            session = self._detached.setdefault(role, _Session(StoredSession(role), now + UNCLAIMED_SECONDS))
        self._owners[number], session.stored.ends[number] = session, 0

    # Both directions

    def _track(self, session: _Session, kind: int, number: int, side: int) -> None:
        if kind == frames.END:
            session.stored.ends[number] |= side
        if kind == frames.RESET or session.stored.ends[number] == _FROM_GUEST | _FROM_PEER:
            del self._owners[number], session.stored.ends[number]

    def _send(self, session: _Session, data: bytes) -> None:
        if session.peer:
            session.stored.received += len(data)
            session.knows_frozen = False
            session.peer.send(messages.Frames(self._id, data))
        elif session.stored.peer:
            session.held += data
            if len(session.held) > MAX_HELD_BYTES:
                self._abandon(self._detached.pop(session.stored.peer))

    def _merge(self, source: _Session, target: _Session) -> None:
        self._owners |= dict.fromkeys(source.stored.ends, target)
        target.stored.ends |= source.stored.ends
        target.held += source.held

    def _abandon(self, session: _Session) -> None:
        """Set its streams aside, to be reset as soon as the guest may be written to."""
        session.held.clear()
        self._invited = None
        self._merge(session, self._detached.setdefault("", _Session(StoredSession(""))))

    def _reset_overdue(self, now: float) -> None:
        for name in [name for name, session in self._detached.items() if now >= session.deadline]:
            self._invited = None
            for number in self._detached.pop(name).stored.ends:
                del self._owners[number]
                self._write(frames.encode(frames.RESET, number, _GONE))

    def _write(self, frame: bytes | memoryview) -> None:
        self._sent += len(frame)
        self._for_guest.append(frame)

    def _flush(self) -> None:
        data, self._for_guest = b"".join(self._for_guest), []
        self._told_streams = self._open_streams()
        self._to_guest(data, self._told_streams)

    def _open_streams(self) -> Streams:
        """A peer's word that it has a call open holds only while one of the streams that it opened is."""
        for session in self._attached.values():
            if session.streams is Streams.CALL and any(number % 2 == 0 for number in session.stored.ends):
                return Streams.CALL
        return Streams.CONNECTION if self._owners else Streams.NONE


def refuse(peer: Peer, activation_id: ActivationId, data: bytes) -> None:
    """Answer frames for an actor that is not here. Until it is attached, a peer sends only its handshake."""
    if peer.name != LEADER and data.startswith(bytes([frames.ATTACH])):
        peer.send(messages.Parked(activation_id))


def _decode(frame: memoryview, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(frame[HEADER.size :], type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ProtocolError(f"a malformed message: {error}") from None


def _split(data: bytes) -> Iterator[tuple[int, int, memoryview]]:
    """Each whole frame with its kind and number, and with no copy of its payload."""
    rest = memoryview(data)
    while rest:
        kind, number, length = HEADER.unpack_from(rest)
        yield kind, number, rest[: HEADER.size + length]
        rest = rest[HEADER.size + length :]
