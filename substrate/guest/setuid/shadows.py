"""The guest's part: keeps the mount namespace in which stubs lie over setuid programs, and answers them."""

from __future__ import annotations

import ctypes
import os
import socket
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from .. import descriptors, loop
from ..paths import FOLDER, SETUID_LAUNCHER, SETUID_SOCKET, SETUID_STUB

PROGRAM_FOLDERS = ("/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin")
MAX_NAMED_PATHS = 16
_SEPARATORS = str.maketrans(dict.fromkeys(";&|()<>`'\"", " "))
_NEW_NAMESPACE, _BIND, _DETACH = 0x20000, 0x1000, 2
_CHANGES = 0x4 | 0x80 | 0x100  # inotify's IN_ATTRIB, IN_MOVED_TO and IN_CREATE
_EVENT = struct.Struct("iIII")

_libc = ctypes.CDLL(None, use_errno=True)


class Shadows:
    def __init__(self) -> None:
        self._covered: set[str] = set()
        self._plain = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        _checked(_libc.unshare(_NEW_NAMESPACE))
        self._shadowed = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        _checked(_libc.setns(self._plain, _NEW_NAMESPACE))
        os.makedirs(FOLDER, exist_ok=True)
        loop.Task(_answer_stubs(_listen()))
        self._events = _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._watched: dict[int, str] = {}
        for folder in set(map(os.path.realpath, PROGRAM_FOLDERS)):
            with suppress(OSError):
                self._watched[_checked(_libc.inotify_add_watch(self._events, folder.encode(), _CHANGES))] = (
                    folder
                )
                self._update(entry.path for entry in os.scandir(folder))
        loop.Task(self._follow_changes())

    @contextmanager
    def starting(self, command: list[str], cwd: str) -> Iterator[None]:
        """Meanwhile, children are born in the namespace. Programs that the command names are covered too."""
        words = (word for argument in command for word in argument[:4096].translate(_SEPARATORS).split())
        paths = list(dict.fromkeys(word for word in (command[0], *words) if "/" in word))
        self._update(os.path.join(cwd, path) for path in paths[:MAX_NAMED_PATHS])
        with self._entered():
            yield

    @contextmanager
    def _entered(self) -> Iterator[None]:
        _checked(_libc.setns(self._shadowed, _NEW_NAMESPACE))
        try:
            yield
        finally:
            _checked(_libc.setns(self._plain, _NEW_NAMESPACE))

    def _update(self, paths: Iterable[str]) -> None:
        for path in paths:
            with suppress(OSError):
                status = os.stat(path)
                is_special = stat.S_ISREG(status.st_mode) and status.st_mode & (stat.S_ISUID | stat.S_ISGID)
                if is_special or path in self._covered:
                    self._cover(os.path.realpath(path), _stub_like(status) if is_special else None)

    def _cover(self, path: str, stub: str | None) -> None:
        with self._entered():
            if stub and os.path.samefile(path, stub):
                return
            if path in self._covered:
                _libc.umount2(
                    os.fsencode(path), _DETACH
                )  # It fails if the file was replaced, with its mount.
                self._covered.remove(path)
            if stub:
                _checked(_libc.mount(stub.encode(), os.fsencode(path), b"", ctypes.c_ulong(_BIND), None))
                self._covered.add(path)

    async def _follow_changes(self) -> None:
        while data := await descriptors.read(self._events):
            paths, start = set(), 0
            while start < len(data):
                watch, _, _, size = _EVENT.unpack_from(data, start)
                start += _EVENT.size + size
                if size and watch in self._watched:
                    name = os.fsdecode(data[start - size : start].rstrip(b"\0"))
                    paths.add(f"{self._watched[watch]}/{name}")
            self._update(paths)


def _stub_like(status: os.stat_result) -> str:
    """A script with a program's owner and mode. Whoever may run a script must also be able to read it."""
    mode = stat.S_IMODE(status.st_mode) | (status.st_mode & 0o111) << 2
    if not os.path.exists(path := f"{FOLDER}/setuid-{status.st_uid}-{status.st_gid}-{mode:o}"):
        with open(path, "wb") as file:
            file.write(f"#!{SETUID_STUB}\n".encode())
        os.chown(path, status.st_uid, status.st_gid)
        os.chmod(path, mode)
    return path


def _listen() -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    listener.bind(SETUID_SOCKET)
    os.chmod(SETUID_SOCKET, 0o666)
    listener.listen()
    return listener


async def _answer_stubs(listener: socket.socket) -> None:
    while await loop.readable(listener.fileno()):
        with suppress(OSError), listener.accept()[0] as connection:
            stdio = [(os.POSIX_SPAWN_DUP2, connection.fileno(), number) for number in range(3)]
            os.posix_spawn(SETUID_LAUNCHER, [SETUID_LAUNCHER], {"LC_ALL": "C"}, file_actions=stdio)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
