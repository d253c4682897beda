"""Every kind of locust user churns, in rounds. After each, the empty cluster must be as it was before."""

from __future__ import annotations

import time
from pathlib import Path

import psutil

from bench.harness import Bench
from bench.locust import runner
from bench.usage import MIB, family, own_memory, total
from substrate.worker.spare_demand import REMEMBERED_SECONDS

MINUTES = 30
ROUNDS = 6
SETTLE_SECONDS = REMEMBERED_SECONDS + 12  # For spare sandboxes to go, and two passes of collection.
CACHE_MIB = 128  # Small enough to fill in the first round.
TOLERANCE = (
    1.1  # Allocators and pools of connections and of sandboxes come to rest at slightly different sizes.
)
OPTIONS = ("--heap-mib", 32, "--churn-mib", 4, "--actors-per-user", 6)


def levels(server: int, workers: list[int], home: Path) -> dict[str, float]:
    processes = family(server)
    cached = {(info := file.lstat()).st_ino: info.st_blocks * 512 for file in (home / "cache").rglob("*")}
    return {
        "memory, MiB": total(processes, lambda each: own_memory(each.pid)) / MIB,
        "descriptors": total(processes, psutil.Process.num_fds),
        "mounts": sum(Path(f"/proc/{pid}/mountinfo").read_text().count("\n") for pid in workers),
        "processes": len(processes),
        "cache, MiB": sum(cached.values()) / MIB,
    }


def run(bench: Bench, minutes: float = MINUTES) -> None:
    rounds, seconds = (2, 5.0) if bench.quick else (ROUNDS, max(1, 60 * minutes / ROUNDS))
    after, operations = [], 0
    with bench.cluster(workers=2, slots=4, max_residents=4, cache_size=CACHE_MIB * MIB) as (cluster, client):
        workers = [worker.pid for worker in client.workers()]
        for _ in range(rounds):
            operations += len(
                runner.run(client.endpoint, bench.scratch, len(runner.USERS), seconds, *OPTIONS)
            )
            time.sleep(SETTLE_SECONDS)
            assert not client.actors(), "locust left actors behind"
            after.append(levels(cluster.process.pid, workers, cluster.home))

    label = f"{rounds * seconds / 60:.3g} minutes of churn"
    bench.compare(f"{label}: operations, none failed", "", operations)
    bench.compare(
        f"{label}: cache", "MiB", max(each["cache, MiB"] for each in after), CACHE_MIB, "its limit", at_most=1
    )
    for name in ("memory, MiB", "descriptors", "mounts", "processes"):
        bench.compare(
            f"{label}: {name}",
            "",
            after[-1][name],
            after[0][name],
            "after the first round",
            at_most=TOLERANCE,
        )
    bench.series["after each round"] = after
