"""Thread pools. A job waits only for jobs of pools listed below its own, so none can deadlock."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

TRANSFERS = 16

SAVING = ThreadPoolExecutor(8, "snapshot-save")
DISK = ThreadPoolExecutor(16, "snapshot-disk")
TRANSFER = ThreadPoolExecutor(TRANSFERS, "snapshot-transfer")
COMPUTE = ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0))), "snapshot-compute")
CLEANUP = ThreadPoolExecutor(1, "snapshot-cleanup")


async def in_thread(
    pool: Executor, function: Callable[..., R], *args: Any, on_cancel: Callable[[], None] = lambda: None
) -> R:
    """Run `function` in `pool`. A cancelled caller waits for it, so that its files can then be removed."""
    future = asyncio.get_running_loop().run_in_executor(pool, function, *args)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        on_cancel()
        await asyncio.gather(future, return_exceptions=True)
        raise


async def for_each(items: Iterable[T], action: Callable[[T], Awaitable[object]], width: int = 6) -> None:
    """Act on `width` items at once. After a failure, start no more and raise it once the rest have ended."""
    remaining = iter(items)
    failures: list[Exception] = []

    async def work() -> None:
        for item in remaining:
            try:
                await action(item)
            except Exception as error:
                failures.append(error)
            if failures:
                return

    await asyncio.gather(*(work() for _ in range(width)), return_exceptions=True)
    if failures:
        raise failures[0]
