"""A light load generator: callers send requests to counters through the router, and check each reply."""

from __future__ import annotations

import asyncio
import collections
import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import uvloop

from bench.harness import machine_cpu_seconds
from bench.locust.programs import WrongState
from substrate.model.settings import split_address

REPLY_SECONDS = 300
_HEADER = re.compile(rb"\r\n(content-length|ate-tier): *([^\r]*)", re.IGNORECASE)


@dataclass
class CounterState:
    """What a counter may answer. Several requests to it can be under way at once."""

    name: str
    secret: str = ""
    sent: int = 0
    counts: set[int] = field(default_factory=set)  # Those that it has answered.

    def check(self, answer: bytes, answered_before: int) -> None:
        """`answered_before` is how many replies had come when this request was sent."""
        told = json.loads(answer)
        self.secret, count = self.secret or told["secret"], told["count"]
        if told["secret"] != self.secret or told["journal"] != "x" * count:
            raise WrongState(f"{self.name} has the wrong secret or journal")
        if count in self.counts or not answered_before < count <= self.sent:
            raise WrongState(
                f"{self.name} counted {count}: {self.sent} sent, {answered_before} answered before"
            )
        self.counts.add(count)


@dataclass
class Served:
    seconds: float = 0
    cpu_seconds: float = 0  # The whole machine's.
    latencies: list[float] = field(default_factory=list)
    tiers: collections.Counter[str] = field(default_factory=collections.Counter)
    failures: list[str] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds


@dataclass(frozen=True)
class Callers:
    router: str
    token: str
    count: int

    def send(self, targets: Iterator[CounterState], seconds: float = float("inf")) -> Served:
        """Each caller sends its next request as soon as it has a reply, until the targets or the time end."""
        served, began, cpu = Served(), time.perf_counter(), machine_cpu_seconds()

        async def call_together() -> None:
            await asyncio.gather(*(self._call(targets, began + seconds, served) for _ in range(self.count)))

        uvloop.run(call_together())
        served.seconds, served.cpu_seconds = time.perf_counter() - began, machine_cpu_seconds() - cpu
        return served

    async def _call(self, targets: Iterator[CounterState], until: float, served: Served) -> None:
        reader, writer = await asyncio.open_connection(*split_address(self.router))
        while (began := time.perf_counter()) < until and (target := next(targets, None)):
            answered = len(target.counts)
            target.sent += 1
            writer.write(
                f"POST / HTTP/1.1\r\nHost: counter\r\nate-target-actor: {target.name}\r\n"
                f"ate-token: {self.token}\r\nContent-Length: 1\r\n\r\nx".encode()
            )
            try:
                async with asyncio.timeout(REPLY_SECONDS):
                    head = await reader.readuntil(b"\r\n\r\n")
                    headers = {name.lower(): value for name, value in _HEADER.findall(head)}
                    body = await reader.readexactly(int(headers.get(b"content-length", 0)))
            except (OSError, EOFError) as error:
                head, body = b"", repr(error).encode()
            if head.startswith(b"HTTP/1.1 200"):
                served.latencies.append(time.perf_counter() - began)
                served.tiers[headers[b"ate-tier"].decode()] += 1
                target.check(body, answered)
            else:
                served.failures.append(
                    f"{target.name}: {head[9:12].decode()} {body.decode(errors='replace')}"
                )
                writer.close()
                reader, writer = await asyncio.open_connection(*split_address(self.router))
        writer.close()
