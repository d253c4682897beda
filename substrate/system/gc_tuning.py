"""Tunes Python's garbage collector and the C allocator for a long-lived process."""

import asyncio
import gc
import time

from substrate.system.syscalls import libc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_IDLE_SECONDS, _IDLE_SHARE = 2, 0.05


def collect_less_often() -> None:
    """Raise the collection threshold and exempt existing objects. Call once the imports are done."""
    gc.freeze()
    gc.set_threshold(20_000)


def keep_no_large_buffers() -> None:
    """Have glibc unmap large buffers when they are freed. By default, each thread would keep its largest."""
    libc.mallopt(_M_MMAP_THRESHOLD, 8 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)


async def return_memory_when_idle() -> None:
    """Give the allocator's free pages back to the kernel each time that this process falls idle."""
    was_idle = False
    while True:
        before = time.process_time()
        await asyncio.sleep(_IDLE_SECONDS)
        is_idle = time.process_time() - before < _IDLE_SHARE * _IDLE_SECONDS
        if is_idle and not was_idle:
            libc.malloc_trim(0)
        was_idle = is_idle
