"""Local files to and from a stream of tar data, in constant memory."""

from __future__ import annotations

import io
import tarfile
from collections.abc import Iterator
from pathlib import Path

from substrate.client.arguments import CHUNK_BYTES
from substrate.client.extract import extract, open_stream
from substrate.errors import Corrupt


def pack(folder: Path) -> Iterator[bytes]:
    """The folder's content. Links stay links; sockets, pipes and devices have no content and are left out."""
    pending = bytearray()
    with tarfile.open(fileobj=io.BytesIO(), mode="w") as describer:
        for piece in _pack_entries(describer, folder, folder):
            pending += piece
            if len(pending) >= CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
    yield bytes(pending) + bytes(2 * tarfile.BLOCKSIZE)


def _pack_entries(describer: tarfile.TarFile, root: Path, folder: Path) -> Iterator[bytes]:
    for path in sorted(folder.iterdir()):
        member = describer.gettarinfo(path, str(path.relative_to(root)))
        if member is None or member.isdev():
            continue
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        yield member.tobuf(tarfile.PAX_FORMAT)
        if member.isdir():
            yield from _pack_entries(describer, root, path)
        elif member.isreg():
            with path.open("rb") as file:
                left = member.size
                while left:
                    if not (piece := file.read(min(left, CHUNK_BYTES))):
                        raise OSError(f"{path} shrank while it was being read")
                    left -= len(piece)
                    yield piece
            yield bytes(-member.size % tarfile.BLOCKSIZE)


def unpack(chunks: Iterator[bytes], destination: Path, name: str) -> list[str]:
    """Make `destination` the one file or folder in a hostile archive, and list what was left out.

    A file goes into an existing folder under `name`.
    """
    try:
        with open_stream(chunks) as archive:
            top = archive.firstmember  # type: ignore[attr-defined]
            if top and top.isdir():
                destination = destination.resolve()
            elif destination.is_dir():
                destination /= name
            skipped = extract(archive, destination, name, strict=False, file_mode=_plain_mode)
    except tarfile.TarError as error:
        raise Corrupt(f"the sandbox sent a damaged archive of {name}: {error}") from None
    for _ in chunks:  # The call's status follows its data.
        pass
    return skipped


def _plain_mode(mode: int) -> int:
    """As tarfile's data filter has it: the owner can read and write, and nobody else can write."""
    return mode & (0o755 if mode & 0o100 else 0o644) | 0o600
