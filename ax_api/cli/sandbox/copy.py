"""`ax cp`."""

from __future__ import annotations

import os
import posixpath
import re
import stat
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, cast

import click
import grpc

from ax_api.cli.resources.tables import phase
from ax_api.cli.sandbox.target import Target
from ax_api.cli.session import Session, pass_session
from ax_api.cli.text import output_to, printable, report
from substrate.client.archive import received
from substrate.client.extract import extract
from substrate.client.link import sending
from substrate.errors import InvalidArgument, Missing, NotFound, PermissionDenied
from substrate.guest.archive import pack
from substrate.proto import control_pb2 as pb

CHUNK_SIZE = 1 << 18
_REMOTE = re.compile(r"((?:(?:task|actor)s?(?:\.ax\.io)?/)?[a-z0-9][-a-z0-9]*):(.*)", re.DOTALL)


@click.command()
@click.argument("words", nargs=-1, metavar="[task|actor] SOURCE DESTINATION", type=click.Path(readable=False))
@pass_session
def cp(session: Session, words: Sequence[str]) -> None:
    """Copy a file or folder into or out of a sandbox, as `cp -r` would.

    One side is NAME:PATH, where PATH starts from the working directory. The other is local, or - for stdin
    or stdout. Copying into a Task needs `debug: true`; copying out does not, and works after it has ended
    or if it cannot start.

    \b
    Examples:
      ax cp hello:count.txt .
      ax cp ./data hello:/workspace/
      ax cp actor/c1:/workspace/out.json -
    """
    if len(words) not in (2, 3):
        raise click.UsageError("give a source and a destination")
    *kind, source, destination = words
    remote_source, remote_destination = _REMOTE.fullmatch(source), _REMOTE.fullmatch(destination)
    remote = remote_source or remote_destination
    if not remote or (remote_source and remote_destination) or not (source and destination):
        raise click.UsageError(
            "exactly one side must be NAME:PATH; start a local name that has a ':' with ./"
        )
    target = Target.find(session, [*kind, remote[1]])
    if remote_destination:
        target.require_debug("copying into it")
    if not (remote_source and _is_meant_to_run(target)):
        target.require_awake()
    file = pb.FileRequest(actor=target.actor, path=remote[2] or ".")
    try:
        if remote_source:
            _download(session, file, destination)
        else:
            _upload(session, source, file)
    except (Missing, InvalidArgument, PermissionDenied) as error:
        if not isinstance(error.__cause__, grpc.RpcError):
            raise
        raise type(error)(f'in the sandbox of "{target.actor.name}": {error}') from error


def _is_meant_to_run(target: Target) -> bool:
    """Whether the Task has an actor and should run. Its phase is stale if no worker fits it."""
    task = target.task
    return bool(task and task.status.actor and not task.spec.suspend and phase(task) != "Terminating")


def _last_name(path: str) -> str:
    """The last part of a path. Empty for `folder/.` and the like, which copy only the content."""
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..") else name


def _download(session: Session, file: pb.FileRequest, destination: str) -> None:
    path = Path(destination)
    if destination == "-" or path.is_char_device() or path.is_fifo():
        with (
            nullcontext(sys.stdout) if destination == "-" else path.open("w") as stream,
            output_to(stream) as write,
            session.calls(),
        ):
            for chunk in session.control.ReadFile(file):
                write(chunk.data)
        return
    inside = path.is_dir() or destination.endswith("/")
    path = path.resolve() / (_last_name(file.path) if inside else "")
    with _remote_archive(session, file) as archive:
        for name in extract(archive, path):
            report(f"Note: left out {printable(name)}, a special file or a link out of the copy.")


@contextmanager
def _remote_archive(session: Session, file: pb.FileRequest) -> Iterator[tarfile.TarFile]:
    call = session.control.ReadFile(pb.FileRequest(actor=file.actor, path=file.path, archive=True))
    try:
        with session.calls(), received((chunk.data for chunk in call), file.path) as archive:
            yield archive
    finally:
        call.cancel()


def _is_remote_folder(session: Session, file: pb.FileRequest) -> bool:
    if file.path.endswith("/") or not _last_name(file.path):
        return True
    try:
        with _remote_archive(session, file) as archive:
            return any(member.isdir() for member in [archive.next()] if member)
    except NotFound:
        return False


def _upload(session: Session, source: str, file: pb.FileRequest) -> None:
    if source == "-":
        _send(session, file, sys.stdin.buffer)
        return
    mode = os.stat(source).st_mode
    if _is_remote_folder(session, file):
        file.path = posixpath.join(file.path, _last_name(source))
    if not stat.S_ISDIR(mode):
        file.mode = mode & 0o777 if stat.S_ISREG(mode) else 0
        with open(source, "rb") as content:
            _send(session, file, content)
        return
    # Packed before any is sent, so that an unreadable file leaves the sandbox as it was.
    with tempfile.TemporaryFile() as packed:
        packed.writelines(pack(source, ""))
        packed.flush()
        os.lseek(packed.fileno(), 0, os.SEEK_SET)
        file.archive = True
        _send(session, file, packed)


def _send(session: Session, file: pb.FileRequest, content: IO[bytes]) -> None:
    def messages() -> Iterator[pb.WriteFileRequest]:
        yield pb.WriteFileRequest(file=file)
        try:
            while data := os.read(content.fileno(), CHUNK_SIZE):
                yield pb.WriteFileRequest(data=data)
        except OSError as error:  # Without `last`, the server discards what it got.
            raise InvalidArgument(f"cannot read the source: {error.strerror}") from None
        yield pb.WriteFileRequest(last=True)

    with sending(messages()) as requests, session.calls():
        session.control.WriteFile(cast("Iterator[pb.WriteFileRequest]", requests))
