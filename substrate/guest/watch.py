"""A program that reports the changes in a folder: `watch.py PATH flat|recursive stream|poll`.

Each line that it prints is a JSON list of `[kind, path]`, and the first is empty. It prints changes as they
happen, or with `poll`, one line for each byte of its stdin.
"""

from __future__ import annotations

import ctypes
import json
import os
import select
import struct
import sys
from contextlib import suppress

MODIFY, ATTRIB, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
DELETE_SELF, MOVE_SELF, OVERFLOW, IGNORED, IS_FOLDER = 0x400, 0x800, 0x4000, 0x8000, 0x40000000
ONLY_FOLDER = 0x1000000
KINDS = {
    CREATE | MOVED_TO: "create",
    MODIFY: "write",
    ATTRIB: "chmod",
    MOVED_FROM | MOVE_SELF: "rename",
    DELETE | DELETE_SELF: "remove",
}
EVENT = struct.Struct("iIII")  # watch, mask, cookie, the name's length
STAGED = ".ax-upload-"  # An upload's temporary file, which then takes the real name.
MAX_CHANGES = 100_000
TOO_MANY = "the folder changed faster than its changes were read, so some were lost"


class Watcher:
    def __init__(self, top: str, recursive: bool) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self.descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK)
        self.changes: list[tuple[str, str]] = []
        self._top, self._recursive = top, recursive
        self._folders: dict[int, str] = {}
        self._upload = -1  # The cookie of the last move of a staged file.
        self._add("", report=False)

    def read(self) -> None:
        with suppress(BlockingIOError):
            while len(self.changes) <= MAX_CHANGES:
                data, start = os.read(self.descriptor, 1 << 16), 0
                while start < len(data):
                    watch, mask, cookie, length = EVENT.unpack_from(data, start)
                    start += EVENT.size + length
                    self._on_event(
                        watch, mask, cookie, os.fsdecode(data[start - length : start].rstrip(b"\0"))
                    )
            sys.exit(TOO_MANY)

    def _on_event(self, watch: int, mask: int, cookie: int, name: str) -> None:
        if mask & OVERFLOW:
            sys.exit(TOO_MANY)
        folder = self._folders.pop(watch, None) if mask & IGNORED else self._folders.get(watch)
        if folder is None or (folder and not name):  # Its parent reports what happens to a folder itself.
            return
        if name.startswith(STAGED):
            self._upload = cookie if mask & MOVED_FROM else self._upload
            return
        path = os.path.join(folder, name) or "."
        self.changes += [(kind, path) for bits, kind in KINDS.items() if mask & bits]
        if mask & MOVED_TO and cookie == self._upload:
            self.changes.append(("write", path))
        elif self._recursive and mask & IS_FOLDER and mask & (CREATE | MOVED_TO):
            self._add(path, report=bool(mask & CREATE))
        elif mask & IS_FOLDER and mask & MOVED_FROM:
            for each, inner in list(self._folders.items()):
                if f"{inner}/".startswith(f"{path}/"):
                    self._libc.inotify_rm_watch(self.descriptor, each)
                    del self._folders[each]

    def _add(self, first: str, *, report: bool) -> None:
        """Watch a folder. With `report`, what it already holds was made before the watch could begin."""
        folders = [first]
        for folder in folders:
            path = os.path.join(self._top, folder)
            watch = self._libc.inotify_add_watch(self.descriptor, os.fsencode(path), sum(KINDS) | ONLY_FOLDER)
            if watch < 0 and (not folder or os.path.isdir(path)):
                sys.exit(f"{path} cannot be watched: {os.strerror(ctypes.get_errno())}")
            self._folders[watch] = folder
            with suppress(FileNotFoundError, NotADirectoryError):
                for entry in os.scandir(path) if self._recursive else ():
                    inner = os.path.join(folder, entry.name)
                    if report and not entry.name.startswith(STAGED):
                        self.changes += [("create", inner), *[("write", inner)] * entry.is_file()]
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(inner)

    def print(self) -> None:
        named = [(kind, os.fsencode(path).decode(errors="replace")) for kind, path in self.changes]
        print(json.dumps(named), flush=True)
        self.changes.clear()


def main(path: str, depth: str, mode: str) -> None:
    watcher, polled = Watcher(path, depth == "recursive"), mode == "poll"
    watcher.print()
    while True:
        ready, _, _ = select.select([watcher.descriptor, *[0] * polled], [], [])
        watcher.read()
        if 0 in ready and not os.read(0, 1):
            return
        if 0 in ready or (watcher.changes and not polled):
            watcher.print()


if __name__ == "__main__":
    main(*sys.argv[1:])
