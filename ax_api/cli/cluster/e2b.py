"""`ax e2b`."""

from __future__ import annotations

import shlex

import click

from ax_api.cli.session import Session, pass_session
from ax_api.e2b import api_keys
from substrate.proto import control_pb2 as pb


@click.group()
def e2b() -> None:
    """Run programs that were written for E2B on this cluster.

    \b
    Examples:
      eval "$(ax e2b env)"
    """


@e2b.command()
@pass_session
def env(session: Session) -> None:
    """Print the variables that point E2B's SDKs here. The key holds your token, and acts in one atespace.

    \b
    Examples:
      eval "$(ax e2b env)"
      eval "$(AX_TOKEN=$TEAM_TOKEN ax e2b env -a team)"
    """
    endpoint = session.endpoint
    if not endpoint.token:
        raise click.ClickException("E2B's API needs a token: set AX_TOKEN")
    # So that a token for another atespace is refused now, and not by each program.
    session.control.ListActors(pb.ListRequest(atespace=session.atespace, page_size=1))
    address = endpoint.address._replace(port=session.control.GetCluster(pb.Empty()).e2b_port)
    variables = {
        "E2B_API_URL": address.url,
        "E2B_SANDBOX_URL": address.url,
        "E2B_API_KEY": api_keys.encode(session.atespace, endpoint.token),
        "E2B_DOMAIN": f"localhost:{address.port}" if address.is_loopback else address.target,
    }
    for name, value in variables.items():
        click.echo(f"export {name}={shlex.quote(value)}")
