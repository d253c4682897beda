"""The values that the client's calls return."""

from __future__ import annotations

import posixpath
import stat
from dataclasses import dataclass, field
from typing import Generic, TypeVar, cast

from substrate.errors import Error, InvalidArgument, LimitExceeded, Missing
from substrate.proto import control_pb2 as pb

Item = TypeVar("Item")
Value = TypeVar("Value")


@dataclass(frozen=True)
class ActorInfo:
    id: str
    atespace: str
    name: str
    state: str
    worker: str
    generation: int
    rollbacks: int
    incarnation: int
    sandbox_class: str
    labels: dict[str, str]
    created_at: float
    expires_at: float | None
    held_bytes: int
    uploaded_bytes: int
    exit_code: int | None
    last_error: str
    spec: pb.ActorSpec
    usage: pb.Usage
    # With defaults, since an actor's stored state may hold an ActorInfo from before these fields.
    waiting: str = ""
    unsaveable: str = ""
    priority: int = 0
    tier: str = ""  # running, frozen, stored or new
    resident_memory: int = 0
    cpu: float = 0.0  # The cores that it has used lately.
    cpu_seconds: float = 0.0  # Since its last wake.
    unsaved: bool = False  # It has run since its last snapshot.
    explicitly_suspended: bool = False  # On request, as opposed to parked by the scheduler.
    annotations: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, actor: pb.Actor) -> ActorInfo:
        fields = {name: getattr(actor, name) for name in cls.__annotations__}
        fields["labels"], fields["annotations"] = dict(actor.labels), dict(actor.annotations)
        fields["expires_at"] = actor.expires_at or None
        fields["exit_code"] = actor.exit_code if actor.HasField("exit_code") else None
        return cls(**fields)


ActorInfo.annotations = {}  # For those stored ones: a field with a factory leaves no default on the class.


@dataclass(frozen=True)
class Event:
    time: float
    kind: str
    detail: str


@dataclass(frozen=True)
class FileInfo:
    """A file or folder in a sandbox. A link is described by its target, unless that is missing."""

    name: str
    path: str
    kind: str  # file, folder or other
    size: int
    mode: int
    permissions: str  # As `ls -l` shows them.
    uid: int
    gid: int
    owner: str
    group: str
    modified: float
    link_target: str | None

    @classmethod
    def of(cls, file: pb.FileInfo) -> FileInfo:
        mode = file.mode & 0xFFFF
        kind = "file" if stat.S_ISREG(mode) else "folder" if stat.S_ISDIR(mode) else "other"
        return cls(
            *(
                posixpath.basename(file.path),
                file.path,
                kind,
                file.size,
                stat.S_IMODE(mode),
                stat.filemode(mode),
            ),
            *(file.uid, file.gid, file.owner, file.group, file.modified),
            file.link_target if file.HasField("link_target") else None,
        )


@dataclass(frozen=True)
class ExecResult:
    """How a command ended. `truncated` says that some of its output is missing here."""

    exit_code: int
    stdout: bytes
    stderr: bytes
    timed_out: bool = False
    truncated: bool = False


@dataclass(frozen=True)
class ShellResult(ExecResult):
    """How a shell command ended. With `shell_exited`, the next command gets a new shell."""

    shell_exited: bool = False


@dataclass(frozen=True)
class Output:
    """What a background process has printed so far. The offsets are where the next read should start."""

    stdout: bytes
    stderr: bytes
    stdout_offset: int
    stderr_offset: int
    exit_code: int | None
    timed_out: bool
    truncated: bool


@dataclass(frozen=True)
class Outcome(Generic[Item, Value]):
    """What became of one item of `map`."""

    index: int
    item: Item
    error: Exception | None = None
    _value: Value | None = None

    @property
    def value(self) -> Value:
        """What the function returned. Raises what it raised, so a fault cannot pass for a result."""
        if self.error is not None:
            raise self.error
        return cast(Value, self._value)

    @property
    def platform_fault(self) -> bool:
        """Whether the platform failed, as opposed to a bad request, a missing file or a broken limit."""
        own = InvalidArgument | Missing | LimitExceeded
        return isinstance(self.error, Error) and not isinstance(self.error, own)
