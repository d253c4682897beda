"""`ax watch`, `ax wait` and `ax logs`."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence

import click

from ax_api.cli.resources import arguments
from ax_api.cli.resources.kinds import ACTOR, TASK, pages
from ax_api.cli.resources.tables import phase
from ax_api.cli.sandbox.target import Target
from ax_api.cli.session import Session, pass_session
from ax_api.cli.tasks import status
from ax_api.cli.text import output_to, printable
from ax_api.proto import ax_pb2 as ax
from substrate.errors import NotFound
from substrate.model.units import parse_duration
from substrate.proto import control_pb2 as pb

GOALS = ("Ready", "Completed", "Running", "Suspended", "Failed", "WorkspaceReady", "GatewayReady")
_LONGEST_WAIT = 365 * 86400


@click.command()
@arguments.words_argument("[task] NAME", [TASK])
@click.option("-f", "--follow", is_flag=True, help="Carry on until the Task is deleted.")
@pass_session
def watch(session: Session, words: Sequence[str], follow: bool) -> None:
    """Print a Task's phases until it is Running, Completed or Failed.

    The exit status is 0 for all three; scripts want `ax wait`.

    \b
    Examples:
      ax watch task hello
    """
    _, names = arguments.split(words, [TASK])
    if len(names) != 1:
        raise click.UsageError("name one Task")
    shown = explained = ""
    try:
        for task in status.states(session, names[0]):
            if not shown:
                click.echo(f"Watching task {session.atespace}/{names[0]}...")
            line = f"Phase: {phase(task):10} Actor: {task.status.actor:18} WorkerIP: {task.status.worker_ip}"
            if line != shown:
                click.echo(f"[{time.strftime('%H:%M:%S')}] {printable(shown := line)}")
            if phase(task) in ("Pending", "Failed") and status.reason(task) not in ("", explained):
                click.echo(f"  {printable(explained := status.reason(task))}", err=True)
            if phase(task) in ("Running", "Completed", "Failed") and not follow:
                click.echo(f'Task reached terminal phase "{phase(task)}".')
                return
    except NotFound:
        if not (follow and shown):
            raise
        click.echo("Task was deleted.")


@click.command()
@arguments.words_argument("[task] NAME...", [TASK])
@click.option("--for", "goal", required=True, metavar="STATE", help=f"One of {', '.join(GOALS)}.")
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
    """Wait until Tasks reach a state. Exit with 1 if one fails or time runs out.

    A Task that has Completed has also been Ready and Running.

    \b
    Examples:
      ax wait task hello --for Ready
      ax wait tasks -l batch=7 --for Completed --timeout 30m
    """
    wanted = {one.lower(): one for one in GOALS}.get(goal.lower().removeprefix("condition="))
    if not wanted:
        raise click.UsageError(f"--for takes one of {', '.join(GOALS)}")
    deadline = time.monotonic() + min(parse_duration(timeout), _LONGEST_WAIT)
    _, names = arguments.split(words, [TASK], selecting=bool(selectors) or everything)
    if not (names := arguments.chosen_names(session, TASK, names, selectors, everything)):
        raise click.ClickException("there is nothing to wait for")
    for page in pages(names):
        found = TASK.find_all(session, [(session.atespace, name) for name in page])
        for name in page:
            if not ((task := found.get((session.atespace, name))) and reached(task, wanted)):
                _wait_for(session, name, wanted, max(0, deadline - time.monotonic()))
            click.echo(f"{TASK.ref(name)} condition met")


def _wait_for(session: Session, name: str, goal: str, timeout: float) -> None:
    for task in status.states(session, name, timeout):
        if reached(task, goal):
            return
        if phase(task) in ("Failed", "Completed", "Terminating"):
            raise click.ClickException(status.summary(task))


def reached(task: ax.Task, goal: str) -> bool:
    # A short Task can be over before the wait begins, and a script must not depend on which came first.
    passed = phase(task) == "Completed" and goal in ("Ready", "Running")
    holds = any((one.type, one.status) == (goal, "True") for one in task.status.conditions)
    return passed or phase(task) == goal or holds


@click.command()
@arguments.words_argument("[task|actor] NAME", (TASK, ACTOR))
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the command ends.")
@pass_session
def logs(session: Session, words: Sequence[str], follow: bool) -> None:
    """Print what a Task's or actor's command wrote, without waking it.

    A terminal gets no control codes; a pipe gets the exact bytes.

    \b
    Examples:
      ax logs hello
      ax logs -f actor c1
    """
    target = Target.find(session, words)
    if follow and target.task:
        started = (task for task in status.states(session, target.actor.name) if phase(task) != "Pending")
        target = target._replace(task=next(started))
    target.require_sandbox()
    with output_to(sys.stdout) as write:
        for chunk in session.control.ReadLogs(pb.LogsRequest(actor=target.actor, follow=follow)):
            write(chunk.data)
