"""`ax demo`."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from ax_api.cli.text import report
from ax_api.cli.top import tables
from ax_api.demo.agents import python_packages, run_agents
from ax_api.demo.job import Outcome, run_job
from ax_api.demo.team import TeamDemo
from substrate.client.blocking import Client
from substrate.client.endpoint import Endpoint
from substrate.cluster.launch import ThrowawayCluster
from substrate.model.units import format_size, parse_size
from substrate.proto import control_pb2 as pb

# A counter takes about 32 MiB. Few fit, so that the others move through the store.
MEMORY_PER_SLOT, LEAST_FOR_A_WORKER = 48 << 20, 64 << 20
TIERS = ("running", "frozen", "cached", "stored")
# Room for about half of the actors, so that the others come back from the store.
CACHE_BYTES_PER_ACTOR = 8 << 20
AGENTS, SLOTS, CALLS, THINKING_SECONDS = 8, 2, 2, 15  # For --agents.


def _count(name: str, least: int, most: int, **options: Any) -> Callable[[Any], Any]:
    return click.option(name, type=click.IntRange(least, most), show_default=True, metavar="N", **options)


@click.command()
@_count("--actors", 1, 100_000, default=250)
@_count("--slots", 1, 256, default=8, help="How many run at once, in all.")
@click.option(
    "--memory", metavar="SIZE", help="For running and frozen actors, in all.  [default: 48Mi a slot]"
)
@_count("--rounds", 2, 1000, default=2, help="Visits to each actor.")
@click.option("--agents", is_flag=True, help="Run agents that mostly wait for their model, instead.")
@click.option("--team", is_flag=True, help="Run a lead agent and its 16 child Tasks, instead.")
def demo(actors: int, slots: int, memory: str | None, rounds: int, agents: bool, team: bool) -> None:
    """Run many stateful HTTP servers in little memory on a throwaway cluster, and check every reply.

    \b
    Examples:
      ax demo
      ax demo --actors 20 --slots 4
      ax demo --memory 8Gi
      ax demo --team --slots 1
    """
    if agents and team:
        raise click.UsageError("choose --agents or --team")
    if agents:
        _demo_agents()
        return
    workers = 1 if slots % 2 else 2
    least = workers * LEAST_FOR_A_WORKER
    room = max(slots * MEMORY_PER_SLOT, least) if memory is None else parse_size(memory)
    if room < least:
        raise click.UsageError(f"--memory must be at least {least >> 20}Mi")
    if team:
        _demo_team(workers, slots, room if memory else None)
        return
    capacity = f"{slots} slots and {format_size(room)}"
    report(f"Starting a cluster with {capacity} on {workers} Ray worker{'s' * (workers > 1)}")
    settings = {
        "workers": workers,
        "slots": slots // workers,
        "memory": room // workers,
        "cache_size": actors * CACHE_BYTES_PER_ACTOR,
    }
    with ThrowawayCluster(report, **settings) as cluster, Client(Endpoint.of_home(cluster.home)) as client:
        with Display() as display:
            outcome = run_job(client, actors, rounds, display.show)
        stored = _stored_bytes(cluster.home / "store")
    for line in (*outcome.checker.wrong[:10], *summary(outcome, actors, capacity, stored)):
        click.echo(line)
    if outcome.checker.wrong:
        raise click.exceptions.Exit(1)


def _demo_agents() -> None:
    packages = python_packages("anthropic", report=report)
    report(f"Starting a cluster with {SLOTS} slots")
    with ThrowawayCluster(report, workers=2, slots=SLOTS // 2, allow_loopback=True) as cluster:
        report(f"{AGENTS} agents make {CALLS} calls each to a local model that takes {THINKING_SECONDS} s")
        endpoint = Endpoint.of_home(cluster.home)
        outcome = run_agents(endpoint, packages, AGENTS, CALLS, THINKING_SECONDS, report=report)
    lines = [
        *outcome.wrong[:10],
        f"{AGENTS} agents on {SLOTS} slots: {outcome.calls} model calls, {outcome.tokens} tokens metered",
        f"finished in {outcome.seconds:.0f} s, with {outcome.suspends} snapshots; "
        f"if a waiting agent kept its slot, it would take at least {outcome.unparked_seconds:.0f} s",
        f"wrong transcripts or repeated calls: {len(outcome.wrong)}",
    ]
    click.echo("\n".join(lines))
    if outcome.wrong:
        raise click.exceptions.Exit(1)


def _demo_team(workers: int, slots: int, memory: int | None) -> None:
    report(f"Starting a cluster with {slots} slot{'s' * (slots > 1)}, and room in memory for as many Tasks")
    each = slots // workers
    settings = {"workers": workers, "slots": each, "max_residents": each}
    wrong = TeamDemo(click.echo, report).run(**settings, **({"memory": memory // workers} if memory else {}))
    click.echo("\n".join([*wrong, f"wrong results: {len(wrong)}"]))
    if wrong:
        raise click.exceptions.Exit(1)


class Display(Live):
    """The workers and their actors, live on a terminal. Elsewhere, a line for each tenth of the job."""

    def __init__(self) -> None:
        super().__init__(console=Console(stderr=True), auto_refresh=False, transient=True)
        self._tenths = 0

    def show(self, outcome: Outcome, workers: Sequence[pb.Worker]) -> None:
        count = f"{outcome.done}/{outcome.planned} replies, {len(outcome.checker.wrong)} wrong"
        if self.console.is_terminal:
            listing = Text("\n".join(tables(workers, "name", max(self.console.height - 4, 8))), no_wrap=True)
            bar = ProgressBar(outcome.planned, outcome.done, 60)
            self.update(Group(listing, bar, Text(f" {count}")), refresh=True)
        elif (tenths := 10 * outcome.done // outcome.planned) > self._tenths:
            self._tenths = tenths
            running, frozen = sum(one.running for one in workers), sum(one.frozen for one in workers)
            report(f"{count}; in memory: {running} running, {frozen} frozen")


def summary(outcome: Outcome, actors: int, capacity: str, stored: int) -> Iterator[str]:
    yield f"{actors} gvisor actors on {capacity}, {outcome.done} requests. Times are in ms."
    yield "A request includes suspending another actor to make room; a frozen actor wakes within its request."
    yield f"{'tier':8}{'count':>7}{'wake p50':>10}{'p95':>7}{'request p50':>14}{'p95':>7}"
    for tier in TIERS:
        if requests := outcome.requests.get(tier):
            wakes = outcome.wakes.get(tier) or (requests if tier == "frozen" else [])
            yield "{:8}{:>7}{:>10}{:>7}{:>14}{:>7}".format(
                tier, len(requests), *_p50_p95(wakes), *_p50_p95(requests)
            )
    held = outcome.held_bytes
    yield f"bytes stored: {format_size(stored)}, against {format_size(held)} held ({held / stored:.0f}x less)"
    yield f"wrong replies: {len(outcome.checker.wrong)}"


def _p50_p95(seconds: list[float]) -> tuple[str, str]:
    if not seconds:
        return "-", "-"
    cuts = statistics.quantiles(seconds, n=20, method="inclusive") if len(seconds) > 1 else seconds * 19
    return f"{cuts[9] * 1000:.0f}", f"{cuts[18] * 1000:.0f}"


def _stored_bytes(store: Path) -> int:
    """The size of the snapshots in the store, without the root image that all actors share."""
    total = 0
    for pack in (store / "packs").rglob("*"):
        with suppress(FileNotFoundError):  # Collection runs meanwhile.
            total += pack.stat().st_size if pack.is_file() else 0
    return total
