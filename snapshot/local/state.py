"""The bookkeeping of a checkout: which snapshot its directories equal, and how they are named."""

import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
from blake3 import blake3

from snapshot.content.changes import Changes, TreeState
from snapshot.content.ram import RamState
from snapshot.content.scan import Limits
from snapshot.content.walk import SMALL_BYTES, SMALL_ENTRIES, TreeSummary
from snapshot.errors import StoreError
from snapshot.format.records import Manifest, Tree, identity
from snapshot.local.cache import Cache
from snapshot.local.shared_items import SharedItem
from snapshot.repository import Repository
from snapshot.transfer.publisher import Publisher

LOGS = "logs"


class State(msgspec.Struct, array_like=True):
    manifest: Manifest
    logs: TreeState | None = None
    uppers: dict[str, TreeState] = {}
    ram: RamState | None = None
    ram_folder: str = ""

    def summaries(self) -> Iterator[tuple[str, TreeSummary]]:
        if self.logs:
            yield LOGS, self.logs.summary
        if self.ram:
            yield self.ram_folder, self.ram.summary
        for mount, upper in self.uppers.items():
            yield upper_folder(mount), upper.summary

    def tree(self, mount: str) -> TreeState | None:
        return self.logs if mount == LOGS else self.uppers.get(mount)

    def describes(self, directory: Path) -> bool:
        return all(summary.describes(f"{directory}/{folder}") for folder, summary in self.summaries())

    @property
    def disk_bytes(self) -> int:
        return sum(summary.disk_bytes for _, summary in self.summaries())

    @property
    def is_small(self) -> bool:
        entries = sum(summary.entries for _, summary in self.summaries())
        return entries <= SMALL_ENTRIES and self.disk_bytes <= SMALL_BYTES

    def trust_all_stamps(self) -> None:
        """Trust every file's stamp from now on. Nothing may have the directories open."""
        for tree in filter(None, (self.logs, *self.uppers.values())):
            tree.untrusted, tree.taken_ns = set(), time.time_ns()


@dataclass(frozen=True)
class NodeResources:
    """The store, cache and settings that all the checkouts of a process use."""

    repository: Repository
    publisher: Publisher
    cache: Cache
    limits: Limits
    trust_stamps: bool


@dataclass
class CheckoutFiles:
    """A checkout's directories, and the snapshot and cache items that they came from."""

    directory: Path
    parent: State  # with the layers as they are mounted: sealed or added where the checkout did that
    sources: list[str]  # the snapshots that `parent` takes data from
    entry: State | None  # what `directory` is as a cache item, if it can be one
    ram_dir: Path | None
    lowers: dict[str, list[SharedItem]]
    pinned: list[SharedItem]

    def upper(self, mount: str) -> Path:
        return self.directory / upper_folder(mount)

    def changes(self, mount: str, trust_stamps: bool) -> Changes:
        """Begin to list a layer's upper directory, or the logs if `mount` is LOGS."""
        directory = self.directory / LOGS if mount == LOGS else self.upper(mount)
        return Changes(directory, self.parent.tree(mount) if trust_stamps else None)

    def work(self, mount: str) -> Path:
        return self.directory / upper_folder(mount).replace("upper", "work")


@functools.lru_cache(256)
def upper_folder(mount: str) -> str:
    return "upper-" + blake3(mount.encode()).hexdigest(8)


def item_name(kind: str, snapshot: str) -> str:
    return f"{kind}-{blake3(snapshot.encode()).hexdigest(16)}"


def tree_item_name(tree: Tree) -> str:
    return "tree-" + blake3(identity(tree)).hexdigest(16)


@contextmanager
def local_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot {action} on this node's disk: {error}") from error
