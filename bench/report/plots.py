"""One plot for each series that a benchmark records under these titles."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from bench.harness import percentile

OURS, THEIRS = "#1f6fb2", "#8a8a8a"
BASELINES = {"bare": "bare runsc", "whole-image": "whole image from S3"}


def draw(title: str, data: Any, file: Path) -> None:
    figure = Figure(figsize=(7.5, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    PLOTS[title](axes, data)
    figure.savefig(file)


def _latency(axes: Axes, seconds: dict[str, list[float]]) -> None:
    for name, samples in seconds.items():
        middle, tail = 1000 * median(samples), 1000 * percentile(samples, 0.95)
        label, colour = BASELINES.get(name, name), THEIRS if name in BASELINES else OURS
        axes.plot([middle, tail], [label, label], "o-", markevery=[0], color=colour)
        axes.annotate(
            f"{middle:.1f} to {tail:.1f}", (tail, label), (8, 0), textcoords="offset points", va="center"
        )
    axes.set(
        xscale="log", title="gvisor: request to first reply, by tier", xlabel="ms, from p50 (dot) to p95"
    )
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.margins(x=0.3, y=0.15)
    axes.invert_yaxis()


def _throughput(axes: Axes, data: dict[str, list[float]]) -> None:
    most = max(data["offered"])
    axes.plot([0, most], [0, most], "--", color=THEIRS, label="every request")
    axes.plot(data["offered"], data["served"], "o-", color=OURS, label="served")
    axes.set(title="gvisor: throughput against load", xlabel="requests for parked actors, per second")
    axes.set(ylabel="wakes per second", xlim=(0, None), ylim=(0, None))
    axes.legend()


def _density(axes: Axes, data: dict[str, list[float]]) -> None:
    for key, label, style, colour in (
        ("resident", "all resident, scaled", "--", THEIRS),
        ("ours", "ours", "o-", OURS),
    ):
        axes.plot(data["actors"], data[key], style, color=colour, label=f"{label}: {data[key][-1]:,.0f} MiB")
    axes.set(
        title="gvisor: machine memory",
        xlabel="actors that have run",
        ylabel="MiB",
        xlim=(0, None),
        ylim=(0, None),
    )
    axes.legend()


def _size(axes: Axes, data: dict[str, Any]) -> None:
    for (step, seconds), marker in zip(data["seconds"].items(), "osD^", strict=True):
        axes.plot(data["MiB"], seconds, marker=marker, label=step)
    axes.set(title="gvisor: cost against actor size", xlabel="MiB of random heap", ylabel="seconds")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend()


def _capacity(axes: Axes, curves: list[dict[str, Any]]) -> None:
    markers = dict(zip(sorted({curve["idle"] for curve in curves}), "so", strict=True))
    for curve in curves:
        colour, marker = OURS if curve["side"] == "ours" else THEIRS, markers[curve["idle"]]
        agents = [point["agents"] for point in curve["points"]]
        tails = [1000 * point["p95"] for point in curve["points"]]
        axes.plot(
            agents, tails, marker=marker, color=colour, label=f"{curve['side']}, {curve['idle']:.0%} idle"
        )
        axes.axhline(1000 * curve["limit"], linestyle=":", linewidth=1, color=colour)
        if curve["memory_full"]:
            axes.annotate(
                "memory full", (agents[-1], tails[-1]), (8, 0), textcoords="offset points", va="center"
            )
    axes.set(title="gvisor: a step's p95 against the number of agents", xscale="log", ylim=(0, None))
    axes.set(xlabel="agents", ylabel="ms; each side's limit is dotted")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.margins(x=0.15)
    axes.legend()


PLOTS: dict[str, Callable[[Axes, Any], None]] = {
    "latency by tier": _latency,
    "throughput against load": _throughput,
    "capacity": _capacity,
    "density": _density,
    "cost against size": _size,
}
