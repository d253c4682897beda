"""`ax build`."""

from __future__ import annotations

import csv
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from ax_api.cli.session import Session, pass_session
from substrate.client.blocking import Client
from substrate.model.image_names import parse_new_name


@click.command()
@click.argument("folder", metavar="CONTEXT")
@click.option(
    "-t", "--tag", "tags", required=True, multiple=True, metavar="NAME[:TAG]", help="A name for it."
)
@click.option(
    "-f", "--file", metavar="FILE", help="The Dockerfile; - is stdin.  [default: CONTEXT/Dockerfile]"
)
@click.option(
    "--build-arg", "args", multiple=True, metavar="KEY[=VALUE]", help="An ARG. By default, KEY's value here."
)
@click.option("--target", metavar="STAGE", help="The stage to build.  [default: the last]")
@click.option(
    "--egress",
    multiple=True,
    metavar="RULE",
    help="HOST[:PORT] that steps may reach, or * for all public hosts.  [default: none]",
)
@click.option(
    "--secret",
    "secrets",
    multiple=True,
    metavar="id=ID[,src=FILE|,env=NAME]",
    help="For RUN --mount=type=secret.",
)
@click.option("--memory", metavar="SIZE", help="Each step's limit.  [default: 2Gi]")
@click.option("--no-cache", is_flag=True, help="Run every step again.")
@click.option("-q", "--quiet", is_flag=True, help="Print only the image's reference.")
@pass_session
def build(
    session: Session,
    folder: str,
    tags: Sequence[str],
    file: str | None,
    args: Sequence[str],
    target: str | None,
    egress: Sequence[str],
    secrets: Sequence[str],
    memory: str | None,
    no_cache: bool,
    quiet: bool,
) -> None:
    """Build a Dockerfile in sandboxes, and print the image's reference.

    \b
    Examples:
      ax build -t app --egress '*' .
      ax build -t app:test --target test --build-arg VERSION=2 --egress packages.example.com:443 .
    """
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that the step's sandbox is deleted at once.
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    other_names = [parse_new_name(tag) for tag in tags[1:]]
    pairs = [each.partition("=") for each in args]
    with Client(session.endpoint, session.atespace) as client:
        reference = client.build(
            folder,
            tags[0],
            dockerfile=sys.stdin.buffer if file == "-" else file and Path(file).expanduser().absolute(),
            args={
                key: value if equals else os.environ[key]
                for key, equals, value in pairs
                if equals or key in os.environ
            },
            target=target,
            egress=egress,
            secrets=dict(map(_secret, csv.reader(secrets))),
            memory=memory,
            no_cache=no_cache,
            on_output=None if quiet else _show,
        )
        for name in other_names:
            client.pull_image(reference, name)
    click.echo(reference)


def _show(data: bytes) -> None:
    sys.stderr.buffer.write(data)
    sys.stderr.buffer.flush()


def _secret(fields: list[str]) -> tuple[str, bytes]:
    """As in Docker, an id alone names a variable, or else a file. No message quotes what was given."""
    options = {key.lower(): value for key, _, value in (each.partition("=") for each in fields)}
    if not options.get("id") or options.keys() - {"id", "src", "source", "env", "type"}:
        raise click.UsageError("--secret takes id=ID,src=FILE or id=ID,env=NAME")
    id, source = options["id"], options.get("src") or options.get("source")
    is_variable = options.get("type") == "env" or "env" in options or (not source and id in os.environ)
    if not is_variable:
        return id, Path(source or id).expanduser().read_bytes()
    if (name := options.get("env") or source or id) not in os.environ:
        raise click.ClickException(f"the variable for the secret {id} is not set")
    return id, os.fsencode(os.environ[name])
