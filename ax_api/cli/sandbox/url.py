"""`ax url`."""

from __future__ import annotations

from collections.abc import Sequence

import click

from ax_api.cli.sandbox.target import Target
from ax_api.cli.session import Session, pass_session
from substrate.client.arguments import seconds
from substrate.proto import control_pb2 as pb


@click.command()
@click.argument("words", nargs=-1, required=True, metavar="[task|actor] NAME")
@click.argument("port", type=click.IntRange(1, 65535))
@click.option("--ttl", default="1h", metavar="DURATION", show_default=True, help="How long the URL works.")
@pass_session
def url(session: Session, words: Sequence[str], port: int, ttl: str) -> None:
    """Print a URL that opens one port of a sandbox in a browser.

    Whoever has the URL can use that port until it expires, and each request wakes the sandbox. A port of a
    Task that is not a listener of its Gateway needs `debug: true`.

    \b
    Examples:
      ax url notebook 8888
      ax url actor/c1 5173 --ttl 10m
    """
    lifetime = seconds(ttl, "--ttl")
    target = Target.find(session, words)
    target.require_ports(session, [port])
    target.require_sandbox()
    click.echo(session.control.CreateUrl(pb.UrlRequest(actor=target.actor, port=port, ttl=lifetime)).url)
