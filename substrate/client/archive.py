"""Unpacks a download, in constant memory."""

from __future__ import annotations

import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from substrate.client.extract import extract
from substrate.errors import Corrupt
from substrate.guest.tar_reader import open_stream


@contextmanager
def received(chunks: Iterator[bytes], name: str) -> Iterator[tarfile.TarFile]:
    """Read a tar stream that came from a sandbox. Damage to it raises Corrupt."""
    try:
        with open_stream(chunks) as archive:
            yield archive
    except tarfile.TarError as error:
        raise Corrupt(f"the sandbox sent a damaged archive of {name}: {error}") from None


def unpack(chunks: Iterator[bytes], destination: Path, name: str) -> list[str]:
    """Make `destination` the one file or folder in a hostile archive, and list what was left out.

    A file goes into an existing folder under `name`.
    """
    with received(chunks, name) as archive:
        top = archive.firstmember  # type: ignore[attr-defined]
        if top and top.isdir():
            destination = destination.resolve()
        elif destination.is_dir():
            destination /= name
        skipped = extract(archive, destination, name, strict=False, file_mode=_plain_mode)
    for _ in chunks:  # The call's status follows its data.
        pass
    return skipped


def _plain_mode(mode: int) -> int:
    """As tarfile's data filter has it: the owner can read and write, and nobody else can write."""
    return mode & (0o755 if mode & 0o100 else 0o644) | 0o600
