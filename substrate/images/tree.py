"""A file tree held in memory. Layers are merged here, where a hostile path can touch no real file."""

import posixpath
import stat
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path

from substrate.errors import ImageError
from substrate.images.limits import Limits
from substrate.images.paths import Parts, resolve
from substrate.images.xattrs import Xattrs

WHITEOUT = ".wh."
OPAQUE = ".wh..wh..opq"
MAX_DEPTH = 256


@dataclass(eq=False, slots=True)
class Node:
    """A directory, a regular file or a symbolic link. Hard links are one node under several names."""

    mode: int
    uid: int = 0
    gid: int = 0
    mtime: int = 0
    target: str = ""
    # A file's content is `size` bytes at `offset` in `source`.
    source: Path | None = None
    offset: int = 0
    size: int = 0
    xattrs: Xattrs = ()
    children: MutableMapping[str, "Node"] = field(default_factory=dict)

    @property
    def is_dir(self) -> bool:
        return stat.S_ISDIR(self.mode)

    def walk(self, path: str) -> Iterator[tuple[str, "Node"]]:
        """This node and all below it, parents first, in an order that depends on the names alone."""
        yield path, self
        for name in sorted(self.children):
            yield from self.children[name].walk(f"{path}/{name}")


@dataclass(frozen=True, slots=True)
class Change:
    """One entry of a layer: a new node, a hard link to another path, or neither, for a device or a pipe."""

    path: str
    node: Node | None = None
    link_to: str | None = None


class Tree:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._nodes = 0
        self._dropped: set[tuple[str, str]] = set()
        self.root = Node(stat.S_IFDIR | 0o755)

    def apply(self, layer: list[Change]) -> None:
        """Lay `layer` on top. Its whiteouts hide only what lower layers hold, wherever they come in it."""
        entries = [(*_split(change.path), change) for change in layer]
        replaced = {posixpath.join(folder, name) for folder, name, change in entries if change.node}
        for folder, name, _ in entries:
            if name.startswith(WHITEOUT):
                self._hide(folder, name, replaced)
        for folder, name, change in entries:
            # Some builders keep their own records in folders with such names.
            if name and f"/{WHITEOUT}" not in f"{folder}/{name}":
                self._put(folder, name, change)

    def _hide(self, folder: str, name: str, replaced: set[str]) -> None:
        def read_link(parts: Parts) -> str | None:
            # Where the layer puts a folder in place of a link, the link's target is not meant.
            return None if "/" + "/".join(parts) in replaced else self._read_link(parts)

        if parent := self._find(resolve(folder, read_link)):
            if name == OPAQUE:
                parent.children.clear()
            else:
                parent.children.pop(name.removeprefix(WHITEOUT), None)

    def _put(self, folder: str, name: str, change: Change) -> None:
        node = change.node if change.link_to is None else self._linked(change.link_to)
        if node is None:
            self._dropped.add((folder, name))
        siblings = self._make_folder(folder).children
        previous = siblings.pop(name, None)
        if node:
            self._count_node()
            if previous and previous.is_dir and node.is_dir:
                node.children = previous.children
            siblings[name] = node

    def _linked(self, path: str) -> Node | None:
        folder, name = _split(path)
        node = self._find((*resolve(folder, self._read_link), name))
        if node is None and (folder, name) in self._dropped:
            return None
        if node is None or node.is_dir:
            raise ImageError(f"a hard link points to {path!r}, which is not a file in the image")
        return node

    def _make_folder(self, path: str) -> Node:
        parts = resolve(path, self._read_link)
        if len(parts) > MAX_DEPTH:
            raise ImageError(f"it nests folders more than {MAX_DEPTH} deep")
        node = self.root
        for name in parts:
            if name not in node.children:
                self._count_node()
                node.children[name] = Node(stat.S_IFDIR | 0o755)
            node = node.children[name]
            if not node.is_dir:
                raise ImageError(f"a layer puts files in {path!r}, which is not a folder")
        return node

    def _count_node(self) -> None:
        """Count a node against the limit. One entry of a layer can imply many folders."""
        self._nodes += 1
        self._limits.check(0, self._nodes)

    def _find(self, parts: Parts) -> Node | None:
        node = self.root
        for name in parts:
            if name not in node.children:
                return None
            node = node.children[name]
        return node

    def _read_link(self, parts: Parts) -> str | None:
        node = self._find(parts)
        return node.target if node and stat.S_ISLNK(node.mode) else None


def _split(path: str) -> tuple[str, str]:
    return posixpath.split(posixpath.normpath("/" + path.lstrip("/")))
