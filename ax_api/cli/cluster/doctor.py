"""`ax doctor`."""

from __future__ import annotations

import click

from ax_api.cli.cluster.progress import report
from ax_api.cli.text import printable
from substrate.client.endpoint import find_home
from substrate.cluster.diagnosis import diagnose


@click.command("doctor")
def command() -> None:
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
