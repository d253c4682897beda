"""Runs the private Redis, and starts it again when it dies. It has every write that it acknowledged."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from substrate.cluster.redis_server import RedisServer
from substrate.errors import Error
from substrate.provision import Report
from substrate.storage.free_space import disk_problem

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
MAX_PAUSE_SECONDS = 5.0
STEADY_SECONDS = 2.0  # A Redis that dies sooner than this after its start is failing for a lasting reason.


@contextmanager
def private_redis(directory: Path, report: Report) -> Iterator[RedisServer]:
    redis, over = RedisServer(directory, report), threading.Event()
    redis.start()
    watcher = threading.Thread(target=_watch, args=(redis, directory, report, over), name="redis-watcher")
    watcher.start()
    try:
        yield redis
    finally:
        over.set()
        watcher.join()
        redis.stop()


def _watch(redis: RedisServer, directory: Path, report: Report, over: threading.Event) -> None:
    pause, started, reported = POLL_SECONDS, 0.0, False
    while not over.wait(pause):
        if redis.running:
            if time.monotonic() - started > STEADY_SECONDS:
                pause = POLL_SECONDS
        elif problem := disk_problem(directory):  # It would load its data, and exit at its first write.
            if not reported:
                log.error("%s", problem)
                report(f"Error: {problem}")
            reported = True
        else:
            log.error("Redis has died, and is started again")
            try:
                redis.launch()
            except (Error, OSError) as error:
                log.error("%s", error)
            pause, started, reported = min(2 * pause, MAX_PAUSE_SECONDS), time.monotonic(), False
