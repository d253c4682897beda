"""Open file descriptions: the offset and flags that descriptors share after `dup` or `fork`."""

from __future__ import annotations

import fcntl
import os
import stat
import struct

from . import Refused
from .holdings import DeletedFile
from .process import Process

_LOCK = struct.Struct("hhqqi4x")
_CREATION_FLAGS = os.O_CREAT | os.O_EXCL | os.O_TRUNC


class Description:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor  # Ours.
        self.flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        self.users: list[tuple[Process, int]] = []

    @property
    def is_path_only(self) -> bool:
        return bool(self.flags & os.O_PATH)

    @property
    def is_readable(self) -> bool:
        return not self.is_path_only and self.flags & os.O_ACCMODE != os.O_WRONLY

    def is_behind(self, other: int) -> bool:
        """Whether a descriptor shares this description. gVisor has no kcmp(2), so toggle a flag and look."""
        if self.is_path_only or fcntl.fcntl(other, fcntl.F_GETFL) != self.flags:
            return False
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, self.flags ^ os.O_NONBLOCK)
        shared = fcntl.fcntl(other, fcntl.F_GETFL) != self.flags
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, self.flags)
        return shared

    def open_alike(self, path: str) -> int:
        descriptor = os.open(path, self.flags & ~_CREATION_FLAGS | os.O_NONBLOCK)
        if not self.is_path_only:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, self.flags)
            if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                os.lseek(descriptor, os.lseek(self.descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        return descriptor


def collect(processes: list[Process]) -> dict[DeletedFile, list[Description]]:
    found: dict[DeletedFile, list[Description]] = {}
    for process in processes:
        for number, file in process.holdings.descriptors.items():
            known, descriptor = found.setdefault(file, []), process.fetch(number)
            if description := next((each for each in known if each.is_behind(descriptor)), None):
                os.close(descriptor)
            else:
                known.append(description := Description(descriptor))
            description.users.append((process, number))
    return found


def require_replaceable(file: DeletedFile, descriptions: list[Description]) -> None:
    """Refuse a file whose contested locks or epoll registrations would stay with the old one."""
    opened = [description for description in descriptions if not description.is_path_only]
    if not opened:
        return
    processes = {process for description in opened for process, _ in description.users}
    if stat.S_ISFIFO(os.fstat(opened[0].descriptor).st_mode):
        if any(process.holdings.uses_epoll for process in processes):
            raise Refused(f"{file} is a FIFO, held by a process that uses epoll")
    elif (len(processes) > 1 and _has_record_lock(opened[0])) or (len(opened) > 1 and _has_flock(opened[0])):
        raise Refused(f"{file} is locked, and others have it open")


def _has_record_lock(description: Description) -> bool:
    query = _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    return bool(_LOCK.unpack(fcntl.fcntl(description.descriptor, fcntl.F_GETLK, query))[0] != fcntl.F_UNLCK)


def _has_flock(description: Description) -> bool:
    rival = os.open(f"/proc/self/fd/{description.descriptor}", description.flags & os.O_ACCMODE)
    try:
        fcntl.flock(rival, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    except BlockingIOError:
        return True
    finally:
        os.close(rival)
