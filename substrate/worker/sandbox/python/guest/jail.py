"""Confines a Python actor with namespaces and a read-only root. Nearly all is set up once, per template."""

from __future__ import annotations

import os
import site
import socket
import sys

from substrate.system import syscalls
from substrate.worker.sandbox.python import kernel

WORKSPACE, SCRATCH = "/workspace", "/tmp"
# Not the whole of /usr or of a prefix: people keep their projects in those.
_PREFIX_PARTS = ("bin", "sbin", "lib", "lib64", "libexec", "share", "pyvenv.cfg")
_SYSTEM = ("/etc/ld.so.cache", "/etc/alternatives", "/etc/localtime", "/nix/store")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_LINKS = {
    "/dev/shm": SCRATCH,
    "/dev/fd": "/proc/self/fd",
    **{f"/dev/std{name}": f"/proc/self/fd/{number}" for number, name in enumerate(("in", "out", "err"))},
}
_FILES = {"/etc/passwd": f"root:x:0:0::{WORKSPACE}:/bin/sh\n", "/etc/group": "root:x:0:\n"}
_PLAIN = syscalls.NO_SETUID | syscalls.NO_DEVICES

# An interpreter may be installed below /tmp or /workspace, where an actor's own folders would cover it.
_in_private_folders: list[str] = []


def enter_template(root: str, private: list[str]) -> None:
    """Jail a template in the empty folder `root`, hiding the `private` ones. Returns in a grandchild."""
    os.setsid()
    kernel.unshare(kernel.NEW_MOUNTS)
    # Or dropping the old root would also unmount what the worker shares with its gVisor sandboxes.
    syscalls.mount(b"none", b"/", b"", syscalls.PRIVATE | syscalls.RECURSIVE)
    _build_root(root, private)
    own_process = os.open("/proc/self", os.O_PATH)
    kernel.make_root(root)
    # Mounts from an outer user namespace are locked: no capability in the new one makes them writable.
    user, group = os.geteuid(), os.getegid()
    kernel.unshare(kernel.NEW_EVERYTHING)
    for name, content in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
        with open(os.open(name, os.O_WRONLY, dir_fd=own_process), "w") as file:
            file.write(content)
    os.close(own_process)
    socket.sethostname("sandbox")
    if os.fork():
        os._exit(0)
    _mount_private_folders(1 << 30)
    kernel.forbid_gaining_capabilities()
    if os.fork():
        _outlive_children()
    sys.path[:] = filter(os.path.exists, sys.path)


def enter_activation(workspace: int, scratch_bytes: int) -> None:
    """Give a fork its own /workspace and /tmp. It must be the first process of a new PID namespace."""
    kernel.unshare(kernel.NEW_MOUNTS)
    _mount_private_folders(scratch_bytes, workspace)
    os.chdir(WORKSPACE)
    kernel.drop_capabilities()


def scratch_files() -> list[str]:
    """The names of what the actor has put in /tmp."""
    ours = {path.split("/")[2] for path in _in_private_folders if _is_inside(path, [SCRATCH])}
    return sorted(set(os.listdir(SCRATCH)) - ours)


def _mount_private_folders(scratch_bytes: int, workspace: int | None = None) -> None:
    covered = {path: kernel.detached_mount(os.fsencode(path)) for path in _in_private_folders}
    syscalls.mount(b"proc", b"/proc", b"proc", _PLAIN | syscalls.NO_PROGRAMS | syscalls.READ_ONLY)
    syscalls.mount(b"tmpfs", SCRATCH.encode(), b"tmpfs", _PLAIN, b"size=%d" % scratch_bytes)
    if workspace is not None:
        kernel.attach(workspace, WORKSPACE.encode())
        os.close(workspace)
    for path, mount in covered.items():
        os.makedirs(path, exist_ok=True)
        kernel.attach(mount, os.fsencode(path))
        os.close(mount)


def _outlive_children() -> None:
    """Hold the PID namespace, so that running actors do not end with their template."""
    os.closerange(0, 3)
    try:
        while True:
            os.wait()
    finally:
        os._exit(0)


def _build_root(root: str, private: list[str]) -> None:
    syscalls.mount(b"tmpfs", os.fsencode(root), b"tmpfs", 0, b"mode=755")
    for folder in (WORKSPACE, SCRATCH, "/proc", "/dev", "/etc"):
        os.mkdir(root + folder)
    shown: list[str] = []
    for path in sorted(_visible_paths()):
        if not _is_inside(path, shown):
            _show(path, root)
            shown.append(path)
    _in_private_folders.extend(
        path for path in shown if _is_inside(path, [WORKSPACE, SCRATCH]) and os.path.isdir(path)
    )
    for path in (*_DEVICES, "/proc"):  # The kernel mounts a new /proc only where there already is one.
        _show(path, root)
    for path in map(os.path.realpath, private):
        if _is_inside(path, shown) and os.path.isdir(root + path):
            syscalls.mount(b"tmpfs", os.fsencode(root + path), b"tmpfs", 0)
    for path, target in _LINKS.items():
        os.symlink(target, root + path)
    for path, content in _FILES.items():
        with open(root + path, "w") as file:
            file.write(content)
    kernel.make_read_only(os.fsencode(root))


def _visible_paths() -> set[str]:
    prefixes = {"/", "/usr", sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)}
    paths = {os.path.join(prefix, part) for prefix in prefixes for part in _PREFIX_PARTS}
    paths |= {*_SYSTEM, *site.getsitepackages(), *({site.getusersitepackages()} & set(sys.path))}
    paths |= {os.path.realpath(path) for path in paths if os.path.islink(path)}
    return set(filter(os.path.exists, paths))


def _show(path: str, root: str) -> None:
    target = root + path
    os.makedirs(os.path.dirname(target), exist_ok=True)
    if os.path.islink(path):  # Each mount makes every activation dearer, and a link does not.
        os.symlink(os.path.realpath(path), target)
        return
    if os.path.isdir(path):
        os.makedirs(target, exist_ok=True)
    else:
        os.close(os.open(target, os.O_CREAT))
    syscalls.mount(os.fsencode(path), os.fsencode(target), b"", syscalls.BIND | syscalls.RECURSIVE)


def _is_inside(path: str, folders: list[str]) -> bool:
    return any(path.startswith(folder + "/") for folder in folders)
