"""The messages between our processes. They arrive in order, so a stream can outlive a suspend."""

from __future__ import annotations

from enum import IntEnum

from msgspec import Raw, Struct

from scheduler.fleet import ActivationId, Launch, Reason, Report, Started

# A deploy drains the old workers over their links, so a server must still speak the version before its own.
VERSION = 1
UNSAVEABLE = "Unsaveable"  # The code of a save that failed for something that the actor holds.
CACHE_PRUNING = "cache-pruning"
PEER_LINKS = "peer-links"  # A worker that offers this takes links from others than the leader.
LEADER = "leader"  # Its name among a worker's peers.


class Message(Struct, tag=True, array_like=True):
    pass


class Hello(Message):
    """A leader's first message, with the periods of its policy that workers keep."""

    term: int
    freeze_after: float = 0.0
    checkpoint_every: float = 0.0
    has_proxies: bool = False  # If not, the leader serves outbound connections itself.

    @property
    def takes_reports(self) -> bool:
        """False for release 0.1.0, which may lead again during an upgrade, and then drains new workers."""
        return bool(self.checkpoint_every)


class PeerHello(Message):
    """The first message of a proxy, or of a server for its own calls."""

    name: str
    is_proxy: bool = False  # It takes the new outbound connections of this worker's actors.


class Start(Message):
    launch: Launch
    peers: list[str] | None = None  # Those that may hold connections for the actor. None if unknown.


class Woken(Struct):
    """The result of `Start`."""

    started: Started
    booted: bool  # The guest is new, and waits to be told what to run.


class AwaitStart(Message):
    """A worker of release 0.1.0 cannot decode it."""

    activation_id: ActivationId


class Save(Message):
    activation_id: ActivationId
    snapshot: str
    reason: Reason


class Proceed(Message):
    activation_id: ActivationId
    committed: bool


class Release(Message):
    activation_id: ActivationId
    committed: bool


class Freeze(Message):
    """Only release 0.1.0 sends it."""

    activation_id: ActivationId


class Thaw(Message):
    activation_id: ActivationId


class ListResidents(Message):
    pass


class PruneCache(Message):
    """Drop deleted actors' files from the cache. Only a worker that offers `CACHE_PRUNING` can decode it."""


class ReadLog(Message):
    activation_id: ActivationId
    offset: int


class LogPiece(Struct):
    offset: int
    data: bytes


Command = Start | AwaitStart | Save | Proceed | Release | Freeze | Thaw | ListResidents | PruneCache | ReadLog


class Call(Message):
    id: int
    command: Command


class Fault(Struct):
    kind: str  # Busy, Gone or Failed, from scheduler.fleet.
    message: str
    code: str = ""


class Reply(Message):
    id: int
    result: Raw
    fault: Fault | None = None


class Streams(IntEnum):
    """The most pressing kind of stream that an actor has open."""

    NONE = 0
    CONNECTION = 1  # A program may be waiting on it with a time-out of its own.
    CALL = 2  # A command, a transfer or a Python call, whose caller waits for it to end.


class Frames(Message):
    """Whole channel frames, to or from a guest. A peer sends none to say that only connections are left."""

    activation_id: ActivationId
    data: bytes
    streams: Streams = Streams.NONE


class Lost(Message):
    activation_id: ActivationId
    reason: str


class MemoryUse(Message):
    activation_id: ActivationId
    memory: int


class SaveDue(Message):
    """Asks the leader to order a periodic save."""

    activation_id: ActivationId


class Captured(Message):
    """A Python actor's checkpoint has been captured, so calls may begin while it is stored."""

    activation_id: ActivationId


class Stalled(Message):
    """Whether an actor with a call open is being kept from running. Its time-outs stand still meanwhile."""

    activation_id: ActivationId
    stalled: bool


class Invite(Message):
    """Asks a proxy to attach to an actor, which has opened a stream for it."""

    activation_id: ActivationId
    incarnation: int


class Pause(Message):
    """Asks a peer to send an actor nothing more, until `Resume`, `Parked` or `Ended`."""

    activation_id: ActivationId
    reason: Reason


class Paused(Message):
    activation_id: ActivationId
    refusal: str = ""  # Why the actor must not be saved now.


class Resume(Message):
    activation_id: ActivationId


class Parked(Message):
    """The actor is not here. All that the peer has sent it is in its snapshot."""

    activation_id: ActivationId


class Ended(Message):
    """The actor's sandbox was ended on request, and its streams with it."""

    activation_id: ActivationId


class Frozen(Message):
    activation_id: ActivationId


class WakeWanted(Message):
    """A parked actor's snapshot holds frames that no peer has taken yet."""

    activation_id: ActivationId


class Request(Message):
    """A call between the leader and a peer. With the id 0 it gets no reply."""

    id: int
    method: str
    arguments: Raw


class Cancel(Message):
    id: int


class Load(Message):
    report: Report


class Timing(Message):
    """How long the steps of a wake or a suspend took."""

    operation: str
    sandbox_class: str
    tier: str
    steps: dict[str, float]


ToWorker = Hello | Call | Frames | PeerHello | Paused
ToPeer = Frames | Invite | Pause | Resume | Parked | Ended | Lost | Frozen | Stalled
Reports = SaveDue | Captured | Stalled | Load | WakeWanted
Notification = Frames | Lost | MemoryUse | Timing | Reports
ToServer = Reply | Notification
