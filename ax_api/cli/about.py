"""Commands about `ax` itself."""

from __future__ import annotations

import os
from collections.abc import Sequence

import click

from ax_api.cli.root import ax
from ax_api.cli.session import Session, pass_session
from ax_api.cli.text import table
from substrate.errors import Error

PROBE_TIMEOUT = 5


@click.command()
@pass_session
def ctx(session: Session) -> None:
    """Show which server commands go to, where that setting came from, and whether it answers.

    \b
    Examples:
      ax ctx
      ax ctx --server https://ax.example.com:8080
    """
    from substrate.client.endpoint import find_home  # Late, to start quickly.
    from substrate.proto.control_pb2 import Empty

    endpoint, home = session.endpoint, find_home()
    sources = {
        "--server": "server" in session.flags,
        "AX_SERVER": os.environ.get("AX_SERVER"),
        str(home / "server"): (home / "server").exists(),
        "the default": True,
    }
    token = "from AX_TOKEN" if os.environ.get("AX_TOKEN", "").strip() else f"from {home / 'token'}"
    rows = [
        ("Server:", f"{endpoint.server} (from {next(source for source, used in sources.items() if used)})"),
        ("Token:", token if endpoint.token else "none; set AX_TOKEN"),
        ("Atespace:", session.atespace),
    ]
    try:
        cluster = session.control.GetCluster(Empty(), timeout=PROBE_TIMEOUT)
    except Error as error:
        rows.append(("Status:", str(error)))
    else:
        rows += [("Status:", f"answering, version {cluster.version}"), ("Store:", cluster.store)]
    click.echo("\n".join(table(rows, gap=2)))


@click.command()
def version() -> None:
    """Print the version of the AX API and of this program.

    \b
    Examples:
      ax version
    """
    from importlib import metadata  # Late, to start quickly.

    click.echo(f"ax version v1alpha1 (ax-substrate {metadata.version('ax-substrate')})")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a script that completes commands, options, kinds and names.

    \b
    Examples:
      source <(ax completion bash)
      ax completion fish > ~/.config/fish/completions/ax.fish
    """
    from click.shell_completion import shell_complete  # Late, to start quickly.

    shell_complete(ax, {}, "ax", "_AX_COMPLETE", f"{shell}_source")


@click.command("help")
@click.argument("words", nargs=-1, metavar="[COMMAND]...")
def help_command(words: Sequence[str]) -> None:
    """Show help for a command.

    \b
    Examples:
      ax help create secret
    """
    ax.main([*words, "--help"], prog_name="ax", standalone_mode=False)
