"""The system calls that jail a Python actor."""

from __future__ import annotations

import ctypes
import os
import struct

from substrate.system.syscalls import NO_SETUID, READ_ONLY, checked, libc, unmount

NEW_MOUNTS, NEW_HOSTNAME, NEW_IPC = 0x20000, 0x4000000, 0x8000000
NEW_USERS, NEW_PIDS, NEW_NETWORK = 0x10000000, 0x20000000, 0x40000000
NEW_EVERYTHING = NEW_USERS | NEW_MOUNTS | NEW_PIDS | NEW_NETWORK | NEW_IPC | NEW_HOSTNAME

# These have the same numbers on every architecture.
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = map(ctypes.c_long, (428, 429, 442))
_AT_CWD, _AT_RECURSIVE, _CLONE_TREE, _FROM_DESCRIPTOR = -100, 0x8000, 1, 4
_DROP_BOUND, _NO_NEW_PRIVILEGES = 24, 38
_THIS_PROCESS = struct.pack("Ii", 0x20080522, 0)

_unshare, _setns, _syscall, _capset = (libc[name] for name in ("unshare", "setns", "syscall", "capset"))


def unshare(namespaces: int) -> None:
    checked(_unshare(namespaces), "make a namespace")


def enter(namespace: int) -> None:
    checked(_setns(namespace, 0), "enter a namespace")


def make_read_only(tree: bytes) -> None:
    change = struct.pack("4Q", READ_ONLY | NO_SETUID, 0, 0, 0)
    size = ctypes.c_size_t(len(change))
    checked(_syscall(_MOUNT_SETATTR, _AT_CWD, tree, _AT_RECURSIVE, change, size), "make mounts read-only")


def detached_mount(folder: bytes) -> int:
    """A descriptor through which another mount namespace can `attach` the folder, and nothing above it."""
    return checked(_syscall(_OPEN_TREE, _AT_CWD, folder, _CLONE_TREE | os.O_CLOEXEC), "copy a mount")


def attach(mount: int, target: bytes) -> None:
    checked(_syscall(_MOVE_MOUNT, mount, b"", _AT_CWD, target, _FROM_DESCRIPTOR), "attach a mount")


def make_root(folder: str) -> None:
    """Make a folder the root, and detach the old one."""
    os.chdir(folder)
    checked(libc.pivot_root(b".", b"."), "change the root")
    unmount(b".")
    os.chdir("/")


def forbid_gaining_capabilities() -> None:
    """Keep the programs that this process runs from getting capabilities. It keeps its own."""
    with open("/proc/sys/kernel/cap_last_cap") as last:
        drops = [(_DROP_BOUND, capability) for capability in range(int(last.read()) + 1)]
    for option, value in (*drops, (_NO_NEW_PRIVILEGES, 1)):
        checked(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))), "give up privileges")


def drop_capabilities() -> None:
    checked(_capset(_THIS_PROCESS, bytes(24)), "drop capabilities")
