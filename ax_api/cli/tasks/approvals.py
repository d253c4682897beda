"""`ax approve` and `ax deny`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import click

from ax_api.cli.resources import arguments
from ax_api.cli.resources.kinds import APPROVAL, TASK
from ax_api.cli.resources.tables import resource_table
from ax_api.cli.session import Session, pass_session
from ax_api.cli.text import printable, report
from ax_api.proto import ax_pb2 as ax
from substrate.errors import InvalidArgument


def _decision(command: Callable[..., None]) -> click.Command:
    for decorate in (
        pass_session,
        click.option("--reason", default="", metavar="TEXT", help="For the agent, and the audit log."),
        click.option("--id", metavar="ID", help="The request, as `ax get approvals` shows it."),
        arguments.words_argument("[task] NAME", (TASK,)),
    ):
        command = decorate(command)
    return click.command()(command)


@_decision
def approve(session: Session, /, **options: Any) -> None:
    """Approve what a Task is waiting to do.

    Without --id the Task must have just one request, which a terminal shows and asks you to confirm.

    \b
    Examples:
      ax approve deployer
      ax approve deployer --id 3f9a1c07
    """
    _decide(session, session.team.Approve, confirm=sys.stdin.isatty(), **options)


@_decision
def deny(session: Session, /, **options: Any) -> None:
    """Deny what a Task is waiting to do.

    Without --id the Task must have just one request.

    \b
    Examples:
      ax deny deployer --reason "not on a Friday"
    """
    _decide(session, session.team.Deny, confirm=False, **options)


def _decide(
    session: Session,
    send: Callable[[ax.DecisionRequest], ax.Approval],
    confirm: bool,
    words: Sequence[str],
    id: str | None,
    reason: str,
) -> None:
    _, names = arguments.split(words, (TASK, APPROVAL))
    if len(names) != 1:
        raise click.UsageError("name one Task")
    if id is None:
        request = _only_request(session, names[0])
        if confirm:
            report(f"{TASK.ref(request.name)} asks: {printable(request.action)}")
            click.confirm("Approve?", abort=True, err=True)
        id = request.id
    decided = send(ax.DecisionRequest(atespace=session.atespace, name=names[0], id=id, reason=reason))
    click.echo(f"{TASK.ref(decided.name)} {decided.state.lower()}: {printable(decided.action)}")


def _only_request(session: Session, name: str) -> ax.Approval:
    pending: list[ax.Approval] = APPROVAL.get_all(session, session.atespace, name)
    if len(pending) > 1:
        listing = "\n".join(resource_table(APPROVAL, pending))
        raise InvalidArgument(f'task "{name}" has {len(pending)} requests: choose one with --id\n{listing}')
    return pending[0]
