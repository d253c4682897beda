"""`ax backup`."""

from __future__ import annotations

import os
import tempfile
import time
from pathlib import Path

import click

from ax_api.cli.session import QUICK, Session, pass_session
from ax_api.cli.text import age, table
from substrate.proto import control_pb2 as pb


@click.command("backup")
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--list", "listing", is_flag=True, help="List the backups whose snapshots are kept.")
@click.option("--drop", metavar="NAME", help="Stop keeping a backup's snapshots. Its file becomes useless.")
@pass_session
def command(session: Session, file: Path | None, listing: bool, drop: str | None) -> None:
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
        _write(session, file.expanduser())
    elif drop is not None:
        session.control.DropBackup(pb.Backup(name=drop))
        click.echo(f"backup/{drop} dropped")
    else:
        backups = session.control.ListBackups(pb.Empty(), timeout=QUICK).backups
        rows = [(each.name, each.snapshots, age(time.time() - each.created_at)) for each in backups]
        click.echo("\n".join(table([("NAME", "SNAPSHOTS", "AGE"), *rows])))


def _write(session: Session, file: Path) -> None:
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
