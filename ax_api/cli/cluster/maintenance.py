"""`ax drain`, `ax check`, `ax gc` and `ax backup`."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import click

from ax_api.cli.session import Session, pass_session
from ax_api.cli.text import printable, since, table
from substrate.model.units import format_size, parse_duration
from substrate.proto import control_pb2 as pb


@click.command()
@click.argument("workers", metavar="WORKER...", nargs=-1, required=True)
@pass_session
def drain(session: Session, workers: tuple[str, ...]) -> None:
    """Suspend a worker's actors, and place no more on it until its process restarts.

    They wake on other workers when they are next wanted, and keep their connections.

    \b
    Examples:
      ax get workers
      ax drain worker-0
    """
    for worker in workers:
        session.control.DrainWorker(pb.WorkerRef(name=worker), timeout=None)
        click.echo(f"worker/{worker} drained")


@click.command()
@click.option("--read-data", is_flag=True, help="Read and authenticate every byte in use.")
@pass_session
def check(session: Session, read_data: bool) -> None:
    """Find missing or altered objects, and name the actors, templates and backups that need them.

    Exits with 1 if there is damage. It changes nothing, and runs beside the cluster's work.

    \b
    Examples:
      ax check
      ax check --read-data
    """
    affected, summary = set(), pb.CheckSummary()
    for result in session.control.Check(pb.CheckRequest(read_data=read_data)):
        if result.HasField("summary"):
            summary = result.summary
            continue
        damage = result.damage
        affected.add(damage.affects)
        click.echo(printable(": ".join(filter(None, (damage.affects, damage.object, damage.problem)))))
    click.echo(f"Checked: actors {summary.actors}, snapshots {summary.snapshots}, images {summary.images}.")
    if summary.outdated:
        click.echo(
            "The store holds snapshots that are newer than the records, as after `ax restore`. So `ax gc` "
            "refuses, and nothing is collected, until `ax gc --adopt` deletes them."
        )
    if affected:
        raise click.ClickException(
            f"the store is damaged, which affects {len(affected)} of its users. Put the objects back from a "
            "copy of the store, or roll those actors back to an intact checkpoint"
        )
    click.echo("No damage found.")


@click.command()
@click.option("--grace", metavar="DURATION", help="Leave what has been unused for less than this.")
@click.option("--adopt", is_flag=True, help="Accept restored records, and delete all that is newer.")
@pass_session
def gc(session: Session, grace: str | None, adopt: bool) -> None:
    """Delete the snapshots, images and cached build steps that nothing refers to, and shrink packs.

    The server does this by itself. It is safe beside suspends, forks and builds, with no grace period.

    If the store is newer than the records, as after `ax restore`, nothing is deleted until you give --adopt.
    That destroys the snapshots and backups that were made after those records.

    \b
    Examples:
      ax gc
      ax gc --grace 1h
    """
    request = pb.CollectRequest(grace=0 if grace is None else parse_duration(grace), adopt=adopt)
    collected = session.control.Collect(request, timeout=None)
    if collected.refused:
        raise click.ClickException(f"{collected.refused}. See `ax gc --help`")
    click.echo(f"Packs: {collected.deleted_packs} deleted, {collected.repacked_packs} shrunk.")
    if collected.image_bytes:
        click.echo(f"Images: {format_size(collected.image_bytes)} deleted.")
    if collected.deleted_trace_segments:
        click.echo(f"Traces: {collected.deleted_trace_segments} expired segments deleted.")


@click.command()
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--list", "listing", is_flag=True, help="List the backups whose snapshots are kept.")
@click.option("--drop", metavar="NAME", help="Stop keeping a backup's snapshots. Its file becomes useless.")
@pass_session
def backup(session: Session, file: Path | None, listing: bool, drop: str | None) -> None:
    """Write the cluster's records to FILE, encrypted, and keep the snapshots that they name.

    The file holds neither the snapshots nor the key. `ax restore` needs all three.

    \b
    Examples:
      ax backup monday.axbackup
      ax backup --list
      ax backup --drop 20260105-090000-3fa2
    """
    if (file is not None) + listing + (drop is not None) != 1:
        raise click.UsageError("give one of FILE, --list and --drop")
    if file is not None:
        _write_backup(session, file.expanduser())
    elif drop is not None:
        session.control.DropBackup(pb.Backup(name=drop), timeout=None)
        click.echo(f"backup/{drop} dropped")
    else:
        backups = session.control.ListBackups(pb.Empty()).backups
        rows = [(each.name, each.snapshots, since(each.created_at)) for each in backups]
        click.echo("\n".join(table([("NAME", "SNAPSHOTS", "AGE"), *rows])))


def _write_backup(session: Session, file: Path) -> None:
    if file.exists():
        raise click.ClickException(f"{file} already exists: choose another name")
    if not file.parent.is_dir():
        raise click.ClickException(f"there is no folder {file.parent}")
    descriptor, draft = tempfile.mkstemp(dir=file.parent, prefix=".ax-backup-")
    try:
        with open(descriptor, "wb") as output:
            pieces = session.control.CreateBackup(pb.Empty())
            name = next(pieces).backup.name
            output.writelines(piece.data for piece in pieces)
            output.flush()
            os.fsync(descriptor)
        os.rename(draft, file)
    finally:
        Path(draft).unlink(missing_ok=True)
    click.echo(
        f"Wrote backup {name} to {file}. The store keeps its snapshots until `ax backup --drop {name}`.\n"
        "Restoring it needs that store, and the key: keep a copy of the server's AX_HOME/key (or "
        "--key-file), apart from this file."
    )
