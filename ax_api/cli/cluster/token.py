"""`ax token`."""

from __future__ import annotations

import time

import click

from ax_api.cli.session import Session, pass_session
from ax_api.cli.text import NONE, age, since, table
from substrate.model.units import parse_duration
from substrate.proto import control_pb2 as pb

admin_option = click.option("--admin", is_flag=True, help="For the whole cluster, in place of one atespace.")


@click.group()
def token() -> None:
    """Create, list or revoke access tokens. A token is limited to one atespace, unless it is --admin.

    \b
    Examples:
      ax token create ci -a team
      ax token list
      ax token revoke ci -a team
    """


@token.command()
@click.argument("name")
@admin_option
@click.option(
    "--image",
    "images",
    metavar="REPOSITORY",
    multiple=True,
    help="Let it pull HOST/NAME, or HOST/PREFIX/*, with the server's credentials. May be repeated.",
)
@click.option("--ttl", metavar="DURATION", help="It expires after this long, such as 8h or 30d.")
@pass_session
def create(session: Session, name: str, admin: bool, images: tuple[str, ...], ttl: str | None) -> None:
    """Print a new token, for use as AX_TOKEN. It cannot be shown again.

    \b
    Examples:
      ax token create ci -a team --image 'ghcr.io/team/*'
      ax token create visitor -a team --ttl 8h
    """
    asked = pb.Token(atespace=_scope(session, admin), name=name, images=images)
    if ttl is not None:
        if not (seconds := parse_duration(ttl)):
            raise click.UsageError("--ttl must be above 0; leave it out for a token that never expires")
        asked.ttl = seconds
    click.echo(session.control.CreateToken(asked).secret)


@token.command("list")
@pass_session
def list_tokens(session: Session) -> None:
    """List the tokens of every atespace, or of the one that -a names.

    \b
    Examples:
      ax token list
    """
    found = session.control.ListTokens(pb.ListRequest(atespace=session.chosen_atespace or "*"))
    rows = [
        (one.name, one.atespace, ",".join(one.images) or NONE, since(one.created_at), _expiry(one))
        for one in found.tokens
    ]
    click.echo("\n".join(table([("NAME", "ATESPACE", "IMAGES", "AGE", "EXPIRES"), *rows])))


@token.command()
@click.argument("name")
@admin_option
@pass_session
def revoke(session: Session, name: str, admin: bool) -> None:
    """Refuse a token from now on, and end its open calls. What it started runs on.

    \b
    Examples:
      ax token revoke ci -a team
    """
    session.control.RevokeToken(pb.Ref(atespace=_scope(session, admin), name=name))
    click.echo(f"token/{name} revoked")


def _scope(session: Session, admin: bool) -> str:
    if admin and session.chosen_atespace:
        raise click.UsageError("--admin covers every atespace: give either it or -a")
    return "*" if admin else session.atespace


def _expiry(token: pb.Token) -> str:
    if not token.expires_at:
        return "never"
    return age(left) if (left := token.expires_at - time.time()) > 0 else "expired"
