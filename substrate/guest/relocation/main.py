"""The relocation program. It fails with a message, or says that it is ready and waits for stdin to end."""

from __future__ import annotations

import os
import signal
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ..relocator import READY, SEARCH, SECONDS
from ..tracing import SUPPORTED, Thread
from . import Refused, descriptions
from .descriptions import Description
from .holdings import DeletedFile, Finder, Holdings
from .process import Process
from .substitutes import Copies, find_other_names, move_unread_bytes


def main() -> None:
    folders = [argument for argument in sys.argv[1:] if argument != SEARCH]
    signal.signal(signal.SIGALRM, _give_up)
    with ExitStack() as until_saved:
        try:
            _relocate(folders, SEARCH in sys.argv, until_saved)
        except (Refused, OSError) as error:
            sys.exit(str(error).replace("\n", " "))
        os.write(1, READY)
        os.read(0, 1)


def _relocate(folders: list[str], search: bool, until_saved: ExitStack) -> None:
    if not SUPPORTED:
        raise Refused("such files can be saved only on x86-64")
    with _within(SECONDS / 3):
        leaders = _stop_all(until_saved)
    finder = Finder(folders)
    holders = list(_holders(finder))
    files = list(finder.files.values())
    until_saved.callback((copies := Copies()).remove)
    with ExitStack() as cleanup:
        processes = [_borrow(holdings, leaders.get(holdings.pid), cleanup) for holdings in holders]
        opened = descriptions.collect(processes)
        for file, found in opened.items():
            for description in found:
                cleanup.callback(os.close, description.descriptor)
            descriptions.require_replaceable(file, found)
        with _within(SECONDS / 2):
            find_other_names(files, search=search)
            for file in files:
                if not file.substitute:
                    copies.make(file, opened.get(file, []), processes)
        _swap_descriptors(opened, cleanup)
        for process in processes:
            _swap_the_rest(process)


def _stop_all(until_saved: ExitStack) -> dict[int, Thread]:
    """Stop every process, parents first, so that none deletes another file or sees the copies."""
    stopped: dict[int, Thread] = {}
    tried: set[int] = set()
    while new := [tid for tid in _threads() if tid not in tried]:
        for tid in new:
            tried.add(tid)
            with suppress(ProcessLookupError, PermissionError):  # It has ended, or a debugger has it.
                stopped[tid] = Thread.stop(tid)
                until_saved.callback(stopped[tid].release)
    return stopped


def _other_processes() -> list[int]:
    return sorted({int(name) for name in os.listdir("/proc") if name.isdigit()} - {1, os.getpid()})


def _threads() -> Iterator[int]:
    for pid in _other_processes():
        with suppress(FileNotFoundError, ProcessLookupError):
            yield from map(int, os.listdir(f"/proc/{pid}/task"))


def _holders(finder: Finder) -> Iterator[Holdings]:
    for pid in _other_processes():
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):  # It has ended.
            if (holdings := finder.holdings(pid)).files():
                yield holdings


def _borrow(holdings: Holdings, thread: Thread | None, cleanup: ExitStack) -> Process:
    holder = f"{holdings.files()[0]} is held by process {holdings.pid}"
    if thread is None:
        raise Refused(f"{holder}, which another process is tracing")
    with open(f"/proc/{holdings.pid}/status", "rb") as status:
        if b"\nSeccomp:\t0" not in status.read():  # Its filter might kill it for our calls.
            raise Refused(f"{holder}, which has a seccomp filter")
    try:
        return Process(holdings, cleanup.enter_context(thread.borrowed()), cleanup)
    except OSError as error:
        raise Refused(f"{holder}, in which {error.strerror}") from None


def _swap_descriptors(opened: dict[DeletedFile, list[Description]], cleanup: ExitStack) -> None:
    for file, found in opened.items():
        if file.status and stat.S_ISFIFO(file.status.st_mode):
            move_unread_bytes(file, found, cleanup)
        for description in found:
            substitute = description.open_alike(file.substitute)
            for process, number in description.users:
                process.replace_descriptor(number, substitute)
            os.close(substitute)


def _swap_the_rest(process: Process) -> None:
    holdings = process.holdings
    for mapping in holdings.mappings:
        with open(mapping.file.substitute, "r+b" if mapping.shared else "rb", buffering=0) as file:
            process.replace_mapping(mapping, file.fileno())
    for held, replace in ((holdings.cwd, process.replace_cwd), (holdings.program, process.replace_program)):
        if held:
            replace(substitute := os.open(held.substitute, os.O_RDONLY))
            os.close(substitute)


@contextmanager
def _within(seconds: float) -> Iterator[None]:
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _give_up(*_: object) -> None:
    raise Refused("stopping the processes and copying such files takes too long")
