"""System calls that `os` has only if Python was built against a recent C library. Conda's was not."""

from __future__ import annotations

import ctypes
import os

# The same numbers on every architecture.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = ctypes.c_long(424), ctypes.c_long(434)
_CLOSE_ON_EXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)
_syscall, _memfd_create = _libc.syscall, _libc.memfd_create


def pidfd_open(pid: int) -> int:
    return _checked(_syscall(_PIDFD_OPEN, pid, 0))


def pidfd_send_signal(handle: int, number: int) -> None:
    _checked(_syscall(_PIDFD_SEND_SIGNAL, handle, number, None, 0))


def memfd_create(name: str) -> int:
    return _checked(_memfd_create(name.encode(), _CLOSE_ON_EXEC))


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
