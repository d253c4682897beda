"""`ax logs`."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import click

from ax_api.cli.resources.arguments import words_argument
from ax_api.cli.resources.kinds import ACTOR, TASK
from ax_api.cli.resources.tables import phase
from ax_api.cli.sandbox.output import output_to
from ax_api.cli.sandbox.target import Target
from ax_api.cli.session import Session, pass_session
from ax_api.cli.tasks import status
from substrate.proto import control_pb2 as pb


@click.command()
@words_argument("[task|actor] NAME", (TASK, ACTOR))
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
