"""`ax wait`."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress

import click

from ax_api.cli.resources import arguments
from ax_api.cli.resources.kinds import TASK
from ax_api.cli.resources.tables import phase
from ax_api.cli.session import Session, pass_session
from ax_api.cli.tasks import status
from ax_api.cli.text import printable, report
from ax_api.proto import ax_pb2 as ax
from ax_api.resources.status import FINISHED, TERMINATING
from substrate.errors import Timeout
from substrate.model.units import parse_duration

GOALS = ("Ready", "Completed", "Running", "Suspended", "Failed", "WorkspaceReady", "GatewayReady")
MOST_EXPLAINED = 50
_LONGEST_WAIT = 365 * 86400
_DELETED = "Deleted"  # In place of a phase.


@click.command()
@arguments.words_argument("[task] NAME...", [TASK])
@click.option(
    "--for",
    "goal",
    default="Completed",
    show_default=True,
    metavar="STATE",
    help=f"One of {', '.join(GOALS)}.",
)
@click.option(
    "--timeout", default="60s", show_default=True, metavar="DURATION", help="For all Tasks together."
)
@arguments.selector_option
@arguments.all_option
@pass_session
def wait(
    session: Session,
    words: Sequence[str],
    goal: str,
    timeout: str,
    selectors: Sequence[str],
    everything: bool,
) -> None:
    """Wait until each Task reaches a state or ends, and sum them up.

    Exit with 1 unless all of them reached it in time. A Task that has Completed has also been Ready and
    Running.

    \b
    Examples:
      ax wait task hello --for Ready
      ax wait -l batch=7 --timeout 30m
    """
    wanted = {one.lower(): one for one in GOALS}.get(goal.lower().removeprefix("condition="))
    if not wanted:
        raise click.UsageError(f"--for takes one of {', '.join(GOALS)}")
    deadline = time.monotonic() + min(parse_duration(timeout), _LONGEST_WAIT)
    _, names = arguments.split(words, [TASK], selecting=bool(selectors) or everything)
    tasks = {
        task.metadata.name: task for task in arguments.chosen_tasks(session, names, selectors, everything)
    }
    if not tasks:
        raise click.ClickException("there is nothing to wait for")
    for name in _settle(session, tasks, wanted, deadline):
        if reached(tasks[name], wanted):
            click.echo(f"{TASK.ref(name)} condition met")
    missed = [task for task in tasks.values() if not reached(task, wanted)]
    lines = [_explain(task, wanted) for task in missed[:MOST_EXPLAINED]]
    if len(tasks) > 1:
        counts = Counter(map(phase, tasks.values()))
        report(f"{len(tasks)} Tasks: " + ", ".join(f"{counts[each]} {each}" for each in sorted(counts)))
        lines = [
            f"{len(missed)} of {len(tasks)} Tasks did not become {wanted}",
            *(f"  {each}" for each in lines),
        ]
        lines += [f"  and {len(missed) - MOST_EXPLAINED} more"] * (len(missed) > MOST_EXPLAINED)
    if missed:
        raise click.ClickException("\n".join(lines))


def reached(task: ax.Task, goal: str) -> bool:
    # A short Task can be over before the wait begins, and a script must not depend on which came first.
    passed = phase(task) == "Completed" and goal in ("Ready", "Running")
    holds = any((one.type, one.status) == (goal, "True") for one in task.status.conditions)
    return passed or phase(task) == goal or holds


def _is_settled(task: ax.Task, goal: str) -> bool:
    return reached(task, goal) or phase(task) in (*FINISHED, TERMINATING, _DELETED)


def _settle(session: Session, tasks: dict[str, ax.Task], goal: str, deadline: float) -> Iterator[str]:
    """Update `tasks` until each is settled or time runs out. Yields each name, in order, once it is final."""
    waiting = deque(tasks)

    def settled() -> Iterator[str]:
        while waiting and _is_settled(tasks[waiting[0]], goal):
            yield waiting.popleft()

    yield from settled()
    if unsettled := [name for name in waiting if not _is_settled(tasks[name], goal)]:
        unseen, timeout = set(unsettled), max(0, deadline - time.monotonic())
        with suppress(Timeout):
            for change in status.changes(session, session.atespace, {}, unsettled, timeout):
                name = change.task.metadata.name
                unseen.discard(name)
                if change.action in ("SYNCED", "DELETED"):
                    for gone in unseen if change.action == "SYNCED" else [name]:
                        if not _is_settled(tasks[gone], goal):
                            tasks[gone].status.CopyFrom(ax.TaskStatus(phase=_DELETED))
                elif not _is_settled(tasks[name], goal):
                    tasks[name] = change.task
                yield from settled()
                if not waiting:
                    return
    yield from waiting


def _explain(task: ax.Task, goal: str) -> str:
    if phase(task) == _DELETED:
        return f'task "{task.metadata.name}" was deleted'
    return printable(("" if _is_settled(task, goal) else "timed out; ") + status.summary(task))
