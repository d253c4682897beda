"""A cluster with 1,000,000 suspended actors beside one with 1,000, measured in turns.

Running a million sandboxes would take days. So a few actors are real, and the rest are copies of one's
record, written by the product's own code. Each copy has its own snapshot and pack records, but no data.
"""

from __future__ import annotations

import asyncio
import base64
import os
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median

import redis
from msgspec.structs import replace

from bench.counters import Counter, counters
from bench.harness import Bench, timed
from bench.maintenance import Maintenance
from bench.usage import family, total
from scheduler import RedisRecords
from scheduler.records.protocol import Change
from snapshot import Location, Publication
from substrate.client.blocking import Client
from substrate.client.endpoint import Endpoint
from substrate.cluster.launch import ThrowawayCluster
from substrate.cluster.redis_server import RedisServer
from substrate.proto import control_pb2 as pb
from substrate.proto.control_pb2_grpc import ControlStub
from substrate.storage.backend import connect_redis
from substrate.storage.catalog import RedisCatalog

REAL = 4
BATCH = 500
PAUSE = 0.1
TARGET = 1.2
MANY = 1_000_000
LONGEST_STALL_MS, WAKE_BESIDE_MAINTENANCE = 10, 2


def _new_id() -> str:
    return base64.b32encode(os.urandom(10)).decode().lower()


async def fill(url: str, count: int) -> None:
    """Adds copies until there are `count` actors. No server may be leading."""
    connection = await connect_redis(url)
    records, catalog = RedisRecords(connection), RedisCatalog(connection)
    term, binding = await records.acquire("bench", "", 1), (await catalog.state()).binding
    model_id = await records.find("default", "counter-0")
    assert term and binding and model_id
    (model,) = await records.load([model_id])
    writer, size = os.urandom(8), model.uploaded_bytes
    golden = writer + (1).to_bytes(4)  # The pack that a template's actors share.
    await catalog.register(binding, golden, model.held_bytes, [_new_id()], 0)

    for first in range(await records.count(), count, BATCH):
        changes, registrations, publications = [], [], []
        for number in range(first, min(first + BATCH, count)):
            snapshot, pack = _new_id(), writer + (number + 2).to_bytes(4)
            actor = replace(model, id=_new_id(), name=f"actor-{_new_id()[:10]}{number}", snapshot=snapshot)
            changes.append(Change([(None, actor)], minted=snapshot))
            registrations.append(catalog.register(binding, pack, size, [snapshot], 0))
            uses = {pack: size, golden: model.held_bytes}
            publications.append(Publication(snapshot, Location(pack, size // 2, size // 2), uses, []))
        outcomes, _ = await asyncio.gather(
            records.write(term, first, changes), asyncio.gather(*registrations)
        )
        assert not any(outcome.refusal for outcome in outcomes) and all(await catalog.publish(publications))
    await records.resign(term)
    await connection.aclose()


class Population:
    def __init__(self, bench: Bench, count: int, cleanup: ExitStack) -> None:
        self.count, self._redis = count, RedisServer(bench.scratch / f"redis-{count}")
        self._redis.start()
        cleanup.callback(self._redis.stop)
        home = bench.scratch / f"home-{count}"
        store = bench.s3.url()
        cluster = ThrowawayCluster(home=home, redis=self._redis.url, store=store, workers=1, slots=4)
        with cluster, Client(Endpoint.of_home(home)) as client:
            self._real = counters(client, REAL)
            for counter in self._real:
                counter.visit()
                counter.actor.suspend()
        with redis.Redis.from_url(self._redis.url) as admin:
            asyncio.run(fill(self._redis.url, count))
            while admin.info("persistence")["aof_rewrite_in_progress"]:  # type: ignore[index,unused-ignore]
                time.sleep(0.5)
            self.redis_bytes = int(admin.info("memory")["used_memory"])  # type: ignore[index,unused-ignore]
        self._server = cleanup.enter_context(cluster).process.pid
        self._client = cleanup.enter_context(Client(Endpoint.of_home(home)))
        self._control = ControlStub(cleanup.enter_context(self._client.endpoint.channel()))
        assert sum(self._client.cluster().actors_by_state.values()) == count
        for counter in self._real:
            counter.actor = self._client.get(counter.actor.name)
        self._page = ""
        self.maintenance = Maintenance(
            home, self._redis.url, store, self._server, self._control, self.wake, 2 if bench.quick else 30
        )

    def cpu_seconds(self) -> float:
        return total(family(self._server) + family(self._redis.pid), lambda each: sum(each.cpu_times()[:2]))

    def wake(self, number: int) -> float:
        counter: Counter = self._real[number % REAL]
        time.sleep(PAUSE)
        seconds = timed(counter.visit)
        counter.actor.suspend()
        return seconds

    def create(self, _: int) -> float:
        return timed(partial(self._client.create, template="counter"))

    def list_page(self, _: int) -> float:
        request, began = pb.ListRequest(page_size=100, page_token=self._page), time.perf_counter()
        self._page = self._control.ListActors(
            request, metadata=self._client.endpoint.metadata
        ).next_page_token
        return time.perf_counter() - began


def run(bench: Bench) -> None:
    steps: list[tuple[str, Callable[[Population, int], float], int]] = [
        ("a page of 100", Population.list_page, bench.rounds(100)),
        ("create", Population.create, bench.rounds(100)),
        ("gvisor, cached: wake", Population.wake, bench.rounds(24)),
    ]
    idle_seconds = 2 if bench.quick else 15
    times: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    with ExitStack() as cleanup:
        few, many = both = [Population(bench, n, cleanup) for n in (1000, 5000 if bench.quick else MANY)]
        for name, step, rounds in steps:
            for number in range(rounds):
                for population in both:
                    times[name, population.count].append(1000 * step(population, number))
        time.sleep(idle_seconds / 2)  # For collection to catch up.
        before = [population.cpu_seconds() for population in both]
        time.sleep(idle_seconds)
        idle = [
            100 * (each.cpu_seconds() - start) / idle_seconds
            for each, start in zip(both, before, strict=True)
        ]
        jobs = Maintenance.backup, Maintenance.collection, Maintenance.check, Maintenance.restore
        costs = {job.__name__: [job(population.maintenance) for population in both] for job in jobs}

    label, baseline = f"{many.count:,} suspended actors", f"{few.count:,}"
    each = (many.redis_bytes - few.redis_bytes) / (many.count - few.count)
    bench.compare(f"{label}: Redis for each", "B", each, at_most=1024)
    for name, _, _ in steps:
        ours, theirs = (median(times[name, population.count]) for population in (many, few))
        bench.compare(f"{label}: {name}, p50", "ms", ours, theirs, baseline, at_most=TARGET)
    bench.compare(f"{label}: idle CPU", "% of a core", idle[1], idle[0], baseline, at_most=TARGET)
    undisturbed = median(times["gvisor, cached: wake", many.count])
    for job, (small, large) in costs.items():
        name = f"{label}: {job}"
        bench.compare(f"{name}, Redis's longest command", "ms", large.stall, small.stall, baseline)
        bench.compare(f"{name}, the same against its limit", "ms", large.stall, at_most=LONGEST_STALL_MS)
        bench.compare(f"{name}, duration", "s", large.seconds)
        if large.wakes:
            wake, limit = median(large.wakes), WAKE_BESIDE_MAINTENANCE
            bench.compare(f"{name}, wake, p50", "ms", wake, undisturbed, "undisturbed", at_most=limit)
            bench.compare(f"{name}, the server's growth", "MiB", large.growth)
