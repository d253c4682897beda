"""Stops another process's threads with ptrace, and makes system calls in one of them. x86-64 only.

The guest itself does not import this. It runs under gVisor in `relocation` and `setuid`, and under Linux in
the worker.
"""

from __future__ import annotations

import ctypes
import errno
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum

SUPPORTED = os.uname().machine == "x86_64"
PAGE = 4096


class Syscall(IntEnum):
    CLOSE = 3
    MMAP = 9
    MPROTECT = 10
    MUNMAP = 11
    MREMAP = 25
    GETPID = 39
    SOCKET = 41
    CONNECT = 42
    SENDMSG = 46
    RECVMSG = 47
    CLONE = 56
    WAIT4 = 61
    FCNTL = 72
    FCHDIR = 81
    SETRESUID = 117
    SETRESGID = 119
    PRCTL = 157
    RENAMEAT = 264
    DUP3 = 292
    RENAMEAT2 = 316
    SECCOMP = 317


_POKEUSER, _CONT, _GETREGS, _DETACH, _SYSCALL = 6, 7, 12, 17, 24
_SEIZE, _INTERRUPT, _GETSIGMASK, _SETSIGMASK = 0x4206, 0x4207, 0x420A, 0x420B
_MARK_SYSCALL_STOPS, _SYSCALL_STOP = 1, signal.SIGTRAP | 0x80
_SETOPTIONS, _STOP_AT_EXEC, _EXEC_STOP = 0x4200, 0x10, signal.SIGTRAP | 4 << 8
ALL_CHILDREN = 0x40000000  # wait(2)'s __WALL

# Places in `struct user_regs_struct`.
_REGISTER_COUNT = 27
_R11, _RAX, _RCX, _ORIG_RAX, _RIP, _RSP = 6, 10, 11, 15, 16, 19
_ARGUMENTS = (14, 13, 12, 7, 9, 8)
_CHANGED = (_R11, _RAX, _RCX, _ORIG_RAX, _RIP, *_ARGUMENTS)
_INSTRUCTION, _MOV_EAX, _MOV_EAX_SIZE = b"\x0f\x05", 0xB8, 5
_RESTART_CODES = (-512, -513, -514, -516)
_ALL_SIGNALS = 2**64 - 1 - (1 << signal.SIGKILL - 1) - (1 << signal.SIGSTOP - 1)
_READ_WRITE, _PRIVATE_ANONYMOUS = 3, 0x22

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_ulong] * 4
_Vector = ctypes.c_ulong * 2  # iovec
_Count = ctypes.c_ulong
_libc.process_vm_writev.argtypes = [ctypes.c_int, _Vector, _Count, _Vector, _Count, ctypes.c_ulong]


