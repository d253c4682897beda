"""`ax down`."""

from __future__ import annotations

import os

import click

from ax_api.cli.session import Session, pass_session
from ax_api.cli.text import report
from substrate.client.endpoint import Endpoint, find_home
from substrate.cluster.home import Home
from substrate.cluster.stopping import describe, stop_local, stop_through_api
from substrate.model.units import parse_duration
from substrate.proto.control_pb2 import ShutdownRequest


@click.command()
@click.option("--force", is_flag=True, help="Stop whatever happens. What cannot be saved is lost, and named.")
@click.option(
    "--grace", metavar="DURATION", help="For model calls to finish.  [default: 2m; with --force, 0]"
)
@pass_session
def down(session: Session, force: bool, grace: str | None) -> None:
    """Suspend everything and stop the cluster. The next `ax up` resumes what was running.

    On a joined Ray cluster, this stops only the server, and the actors go on.

    \b
    Examples:
      ax down
      ax down --grace 10m
    """
    request = ShutdownRequest(force=force, grace=None if grace is None else parse_duration(grace))
    home = Home(find_home())
    try:
        if _runs_in(home, session):
            outcome = stop_local(home, request, report)
        else:
            outcome = stop_through_api(session.endpoint, request, report)
    except KeyboardInterrupt:
        report("A shutdown that has begun goes on without this command. Run it again to follow it.")
        raise
    for line in describe(outcome):
        report(line)
    click.echo("The cluster is down." if outcome.embedded else "The server has stopped.")


def _runs_in(home: Home, session: Session) -> bool:
    """Whether the command is for the home's own server, with its token. The server may still be starting."""
    endpoint = session.endpoint
    if not home.path.is_dir() or not home.is_claimed():
        return False
    if not home.server_file.exists():
        return not (session.flags.get("server") or os.environ.get("AX_SERVER"))
    own = Endpoint.of_home(home.path)
    return (own.address, own.token) == (endpoint.address, endpoint.token)
