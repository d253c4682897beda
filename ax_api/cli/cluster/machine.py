"""`ax setup` and `ax doctor`."""

from __future__ import annotations

import click

from ax_api.cli.text import printable, report
from substrate.client.endpoint import find_home
from substrate.cluster.diagnosis import diagnose
from substrate.images import ImageCache
from substrate.provision.programs import redis_server
from substrate.provision.runsc_choice import fetch_best


@click.command()
def setup() -> None:
    """Fetch missing programs and the default image into the user's cache. Needs no root.

    \b
    Examples:
      ax setup
      AX_CACHE=/var/cache/ax ax setup
    """
    click.echo(f"runsc: {fetch_best(report).path}")
    click.echo(f"redis-server: {redis_server(report)}")
    click.echo(f"default image: {ImageCache().default(report).rootfs}")


@click.command()
def doctor() -> None:
    """Check this machine, ending with a real checkpoint and restore. Each failure names its fix.

    \b
    Examples:
      ax doctor
    """
    healthy = True
    for finding in diagnose(find_home().absolute(), report):
        click.echo(f"{'ok  ' if finding.passed else 'FAIL'}  {finding.subject}: {printable(finding.detail)}")
        healthy &= finding.passed
    if not healthy:
        raise click.exceptions.Exit(1)
