"""Tasks that nobody awaits: kept alive, logged if they fail, and cancelled together."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

log = logging.getLogger(__name__)

Result = TypeVar("Result")

RESTART_SECONDS = 1


def is_cancelled() -> bool:
    """Whether this task must end. Python 3.11's `wait_for`, which redis-py uses, can swallow a cancel."""
    return (task := asyncio.current_task()) is not None and task.cancelling() > 0


class Background:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, Result], *, awaited: bool = False) -> asyncio.Task[Result]:
        """With `awaited`, a failure is not logged: it is for whoever still awaits the task."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(partial(self._finished, awaited))
        return task

    def keep_running(self, loop: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
        """Run a loop that others rely on. Each time that it fails, log that and start it again."""

        async def run() -> None:
            while True:
                try:
                    await loop()
                    return
                except Exception:
                    log.exception("%s failed, and is started again", getattr(loop, "__qualname__", loop))
                await asyncio.sleep(RESTART_SECONDS)

        return self.start(run())

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _finished(self, awaited: bool, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not awaited:
            log.error("%s failed", task.get_coro(), exc_info=error)


async def until_one_ends(*jobs: Coroutine[Any, Any, object]) -> None:
    """Run the jobs until one returns or raises, and then cancel the others."""
    background = Background()
    try:
        tasks = [background.start(job, awaited=True) for job in jobs]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        await background.cancel()
