"""A planned build: stages of steps, with every variable already replaced."""

from __future__ import annotations

from dataclasses import dataclass, field

from substrate.proto import control_pb2 as pb


@dataclass(frozen=True)
class Files:
    """Files of an earlier stage (by index), of an image (by reference), or of the context (None)."""

    origin: int | str | None
    patterns: tuple[str, ...]
    excludes: tuple[str, ...] = ()
    parents: bool = False


@dataclass(frozen=True)
class Inline:
    name: str
    text: str


@dataclass(frozen=True)
class Download:
    url: str
    checksum: str = ""  # In hex.


@dataclass(frozen=True)
class Secret:
    id: str


@dataclass(frozen=True)
class Cache:
    id: str


Source = Files | Inline | Download


@dataclass(frozen=True)
class Mount:
    """What a RUN sees at `target`, and its layer leaves out. With no source, an empty folder."""

    target: str
    source: Files | Inline | Secret | Cache | None
    owner: str = ""
    mode: str = ""


@dataclass(frozen=True)
class Run:
    command: tuple[str, ...]
    env: dict[str, str]
    user: str
    cwd: str
    mounts: tuple[Mount, ...] = ()
    secret_env: dict[str, str] = field(default_factory=dict)  # Each variable's secret.
    network: bool = True


@dataclass(frozen=True)
class Copy:
    sources: tuple[Source, ...]
    destination: str  # Absolute. It ends with a slash if it must be a folder.
    owner: str = ""
    mode: str = ""
    unpack: bool | None = False  # None opens local archives, and not downloaded ones.


@dataclass(frozen=True)
class Step:
    """What becomes one layer. It first makes the `folders` of earlier WORKDIR lines, each for its user."""

    line: int
    text: str
    action: Run | Copy | None
    folders: tuple[tuple[str, str], ...] = ()

    @property
    def sources(self) -> list[Source | Secret | Cache | None]:
        if isinstance(self.action, Run):
            return [mount.source for mount in self.action.mounts]
        return list(self.action.sources) if self.action else []


@dataclass
class Stage:
    index: int
    base: int | str  # An earlier stage, or an image.
    config: pb.ImageConfig
    steps: list[Step] = field(default_factory=list)
    required_secrets: dict[str, int] = field(default_factory=dict)  # With the line that needs each.
