"""What benchmarks share.

A benchmark is a module with `run(bench: Bench)`, listed in `bench/__main__.py`. It measures us and its
baseline in the same run, and records each comparison with `bench.compare`.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.seaweed import S3Server
from substrate.client.blocking import Client
from substrate.client.endpoint import Endpoint
from substrate.cluster.launch import ThrowawayCluster


@dataclass(frozen=True)
class Figure:
    benchmark: str
    name: str  # Says the class and the tier.
    unit: str
    ours: float
    baseline: float | None = None
    baseline_name: str = ""
    at_most: float | None = None  # For ours / baseline, or for ours alone if there is no baseline.
    at_least: float | None = None

    @property
    def ratio(self) -> float:
        return self.ours if self.baseline is None else self.ours / self.baseline

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.ratio <= self.at_most
        return None if self.at_least is None else self.ratio >= self.at_least

    def __str__(self) -> str:
        line = f"{self.name}: {self.ours:.4g} {self.unit}"
        if self.baseline is not None:
            line += f" against {self.baseline:.4g} for {self.baseline_name} = {self.ratio:.3g}x"
        if self.met is not None:
            bound = (
                f"at most {self.at_most:.3g}" if self.at_least is None else f"at least {self.at_least:.3g}"
            )
            line += f" ({bound}: {'met' if self.met else 'MISSED'})"
        return line


@dataclass
class Bench:
    s3: S3Server
    scratch: Path
    quick: bool  # Fewer rounds, to see that a benchmark works. Its figures are not for publishing.
    benchmark: str = ""
    figures: list[Figure] = field(default_factory=list)
    series: dict[str, Any] = field(default_factory=dict)  # Raw data for the report's plots.

    def compare(
        self,
        name: str,
        unit: str,
        ours: float,
        baseline: float | None = None,
        baseline_name: str = "",
        *,
        at_most: float | None = None,
        at_least: float | None = None,
    ) -> None:
        self.figures.append(
            Figure(self.benchmark, name, unit, ours, baseline, baseline_name, at_most, at_least)
        )
        print(f"  {self.figures[-1]}", flush=True)

    def rounds(self, full: int) -> int:
        return max(2, full // 10) if self.quick else full

    @contextmanager
    def cluster(self, **settings: Any) -> Iterator[tuple[ThrowawayCluster, Client]]:
        """A fresh cluster that stores in SeaweedFS, and a client of it."""
        settings.setdefault("store", self.s3.url())
        with (
            ThrowawayCluster(**settings) as cluster,
            Client(Endpoint.of_home(cluster.home)) as client,
        ):
            yield cluster, client


def percentile(samples: Sequence[float], share: float) -> float:
    return sorted(samples)[max(0, math.ceil(len(samples) * share) - 1)]


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def machine_cpu_seconds() -> float:
    """All CPU time since boot, in every process and the kernel. Time that a hypervisor took is left out."""
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")
