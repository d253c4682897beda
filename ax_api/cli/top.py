"""`ax top`."""

from __future__ import annotations

import sys
import textwrap
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from ax_api.cli.resources.kinds import WORKER
from ax_api.cli.resources.tables import RESIDENT_HEADER, resident_cells, resource_table
from ax_api.cli.session import Session, pass_session
from ax_api.cli.text import age, printable, table
from substrate.errors import Timeout, Unavailable
from substrate.model.names import DEFAULT_ATESPACE
from substrate.proto import control_pb2 as pb

TIERS = ("running", "frozen", "cached", "stored", "new")
RECENT_SECONDS = 60
NAME_WIDTH = 28

_ORDERS: dict[str, Callable[[pb.Resident], Any]] = {
    # By CPU as it is shown, so that rows do not swap over differences that nobody sees.
    "cpu": lambda one: (-round(one.cpu, 2), one.frozen, -one.resident_memory, _name(one)),
    "memory": lambda one: (-one.resident_memory, _name(one)),
    "name": lambda one: _name(one),
}


def totals(
    cluster: pb.Cluster, workers: Sequence[pb.Worker], recent: Mapping[str, int] | None = None
) -> list[str]:
    """The lines about the whole cluster. `recent` has the last minute's calls by tier."""
    if not cluster.pid:  # A limited token sees only its own residents.
        running, frozen = sum(one.running for one in workers), sum(one.frozen for one in workers)
        return [f"Your actors in memory: {running} running, {frozen} frozen"]
    counts = cluster.actors_by_tier
    by_tier = ", ".join(f"{counts[tier]} {tier}" for tier in TIERS if counts.get(tier))
    oldest = max((worker.oldest_unsaved for worker in workers), default=0)
    lines = [
        f"Actors: {sum(counts.values())}{by_tier and f' ({by_tier})'}   Queued: {cluster.queue_depth}",
        f"Oldest unsaved work: {age(oldest) if oldest else 'none'}",
        f"Hits in all: {_hit_rates(cluster.calls_by_tier)}",
    ]
    return lines if recent is None else [*lines, f"Last minute: {_hit_rates(recent)}"]


def _hit_rates(calls: Mapping[str, int]) -> str:
    if not (total := sum(calls.values())):
        return "no calls"
    return (
        ", ".join(f"{calls[tier] / total:.1%} {tier}" for tier in TIERS if calls.get(tier))
        + f" of {total:,} calls"
    )


def tables(workers: Sequence[pb.Worker], order: str = "cpu", height: int | None = None) -> list[str]:
    """The workers, and then the actors in their memory. With a `height`, cut to that many lines."""
    fullest_first = sorted(
        workers, key=lambda one: (-one.memory_used / max(one.memory_capacity, 1), one.name)
    )
    shown = fullest_first[: _rows_in(height and height // 3, len(workers))]
    lines = resource_table(
        WORKER, sorted(shown, key=lambda one: one.name), without=("NODE", "ADDRESS"), gap=2
    )
    if len(shown) < len(workers):
        lines.append(f"... and {len(workers) - len(shown)} emptier workers; `ax get workers` lists all")
    residents = [(worker.name, one) for worker in workers for one in worker.residents]
    residents.sort(key=lambda pair: _ORDERS[order](pair[1]))
    count = _rows_in(height and height - len(lines) - 1, len(residents))
    width = NAME_WIDTH if height else None
    rows = [(worker, _cut(_name(one), width), *resident_cells(one)) for worker, one in residents[:count]]
    lines += ["", *table([("WORKER", "ACTOR", *RESIDENT_HEADER), *rows], gap=2)]
    if count < len(residents):
        lines.append(f"... and {len(residents) - count} more, by {order}; `ax top | less` lists all")
    return lines


def _rows_in(height: int | None, rows: int) -> int:
    """How many rows fit beside a header, and beside a line for those that do not."""
    return rows if height is None or rows < height else max(height - 2, 1)


def _name(resident: pb.Resident) -> str:
    return resident.name if resident.atespace == DEFAULT_ATESPACE else f"{resident.atespace}/{resident.name}"


def _cut(name: str, width: int | None) -> str:
    """Names tend to differ at their ends, so the start goes."""
    return name if width is None or len(name) <= width else "…" + name[1 - width :]


class RecentCalls:
    """Turns the server's running totals into the calls of the last RECENT_SECONDS."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, Counter[str]]] = deque()

    def add(self, now: float, calls: Mapping[str, int]) -> Counter[str]:
        latest = Counter(dict(calls))
        if self._samples and not latest >= self._samples[-1][1]:  # A new leader counts from zero.
            self._samples.clear()
        self._samples.append((now, latest))
        while len(self._samples) > 2 and self._samples[0][0] < now - RECENT_SECONDS:
            self._samples.popleft()
        return latest - self._samples[0][1]


@click.command()
@click.option(
    "--interval", type=click.FloatRange(0.05, 3600), default=1, help="Seconds between frames.  [default: 1]"
)
@click.option("--sort", "order", type=click.Choice(list(_ORDERS)), default="cpu", show_default=True)
@pass_session
def top(session: Session, interval: float, order: str) -> None:
    """Show the workers and the actors in their memory, live until Ctrl-C. Into a pipe, print all once.

    CPU is in cores. A hit is where a call found its actor.

    \b
    Examples:
      ax top
      ax top --sort memory | head -n 30
    """

    def frame(height: int | None = None, recent: RecentCalls | None = None) -> str:
        cluster = session.control.GetCluster(pb.Empty())
        workers = session.control.ListWorkers(pb.Empty()).workers
        calls = recent.add(time.monotonic(), cluster.calls_by_tier) if recent else None
        lines = [*totals(cluster, workers, calls), ""]
        return "\n".join(lines + tables(workers, order, height and max(height - len(lines) - 1, 8)))

    if not sys.stdout.isatty():
        click.echo(frame())
        return
    from rich.live import Live  # Late, to start quickly.
    from rich.text import Text

    recent = RecentCalls()
    with Live(auto_refresh=False) as live:
        text = frame(live.console.height, recent)
        while True:
            live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)
            time.sleep(interval)
            try:
                text = frame(live.console.height, recent)
            except (Unavailable, Timeout) as error:
                text = textwrap.fill(f"{printable(str(error))} (trying again)", live.console.width)
