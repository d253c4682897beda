"""Reads a stack of unpacked layers as an overlay shows it, with no mount.

A stack is a list of folders, topmost first. A deleted file is a whiteout: a character device numbered 0:0.
No folder is opaque, since each name that it would hide has a whiteout of its own.
"""

import os
import stat
from collections import UserDict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from substrate.images import xattrs
from substrate.images.paths import Parts
from substrate.images.tree import Node


def lookup(stack: Sequence[Path], parts: Parts) -> list[Path]:
    """What a link-free path is: one file or link, the stack of a folder, or nothing."""
    found = list(stack)
    for name in parts:
        found = _child(found, name)
    return found


def _child(stack: Sequence[Path], name: str) -> list[Path]:
    found: list[Path] = []
    for folder in stack:
        try:
            mode = (path := folder / name).lstat().st_mode
        except (OSError, ValueError):
            continue
        if not stat.S_ISDIR(mode):
            return found if found or stat.S_ISCHR(mode) else [path]
        found.append(path)
    return found


class StackedFolder(UserDict[str, Node]):
    """The children of a folder in a stack. They are read on first use, so a small layer reads little."""

    def __init__(self, stack: Sequence[Path]) -> None:
        self._stack = stack

    @cached_property
    def on_disk(self) -> dict[str, Node]:
        names = {name for folder in self._stack for name in os.listdir(folder)}
        return {name: _node(found) for name in names if (found := _child(self._stack, name))}

    @cached_property
    def data(self) -> dict[str, Node]:  # type: ignore[override]
        return dict(self.on_disk)

    @property
    def may_have_changed(self) -> bool:
        return "data" in vars(self)

    def clear(self) -> None:
        self.data.clear()


def _node(found: list[Path]) -> Node:
    info = found[0].lstat()
    node = Node(info.st_mode, info.st_uid, info.st_gid, int(info.st_mtime), xattrs=xattrs.read(found[0]))
    if node.is_dir:
        node.children = StackedFolder(found)
    elif stat.S_ISLNK(info.st_mode):
        node.target = os.readlink(found[0])
    else:
        node.source, node.size = found[0], info.st_size
    return node
