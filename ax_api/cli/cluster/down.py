"""`ax down`."""

from __future__ import annotations

import os
import signal

import click

from ax_api.cli.session import Session, pass_session
from substrate.client.endpoint import Endpoint, find_home
from substrate.cluster.home import Home
from substrate.cluster.launch import shut_down, wait_until_free


@click.command("down")
@click.option(
    "--force", is_flag=True, help="Stop even if a suspend fails. That actor loses its unsaved work."
)
@pass_session
def command(session: Session, force: bool) -> None:
    """Suspend everything and stop the cluster. The next `ax up` resumes what was running.

    On a joined Ray cluster, this stops only the server, and the actors go on.

    \b
    Examples:
      ax down
    """
    home = Home(find_home())
    is_local = home.server_file.exists() and Endpoint.of_home(home.path).address == session.endpoint.address
    if is_local and home.is_claimed() and home.pid_file.exists():
        # A call would be passed on to the leader, which may be another server.
        os.kill(int(home.pid_file.read_text()), signal.SIGTERM)
        embedded = False
    else:
        embedded = shut_down(session.endpoint, force=force).embedded
    if is_local:
        wait_until_free(home.path)
    click.echo("The cluster is down." if embedded else "The server has stopped.")
