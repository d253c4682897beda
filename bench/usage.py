"""What the machine and a cluster's processes use."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil

T = TypeVar("T")

MIB = 1 << 20


def _kib_fields(file: str, *names: str) -> int:
    fields = dict(re.findall(r"^(\w+):\s+(\d+) kB", Path(file).read_text(), re.MULTILINE))
    return sum(int(fields.get(name, 0)) for name in names) << 10


def machine_memory() -> int:
    """What the kernel cannot drop. It sees sandboxes' memory files, which no process's figures do."""
    return _kib_fields("/proc/meminfo", "AnonPages", "Shmem", "SUnreclaim", "KernelStack", "PageTables")


def own_memory(pid: int) -> int:
    """Without the files that it has mapped, which are the kernel's cache."""
    return _kib_fields(f"/proc/{pid}/status", "RssAnon", "RssShmem")


def memory_outside(store: int) -> int:
    """The machine's, without that of the store's process, which would be on other machines."""
    return machine_memory() - own_memory(store)


def family(pid: int) -> list[psutil.Process]:
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def total(processes: list[psutil.Process], measure: Callable[[psutil.Process], float]) -> float:
    found = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            found += measure(process)
    return found


@contextmanager
def sampled(measure: Callable[[], T], every: float) -> Iterator[list[T]]:
    samples, over = [measure()], threading.Event()

    def keep_sampling() -> None:
        while not over.wait(every):
            samples.append(measure())

    with ThreadPoolExecutor(1) as thread:
        sampling = thread.submit(keep_sampling)
        try:
            yield samples
        finally:
            over.set()
    sampling.result()
