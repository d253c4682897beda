"""`ax top`."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence

import click
from rich.columns import Columns
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from ax_api.cli.session import Session, pass_session
from ax_api.cli.text import printable
from substrate.errors import Timeout, Unavailable
from substrate.model.names import DEFAULT_ATESPACE
from substrate.proto import control_pb2 as pb

SLOT_WIDTH = 16
# The mark carries the state where there is no colour.
_LOOKS = {
    "Running": ("*", "black on green"),
    "Frozen": ("=", "black on cyan"),
    "Resuming": ("+", "black on yellow"),
    "Suspending": ("-", "black on magenta"),
    "Deleting": ("x", "black on red"),
    "Free": (".", "dim"),
}


def slot_grid(workers: Sequence[pb.Worker]) -> RenderableType:
    """A row for each worker, with a cell for each slot and the actor that holds it."""
    grid = Table.grid(Column(no_wrap=True), Column(no_wrap=True, justify="right"), Column(), padding=(0, 2))
    for worker in sorted(workers, key=lambda worker: worker.name):
        cells = [_cell("Frozen" if one.frozen else one.state, _name(one)) for one in worker.residents]
        cells += [_cell("Free", "")] * (worker.slots - len(cells))
        name = Text(printable(worker.name) + (" (draining)" if worker.draining else ""), style="bold")
        grid.add_row(name, f"{len(worker.residents)}/{worker.slots}", Columns(cells))
    return grid


def _name(resident: pb.Resident) -> str:
    return resident.name if resident.atespace == DEFAULT_ATESPACE else f"{resident.atespace}/{resident.name}"


def _cell(state: str, name: str) -> Text:
    mark, style = _LOOKS.get(state, ("?", ""))
    name, room = printable(name), SLOT_WIDTH - 2
    if len(name) > room:  # Names tend to differ at their ends.
        name = "…" + name[1 - room :]
    return Text(f"{mark} {name:{room}}", style=style, no_wrap=True)


def frame(cluster: pb.Cluster, workers: Sequence[pb.Worker]) -> RenderableType:
    counts = {state: count for state, count in sorted(cluster.actors_by_state.items()) if count}
    by_state = ", ".join(f"{count} {state}" for state, count in counts.items())
    used = sum(len(worker.residents) for worker in workers)
    slots = sum(worker.slots for worker in workers)
    actors = f"Actors: {sum(counts.values())}" + (f" ({by_state})" if counts else "")
    totals = Text(printable(f"{actors}   Slots: {used}/{slots}   Queued: {cluster.queue_depth}"))
    legend = Text("  ").join(
        Text(f"{mark} {state.lower()}", style=style) for state, (mark, style) in _LOOKS.items()
    )
    return Group(totals, "", slot_grid(workers), "", legend)


@click.command()
@click.option(
    "--interval",
    type=click.FloatRange(0.05, 3600),
    default=0.25,
    show_default=True,
    help="Seconds between frames.",
)
@pass_session
def top(session: Session, interval: float) -> None:
    """Show which actor holds each slot, live until Ctrl-C. Into a pipe, print one frame.

    \b
    Examples:
      ax top
      ax top | cat
    """

    def look() -> RenderableType:
        return frame(session.control.GetCluster(pb.Empty()), session.control.ListWorkers(pb.Empty()).workers)

    if not sys.stdout.isatty():
        Console().print(look())
        return
    with Live(look(), console=Console(), auto_refresh=False) as live:
        while True:
            time.sleep(interval)
            try:
                live.update(look(), refresh=True)
            except (Unavailable, Timeout) as error:
                live.update(Text(f"{printable(str(error))} (trying again)"), refresh=True)
