"""What backups, collection, checks and a restore cost those who use the same Redis and leader meanwhile."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import redis

from snapshot import open_store
from substrate.client.endpoint import Endpoint
from substrate.cluster.home import Home, read_key
from substrate.cluster.redis_server import RedisServer
from substrate.proto import control_pb2 as pb
from substrate.proto.control_pb2_grpc import ControlStub
from substrate.storage.backend import connect_redis
from substrate.storage.backups.restore import restore_records

SLOW_MICROSECONDS = 300  # Redis logs the commands that take longer.


@dataclass
class Cost:
    stall: float = 0  # Redis's longest command, in ms.
    seconds: float = 0
    wakes: list[float] = field(default_factory=list)  # In ms.
    growth: float = 0  # Of the server's memory, in MiB.


@contextmanager
def _watching(redis_url: str) -> Iterator[Cost]:
    admin: Any = redis.Redis.from_url(redis_url)
    with admin:
        admin.config_set("slowlog-log-slower-than", SLOW_MICROSECONDS, "slowlog-max-len", 100_000)
        admin.slowlog_reset()
        cost, began = Cost(), time.perf_counter()
        yield cost
        cost.seconds = time.perf_counter() - began
        cost.stall = max([SLOW_MICROSECONDS, *(entry["duration"] for entry in admin.slowlog_get(-1))]) / 1000


@dataclass
class Maintenance:
    home: Path
    redis_url: str
    store_url: str
    server: int
    control: ControlStub
    wake: Callable[[int], float]
    check_seconds: float  # The copies have no data, so a whole check would only list a million faults.

    def backup(self) -> Cost:
        def take() -> None:
            with (self.home / "backup").open("wb") as file:
                for piece in self.control.CreateBackup(pb.Empty(), metadata=self._metadata()):
                    file.write(piece.data)

        return self._beside_wakes(take)

    def collection(self) -> Cost:
        def collect() -> None:
            assert not self.control.Collect(pb.CollectRequest(), metadata=self._metadata()).refused

        return self._beside_wakes(collect)

    def check(self) -> Cost:
        def check() -> None:
            until = time.monotonic() + self.check_seconds
            results: Any = self.control.Check(pb.CheckRequest(), metadata=self._metadata())
            for _ in results:
                if time.monotonic() > until:
                    break
            results.cancel()

        return self._beside_wakes(check)

    def restore(self) -> Cost:
        """Loads the backup into another Redis."""
        target, key = RedisServer(self.home / "restored"), read_key(Home(self.home).key_file)

        async def load() -> None:
            async with await connect_redis(target.url) as connection:
                await restore_records(self.home / "backup", connection, open_store(self.store_url), key)

        target.start()
        try:
            with _watching(target.url) as cost:
                asyncio.run(load())
        finally:
            target.stop()
        return cost

    def _beside_wakes(self, work: Callable[[], None]) -> Cost:
        server = psutil.Process(self.server)
        before = server.memory_info().rss
        with _watching(self.redis_url) as cost, ThreadPoolExecutor(1) as thread:
            working = thread.submit(work)
            for number in itertools.count():
                cost.wakes.append(1000 * self.wake(number))
                cost.growth = max(cost.growth, (server.memory_info().rss - before) / 2**20)
                if working.done():
                    break
            working.result()
        return cost

    def _metadata(self) -> Any:
        return Endpoint.of_home(self.home).metadata