class Thread:
    """A traced thread. Every method raises ProcessLookupError once it has ended."""

    def __init__(self, tid: int) -> None:
        self.tid = tid
        self._signal = 0  # The one that it was about to take when it stopped.
        self._withheld: list[int] = []

    @classmethod
    def stop(cls, tid: int) -> Thread:
        """Stop the thread. Unlike SIGSTOP, this is hidden from its parent."""
        thread = cls(tid)
        thread._request(_SEIZE, 0, _MARK_SYSCALL_STOPS)
        thread._request(_INTERRUPT)
        thread.wait()
        return thread

    def wait(self) -> int:
        """Wait for the thread's next stop, and return its code."""
        status = os.waitpid(self.tid, ALL_CHILDREN)[1]
        if not os.WIFSTOPPED(status):
            raise ProcessLookupError(f"thread {self.tid} has ended")
        code = status >> 8
        self._signal = code if code < signal.NSIG else 0
        return code

    def run_until_exec(self) -> None:
        """Let it run until it has loaded another program, and stop it before that one's first instruction."""
        self._request(_SETOPTIONS, 0, _MARK_SYSCALL_STOPS | _STOP_AT_EXEC)
        while self._resume(_CONT) != _EXEC_STOP:
            pass
        self._request(_INTERRUPT)
        self._resume(_CONT)

    def stack_pointer(self) -> int:
        return self._registers()[_RSP]

    def release(self) -> None:
        with suppress(ProcessLookupError):
            self._request(_DETACH, 0, self._signal)

    @contextmanager
    def borrowed(self) -> Iterator[Caller]:
        """Lend the thread for system calls. Afterwards it is stopped as before, and its own call goes on."""
        registers, mask = self._registers(), self._mask()
        memory = os.open(f"/proc/{self.tid}/mem", os.O_RDONLY)
        try:
            caller = Caller(self, memory)
            self._set_mask(_ALL_SIGNALS)
            try:
                caller.call(Syscall.GETPID)
                if (lasting := self._mask()) != _ALL_SIGNALS:  # It was in a call such as sigsuspend.
                    mask = lasting
                    self._set_mask(_ALL_SIGNALS)
                with caller.scratch_page():
                    yield caller
            finally:
                if registers[_RAX] in _RESTART_CODES:  # gVisor looks for these only after a call has failed.
                    with suppress(OSError):
                        caller.call(Syscall.CLOSE, -1)
                self._set_registers({place: registers[place] for place in _CHANGED})
                # Only on its way out of such a stop does the kernel restart an interrupted call.
                self._request(_INTERRUPT)
                self._resume(_CONT)
                self._set_mask(mask)
                while self._withheld:
                    os.kill(self.tid, self._withheld.pop())
        finally:
            os.close(memory)

    def call_at(self, address: int, number: int, arguments: tuple[int, ...]) -> int:
        padded = zip(_ARGUMENTS, (*arguments, *[0] * len(_ARGUMENTS)), strict=False)
        self._set_registers({_RIP: address, _RAX: number, _ORIG_RAX: -1, **dict(padded)})
        for _ in ("entry", "exit"):
            while self._resume(_SYSCALL) != _SYSCALL_STOP:
                pass
        return self._registers()[_RAX]

    def _resume(self, request: int) -> int:
        """Runs no signal handler: the kernel queues a blocked signal again, and any other is withheld."""
        if self._signal and not self._mask() >> self._signal - 1 & 1:
            self._withheld.append(self._signal)
            self._signal = 0
        self._request(request, 0, self._signal)
        return self.wait()

    def _registers(self) -> list[int]:
        registers = (ctypes.c_long * _REGISTER_COUNT)()
        self._request(_GETREGS, 0, ctypes.addressof(registers))
        return list(registers)

    def _set_registers(self, values: dict[int, int]) -> None:
        """One by one: gVisor's PTRACE_SETREGS would also bring back stale floating-point registers."""
        for place, value in values.items():
            self._request(_POKEUSER, 8 * place, value)

    def _mask(self) -> int:
        mask = ctypes.c_uint64()
        self._request(_GETSIGMASK, 8, ctypes.addressof(mask))
        return mask.value

    def _set_mask(self, signals: int) -> None:
        mask = ctypes.c_uint64(signals)
        self._request(_SETSIGMASK, 8, ctypes.addressof(mask))

    def _request(self, request: int, address: int = 0, data: int = 0) -> None:
        if _libc.ptrace(request, self.tid, address, data) < 0:
            code = ctypes.get_errno()
            raise OSError(code, f"cannot trace thread {self.tid}: {os.strerror(code)}")


class Caller:
    """Makes system calls in a borrowed thread, and reaches its memory."""

    scratch: int  # The address of a page for arguments.

    def __init__(self, thread: Thread, memory: int) -> None:
        self._thread, self._memory = thread, memory
        self._instruction = self._find_instruction()

    def call(self, number: Syscall, *arguments: int) -> int:
        result = self._thread.call_at(self._instruction, number, arguments)
        if -PAGE < result < 0:
            raise OSError(-result, f"{number.name.lower()} failed: {os.strerror(-result)}")
        return result

    def read(self, address: int, size: int) -> bytes:
        return os.pread(self._memory, size, address)

    def write(self, address: int, data: bytes) -> int:
        """Write to the process's writable memory, and return the address."""
        ours = ctypes.create_string_buffer(data, len(data))
        local, remote = (_Vector(start, len(data)) for start in (ctypes.addressof(ours), address))
        if _libc.process_vm_writev(self._thread.tid, local, 1, remote, 1, 0) != len(data):
            raise OSError(ctypes.get_errno(), "its memory cannot be written")
        return address

    @contextmanager
    def scratch_page(self) -> Iterator[None]:
        self.scratch = self.call(Syscall.MMAP, 0, PAGE, _READ_WRITE, _PRIVATE_ANONYMOUS, -1, 0)
        try:
            yield
        finally:
            self.call(Syscall.MUNMAP, self.scratch, PAGE)

    def _find_instruction(self) -> int:
        """Any `syscall` in its code will do. The vDSO has some and is small, but gVisor does not label it."""
        with open(f"/proc/{self._thread.tid}/maps", "rb") as maps:
            spans = [line.split()[0].split(b"-") for line in maps if b" r-xp " in line]
        for size, start in sorted((int(end, 16) - int(start, 16), int(start, 16)) for start, end in spans):
            with suppress(OSError, OverflowError):
                code, at = self.read(start, size), _MOV_EAX_SIZE - 1
                while (at := code.find(_INSTRUCTION, at + 1)) >= 0:
                    # After `mov eax, NUMBER`, gVisor would rewrite the pair for good, with our number.
                    if code[at - _MOV_EAX_SIZE] != _MOV_EAX:
                        return start + at
        raise OSError(errno.ENOEXEC, "no system call can be made")
