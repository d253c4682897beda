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


@e2b.command()
@click.argument("packages", nargs=-1, metavar="[PACKAGE]...")
@click.option("--index-url", default="", metavar="URL", help="A package index to use in place of PyPI.")
@click.option("--egress", multiple=True, metavar="RULE", help="Another host that the build may reach.")
@pass_session
def interpreter(session: Session, packages: tuple[str, ...], index_url: str, egress: tuple[str, ...]) -> None:
    """Make the template that the `e2b-code-interpreter` package starts from, or make it again.

    It has Python with numpy, pandas and matplotlib, and bash. Name any other packages that it should have.

    \b
    Examples:
      ax e2b interpreter
      ax e2b interpreter scipy seaborn -a team
    """
    from ax_api.e2b.interpreter import template  # Late, to start quickly.
    from substrate import Client

    with Client(session.endpoint, session.atespace) as client:
        template.install(
            client, packages, index_url, egress, lambda data: click.echo(data, err=True, nl=False)
        )
    click.echo(f'template "{template.NAME}" is ready')
