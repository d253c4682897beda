"""`ax token`."""

from __future__ import annotations

import time

import click

from ax_api.cli.session import QUICK, Session, pass_session
from ax_api.cli.text import NONE, age, table
from substrate.proto import control_pb2 as pb

admin_option = click.option("--admin", is_flag=True, help="For the whole cluster, in place of one atespace.")


@click.group("token")
def command() -> None:
    """Create, list or revoke access tokens. A token is limited to one atespace, unless it is --admin.

    \b
    Examples:
      ax token create ci -a team
      ax token list
      ax token revoke ci -a team
    """


@command.command()
@click.argument("name")
@admin_option
@click.option(
    "--image",
    "images",
    metavar="REPOSITORY",
    multiple=True,
    help="Let it pull HOST/NAME, or HOST/PREFIX/*, with the server's credentials. May be repeated.",
)
@pass_session
def create(session: Session, name: str, admin: bool, images: tuple[str, ...]) -> None:
    """Print a new token, for use as AX_TOKEN. It cannot be shown again.

    \b
    Examples:
      ax token create ci -a team --image 'ghcr.io/team/*'
    """
    asked = pb.Token(atespace=_scope(session, admin), name=name, images=images)
    click.echo(session.control.CreateToken(asked, timeout=QUICK).secret)


@command.command("list")
@pass_session
def list_tokens(session: Session) -> None:
    """List the tokens of every atespace, or of the one that -a names.

    \b
    Examples:
      ax token list
    """
    found = session.control.ListTokens(pb.ListRequest(atespace=session.chosen_atespace or "*"), timeout=QUICK)
    rows = [
        (token.name, token.atespace, ",".join(token.images) or NONE, age(time.time() - token.created_at))
        for token in found.tokens
    ]
    click.echo("\n".join(table([("NAME", "ATESPACE", "IMAGES", "AGE"), *rows])))


@command.command()
@click.argument("name")
@admin_option
@pass_session
def revoke(session: Session, name: str, admin: bool) -> None:
    """Refuse a token from now on, and end its open calls. What it started runs on.

    \b
    Examples:
      ax token revoke ci -a team
    """
    session.control.RevokeToken(pb.Ref(atespace=_scope(session, admin), name=name), timeout=QUICK)
    click.echo(f"token/{name} revoked")


def _scope(session: Session, admin: bool) -> str:
    if admin and session.chosen_atespace:
        raise click.UsageError("--admin covers every atespace: give either it or -a")
    return "*" if admin else session.atespace
