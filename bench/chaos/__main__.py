"""`python -m bench.chaos`: real faults on a real cluster. The seed fixes the faults, not their timing."""

from __future__ import annotations

import itertools
import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from random import Random

import click

os.environ.update(AWS_EC2_METADATA_DISABLED="true", GRPC_ENABLE_FORK_SUPPORT="0")

from bench.chaos.faults import FAULTS
from bench.chaos.history import Violation
from bench.chaos.hooks import SABOTAGE
from bench.chaos.joined_rig import JoinedRig
from bench.chaos.overload import CALLERS, Overload, Scale
from bench.chaos.rig import Rig
from bench.chaos.subject import SUBJECTS
from bench.chaos.trial import STEPS, Trials
from bench.seaweed import seaweed
from substrate.provision.cache import cache_dir, remove_tree

RESULTS = Path(__file__).parents[1] / "results" / "chaos.json"
DEFAULT_SETUP = ("embedded", "own-redis", "gvisor", "s3")
CHECK_STORE_EVERY = 10
LOST_WORKER, LOST_WORKER_SECONDS = ("kill-worker", "stall-worker"), 15


def plan(seed: int, count: int, kinds: tuple[str, ...]) -> list[tuple[str, str, str]]:
    """Each fault comes in its share, and meets a step again only after it has met them all."""
    random = Random(seed)
    rounds = {}
    for kind in kinds:
        steps = [(each, step) for each in FAULTS[kind].operations or STEPS for step in STEPS[each]]
        rounds[kind] = itertools.cycle(random.sample(steps, len(steps)))
    deck = [kind for kind in kinds for _ in range(FAULTS[kind].weight)]
    drawn: list[str] = []
    while len(drawn) < count:
        drawn += random.sample(deck, len(deck))
    return [(kind, *next(rounds[kind])) for kind in drawn[:count]]


@contextmanager
def _scratch_folder(replay: str = "") -> Iterator[Path]:
    """It is kept after a violation, for its logs."""
    cache_dir().mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="chaos-", dir=cache_dir()))
    try:
        yield folder
    except Violation as violation:
        raise click.ClickException(f"{violation}\n{replay}The logs are in {folder}") from None
    remove_tree(folder)


@click.group(help=__doc__, invoke_without_command=True)
@click.option("--faults", default=200, show_default=True, type=click.IntRange(1))
@click.option("--seed", default=1, show_default=True)
@click.option("--only", multiple=True, type=click.Choice(list(FAULTS)), help="Only faults of this kind.")
@click.option("--sabotage", type=click.Choice(list(SABOTAGE)), help="Plant a bug, to see it caught.")
@click.option("--actors", default="gvisor", show_default=True, type=click.Choice(list(SUBJECTS)))
@click.option("--store", default="s3", show_default=True, type=click.Choice(["s3", "directory"]))
@click.option("--sentinel", is_flag=True, help="Keep the records in Redis under Sentinel.")
@click.option("--joined", is_flag=True, help="Three nodes in network namespaces, with S3 and Sentinel.")
def main(
    faults: int,
    seed: int,
    only: tuple[str, ...],
    sabotage: str | None,
    actors: str,
    store: str,
    sentinel: bool,
    joined: bool,
) -> None:
    if click.get_current_context().invoked_subcommand:
        return
    if joined and store != "s3":
        raise click.UsageError("a joined cluster needs --store s3")
    setup = ["joined" if joined else "embedded", "sentinel" if sentinel or joined else "own-redis", actors]
    for kind in only:
        if missing := set(FAULTS[kind].needs) - set(setup):
            raise click.UsageError(f"{kind} needs a run that is {' and '.join(sorted(missing))}")
    kinds = only or tuple(kind for kind, fault in FAULTS.items() if set(fault.needs) <= set(setup))
    began, trials = time.monotonic(), plan(seed, faults, kinds)
    with (
        _scratch_folder(f"The seed was {seed}. ") as folder,
        seaweed(folder) if store == "s3" else nullcontext() as s3,
        JoinedRig(s3, folder, sabotage or "")
        if s3 and joined
        else Rig(s3, folder, sabotage or "", sentinel) as rig,
    ):
        figures = _run(Trials(rig, actors), trials, began)
    result = {"seed": seed, "setup": [*setup, store], **figures, "seconds": round(time.monotonic() - began)}
    click.echo(f"No violation. {json.dumps(result)}")
    if faults >= 200 and not (only or sabotage):
        RESULTS.parent.mkdir(exist_ok=True)
        name = "-".join(["chaos", *(word for word in (*setup, store) if word not in DEFAULT_SETUP)])
        RESULTS.with_stem(name).write_text(json.dumps(result, indent=1) + "\n")


def _run(running: Trials, trials: list[tuple[str, str, str]], began: float) -> dict[str, object]:
    """It prints a line for each fault, so that a run that is cut short still counts."""
    slowest: dict[str, float] = {}
    totals: Counter[str] = Counter()
    for number, (fault, operation, step) in enumerate(trials, 1):
        click.echo(
            f"{number:4} {time.monotonic() - began:5.0f} s  {fault:17}{operation:8}{step:18}", nl=False
        )
        outcome = running.run(fault, operation, step, number, connect=True)
        click.echo(
            f"{'done' if outcome.acknowledged else 'failed':7}rollbacks {outcome.rollbacks}, "
            f"connections kept {outcome.kept} ended {outcome.reset}, "
            f"all answer after {outcome.recovery:.1f} s"
        )
        totals.update(
            announced_rollbacks=outcome.rollbacks,
            connections_kept=outcome.kept,
            connections_ended=outcome.reset,
        )
        slowest[fault] = max(slowest.get(fault, 0), round(outcome.recovery, 1))
        if number % CHECK_STORE_EVERY == 0:
            running.require_sound_store()
    running.finish()
    for fault in LOST_WORKER:  # Last, so that a busy machine does not hide what else there is to find.
        if slowest.get(fault, 0) > LOST_WORKER_SECONDS:
            raise Violation(f"service took {slowest[fault]} s to return after {fault}")
    return {"faults": Counter(each[0] for each in trials), **totals, "slowest_recovery_seconds": slowest}


@main.command()
@click.option("--actors", default=Scale.actors, show_default=True, type=click.IntRange(CALLERS))
@click.option(
    "--seconds", default=Scale.traffic_seconds, show_default=True, help="Of traffic before the kill."
)
def overload(actors: int, seconds: float) -> None:
    """Hundreds of servers with unsaved work take traffic, lose a worker, and go through `ax down`."""
    with _scratch_folder() as folder, seaweed(folder) as s3:
        figures = Overload(s3, folder, Scale(actors, seconds), click.echo).run()
    click.echo(f"No violation. {json.dumps(figures)}")


if __name__ == "__main__":
    main()
