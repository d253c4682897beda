"""Runs a setuid program for the `stub` that is connected to stdin. It is root, and distrusts the stub.

This runsc sets the effective ids to the real ones at each exec. So the program is started as root, stopped
before its first instruction, and made to take the ids that Linux would have given it.
"""

from __future__ import annotations

import errno
import fcntl
import os
import resource
import select
import signal
import socket
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress

from .. import lineage
from ..tracing import Caller, Syscall, Thread
from .stub import CANNOT_RUN, CREDENTIALS

TYPE_CHECKING = False  # This starts anew for each run, and `typing` is slow to import.
if TYPE_CHECKING:
    from typing import BinaryIO, NoReturn

_WORD = struct.Struct("Q")
_AT_UID, _AT_EUID, _AT_GID, _AT_EGID, _AT_SECURE = 11, 12, 13, 14, 23


class Invoker:
    """The process that ran the stub, as the kernel describes it."""

    def __init__(self, stub: socket.socket) -> None:
        stub.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        ancillary = stub.recvmsg(1, socket.CMSG_SPACE(CREDENTIALS.size))[1]
        pid, self.uid, self.gid = CREDENTIALS.unpack(ancillary[0][2])
        stub.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 0)
        with open(f"/proc/{pid}/status", "rb") as file:
            line = file.read().rpartition(b"\nGroups:")[2].partition(b"\n")[0]
        self.groups = [int(group) for group in line.split()]
        with open(f"/proc/{pid}/stat", "rb") as file:
            self.tag = lineage.Entry(file.read()).tag
        self.cwd = os.readlink(f"/proc/{pid}/cwd")

    def may_run(self, status: os.stat_result) -> bool:
        shift = 6 if status.st_uid == self.uid else 3 if status.st_gid in (self.gid, *self.groups) else 0
        return bool(status.st_mode & (0o111 if self.uid == 0 else 1 << shift))


class Request:
    """What the stub asks for. Each part is a line of words in hexadecimal."""

    def __init__(self, reader: BinaryIO) -> None:
        def words() -> list[bytes]:
            return [bytes.fromhex(word) for word in reader.readline().decode().split(",")[:-1]]

        self.command = words()
        self.env = dict(entry.partition(b"=")[::2] for entry in words())
        self.held, (self.umask,), self.ignored = ([int(word) for word in words()] for _ in range(3))


def main() -> None:
    stub = socket.socket(fileno=0)
    stub.setblocking(True)
    try:
        answer = f"exit {_serve(stub)}"
    except OSError as error:
        answer = error.strerror or str(error)
    with suppress(OSError):
        stub.sendall(answer.encode())
    os._exit(0)


def _serve(stub: socket.socket) -> int:
    invoker, received = Invoker(stub), []
    while descriptors := socket.recv_fds(stub, 1, 1)[1]:
        received += descriptors
    with stub.makefile("rb") as reader:
        request = Request(reader)
    endings, notifier = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(notifier, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    child = _start(invoker, request, dict(zip(request.held, received, strict=True)))
    for descriptor in received:
        os.close(descriptor)
    poller = select.poll()
    for descriptor in (stub.fileno(), endings):
        poller.register(descriptor, select.POLLIN)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if endings in dict(poller.poll()):
            os.read(endings, 4096)
        elif number := stub.recv(1):
            os.killpg(child, number[0])
        else:  # The stub was killed.
            os.killpg(child, signal.SIGKILL)
            poller.unregister(stub)
    return os.waitstatus_to_exitcode(ended[1])


def _start(invoker: Invoker, request: Request, held: dict[int, int]) -> int:
    os.setgroups(invoker.groups)
    with suppress(OSError):  # It may have been deleted.
        os.chdir(invoker.cwd)
    os.setresgid(invoker.gid, 0, 0)
    os.setresuid(invoker.uid, 0, 0)
    is_reachable = os.access(request.command[0], os.X_OK)  # This goes by the real ids.
    os.setresuid(0, 0, 0)
    if not is_reachable:
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    go, give_go = os.pipe()
    if not (child := os.fork()):
        os.close(give_go)
        _exec(go, invoker, request, held)
    try:
        thread = Thread.stop(child)
        os.write(give_go, b".")
        thread.run_until_exec()
        _set_identity(thread, invoker)
    except BaseException:
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
        raise
    thread.release()
    return child


def _exec(go: int, invoker: Invoker, request: Request, held: dict[int, int]) -> NoReturn:
    try:
        if os.read(go, 1):
            os.setsid()
            os.umask(request.umask)
            resource.setrlimit(resource.RLIMIT_RSS, (invoker.tag if invoker.tag in lineage.TAGS else -1, -1))
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            for ignored in request.ignored:
                signal.signal(ignored, signal.SIG_IGN)
            above = max(3, *held, *held.values()) + 1
            moved = {number: fcntl.fcntl(ours, fcntl.F_DUPFD_CLOEXEC, above) for number, ours in held.items()}
            os.closerange(0, above)
            for theirs, ours in moved.items():
                os.dup2(ours, theirs)
            while (nothing := os.open(os.devnull, os.O_RDWR)) < 3:  # Or its first file would be its stdout.
                os.set_inheritable(nothing, True)
            os.execve(request.command[0], request.command, request.env)
    finally:
        os._exit(CANNOT_RUN)


def _set_identity(thread: Thread, invoker: Invoker) -> None:
    """Rights come from the file that was really loaded, whatever its path names by now."""
    program = os.stat(f"/proc/{thread.tid}/exe")
    if not invoker.may_run(program):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    uid = program.st_uid if program.st_mode & stat.S_ISUID else invoker.uid
    is_setgid = program.st_mode & stat.S_ISGID and program.st_mode & stat.S_IXGRP
    gid = program.st_gid if is_setgid else invoker.gid
    # AT_SECURE makes the C library ignore LD_PRELOAD and its like.
    values = {_AT_UID: invoker.uid, _AT_EUID: uid, _AT_GID: invoker.gid, _AT_EGID: gid, _AT_SECURE: 1}
    stack = thread.stack_pointer()
    with thread.borrowed() as caller:
        for kind, address in _auxiliary_vector(caller, stack):
            if kind in values:
                caller.write(address, _WORD.pack(values.pop(kind)))
        if _AT_SECURE in values:
            raise OSError(errno.ENOEXEC, "it cannot be told to distrust its environment")
        caller.call(Syscall.SETRESGID, invoker.gid, gid, gid)
        caller.call(Syscall.SETRESUID, invoker.uid, uid, uid)


def _auxiliary_vector(caller: Caller, stack: int) -> Iterator[tuple[int, int]]:
    """Each entry's kind, and the address of its value. They follow the arguments and the environment."""

    def word(address: int) -> int:
        return int(_WORD.unpack(caller.read(address, _WORD.size))[0])

    address = stack + _WORD.size * (word(stack) + 2)
    while word(address):
        address += _WORD.size
    address += _WORD.size
    while kind := word(address):
        yield kind, address + _WORD.size
        address += 2 * _WORD.size
