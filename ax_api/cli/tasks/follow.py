"""`ax watch`."""

from __future__ import annotations

import time
from collections.abc import Sequence

import click

from ax_api.cli.resources import arguments
from ax_api.cli.resources.kinds import TASK
from ax_api.cli.resources.tables import phase
from ax_api.cli.session import Session, pass_session
from ax_api.cli.tasks import status
from ax_api.cli.text import printable
from substrate.errors import NotFound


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
