"""`ax drain`."""

from __future__ import annotations

import click

from ax_api.cli.session import Session, pass_session
from substrate.proto import control_pb2 as pb


@click.command("drain")
@click.argument("workers", metavar="WORKER...", nargs=-1, required=True)
@pass_session
def command(session: Session, workers: tuple[str, ...]) -> None:
    """Suspend a worker's actors, and place no more on it until its process restarts.

    They wake on other workers when they are next wanted, and keep their connections.

    \b
    Examples:
      ax get workers
      ax drain worker-0
    """
    for worker in workers:
        session.control.DrainWorker(pb.WorkerRef(name=worker))
        click.echo(f"worker/{worker} drained")
