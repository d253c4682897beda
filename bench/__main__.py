"""`python -m bench [--quick] [NAME ...]`. Run it on a machine that is doing nothing else."""

from __future__ import annotations

import importlib
import json
import math
import os
import tempfile
import time
import traceback
from contextlib import ExitStack
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

os.environ.update(AWS_EC2_METADATA_DISABLED="true", GRPC_ENABLE_FORK_SUPPORT="0")

from bench import agents, capacity, machine, programs, soak
from bench.harness import Bench
from bench.seaweed import seaweed
from substrate.provision.cache import cache_dir, remove_tree

BENCHMARKS = (
    *("traffic", "capacity", "evictions", "create", "imports", "layers", "client", "transfers"),
    *("small_server", "large_heap", "forks", "command", "tasks", "workspaces", "agents", "python_class"),
    *("swe", "e2b_api", "harnesses", "interpreter", "real_agents", "users"),
    *("egress", "relay", "activations", "failover"),
    *("load", "overload", "ray_peer", "sizes", "pauses", "density", "million", "leader", "programs", "soak"),
)
# SeaweedFS is slow to start, so benchmarks share one. After 15 minutes it shrinks the files by whose
# growth they count uploads.
STORE_REUSE_SECONDS = 300


def measure(bench: Bench, **options: object) -> dict[str, Any]:
    """A failure is recorded, so that it costs no other benchmark its run."""
    began, failure = time.monotonic(), ""
    try:
        importlib.import_module(f"bench.{bench.benchmark}").run(bench, **options)
    except Exception as error:
        traceback.print_exc()
        failure = f"{type(error).__name__}: {error}"
    return {
        "date": datetime.now(UTC).isoformat(timespec="minutes"),
        "seconds": round(time.monotonic() - began),
        "machine": machine.describe(),
        "quick": bench.quick,
        "failure": failure,
        "figures": [asdict(figure) | {"ratio": figure.ratio, "met": figure.met} for figure in bench.figures],
        "series": bench.series,
    }


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="Few rounds, only to see that it works.")
@click.option(
    "--soak-minutes",
    type=click.FloatRange(0),
    default=soak.MINUTES,
    show_default=True,
    help="0 leaves the soak out.",
)
@click.option(
    "--program",
    "chosen",
    multiple=True,
    type=click.Choice(programs.PROGRAMS + programs.IN_DEFAULT_IMAGE),
    default=programs.PROGRAMS,
    help="For `programs`: one to run. Repeat it for more.  [default: all but asyncio]",
)
@click.option(
    "--count",
    type=click.IntRange(1),
    default=programs.INTERRUPTIONS,
    show_default=True,
    help="For `programs`: how often each is suspended or forked.",
)
@click.option("--seed", default=0, show_default=True, help="For `programs`: chooses which, and when.")
@click.option(
    "--agents",
    "agent_counts",
    multiple=True,
    type=click.IntRange(1),
    default=[agents.AGENTS],
    show_default=True,
    help="For `agents`: how many. Repeat it for more runs.",
)
@click.option(
    "--memory-mib",
    type=click.IntRange(1024),
    default=capacity.MEMORY_MIB,
    show_default=True,
    help="For `capacity`: the memory that each side has.",
)
@click.option(
    "--point-seconds",
    type=click.FloatRange(5),
    default=capacity.POINT_SECONDS,
    show_default=True,
    help="For `capacity`: how long each number of agents is measured.",
)
@click.option(
    "--edits",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    help="For `capacity`: how many modules an agent edits and tests in a step.",
)
@click.option(
    "--results",
    type=click.Path(file_okay=False, path_type=Path),
    default=Path(__file__).parent / "results",
    help="Where the JSON and the report go.  [default: bench/results]",
)
@click.argument("names", nargs=-1, type=click.Choice(BENCHMARKS))
def main(
    quick: bool,
    soak_minutes: float,
    chosen: tuple[str, ...],
    count: int,
    seed: int,
    agent_counts: tuple[int, ...],
    memory_mib: int,
    point_seconds: float,
    edits: int,
    results: Path,
    names: tuple[str, ...],
) -> None:
    options: dict[str, dict[str, object]] = {
        "agents": {"counts": agent_counts},
        "capacity": {"memory_mib": memory_mib, "point_seconds": point_seconds, "edits": edits},
        "soak": {"minutes": soak_minutes},
        "programs": {"programs": chosen, "count": count, "seed": seed},
    }
    results.mkdir(parents=True, exist_ok=True)
    cache_dir().mkdir(parents=True, exist_ok=True)
    failed, store_expires = [], -math.inf
    with ExitStack() as cleanup:
        for name in [name for name in names or BENCHMARKS if name != "soak" or soak_minutes]:
            print(name, flush=True)
            if time.monotonic() > store_expires:
                cleanup.close()
                scratch = Path(tempfile.mkdtemp(prefix="bench-", dir=cache_dir()))
                cleanup.callback(remove_tree, scratch)
                s3 = cleanup.enter_context(seaweed(scratch))
                os.environ.update(s3.environ)
                stores_own, store_expires = set(scratch.iterdir()), time.monotonic() + STORE_REUSE_SECONDS
            result = measure(Bench(s3, scratch, quick, name), **options.get(name, {}))
            (results / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
            failed += [name] if result["failure"] else []
            for entry in set(scratch.iterdir()) - stores_own:
                (remove_tree if entry.is_dir() else os.unlink)(entry)

    from bench.report import write_report  # Late, so that matplotlib is in no measurement.

    print(f"The report is {write_report(results, BENCHMARKS)}")
    if failed:
        raise click.ClickException(f"these benchmarks failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
