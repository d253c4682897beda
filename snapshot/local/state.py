"""What a node knows about a set of directories that equal a snapshot, and how they are named."""

import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from blake3 import blake3

from snapshot.content.ram import RamState
from snapshot.content.scan import TreeState
from snapshot.content.walk import SLIGHT_BYTES, SLIGHT_ENTRIES, Survey
from snapshot.errors import StoreError
from snapshot.format.records import Manifest, Tree, identity

LOGS = "logs"


class State(msgspec.Struct, array_like=True):
    manifest: Manifest
    logs: TreeState | None = None
    uppers: dict[str, TreeState] = {}
    ram: RamState | None = None
    ram_folder: str = ""

    def surveys(self) -> Iterator[tuple[str, Survey]]:
        """By folder."""
        if self.logs:
            yield LOGS, self.logs.survey
        if self.ram:
            yield self.ram_folder, self.ram.survey
        for mount, upper in self.uppers.items():
            yield upper_folder(mount), upper.survey

    def describes(self, directory: Path) -> bool:
        return all(survey.describes(f"{directory}/{folder}") for folder, survey in self.surveys())

    @property
    def disk_bytes(self) -> int:
        return sum(survey.disk_bytes for _, survey in self.surveys())

    @property
    def is_slight(self) -> bool:
        entries = sum(survey.entries for _, survey in self.surveys())
        return entries <= SLIGHT_ENTRIES and self.disk_bytes <= SLIGHT_BYTES

    def at_rest(self) -> None:
        """Nothing has these directories open now, so every stamp holds from this moment."""
        for tree in filter(None, (self.logs, *self.uppers.values())):
            tree.doubtful, tree.taken_ns = set(), time.time_ns()


@functools.lru_cache(256)
def upper_folder(mount: str) -> str:
    return "upper-" + blake3(mount.encode()).hexdigest(8)


@functools.lru_cache(256)
def work_folder(mount: str) -> str:
    return "work-" + blake3(mount.encode()).hexdigest(8)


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
