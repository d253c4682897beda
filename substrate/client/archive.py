"""Local files to and from a stream of tar data, in constant memory."""

from __future__ import annotations

import io
import os
import secrets
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from substrate.client.arguments import CHUNK_BYTES
from substrate.errors import Corrupt, InvalidArgument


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

    A file goes into an existing folder under `name`. Each file is replaced only once all of it has arrived.
    """
    try:
        with tarfile.open(fileobj=io.BufferedReader(_Reader(chunks), CHUNK_BYTES), mode="r|") as archive:
            top = archive.next()
            if top is None or not (top.isdir() or top.isreg()):
                raise InvalidArgument(f"{name} is neither a regular file nor a folder")
            if top.isdir():
                destination.mkdir(parents=True, exist_ok=True)
                skipped = _unpack_folder(archive, PurePosixPath(top.name), destination.resolve())
            else:
                target = destination / name if destination.is_dir() else destination
                target.parent.mkdir(parents=True, exist_ok=True)
                member = tarfile.data_filter(
                    top.replace(name="file"), str(target.parent / secrets.token_hex())
                )
                _write_file(archive, member, target)
                skipped = []
            for _ in chunks:  # The call's status follows its data.
                pass
            return skipped
    except tarfile.TarError as error:
        raise Corrupt(f"the sandbox sent a damaged archive of {name}: {error}") from None


def _unpack_folder(archive: tarfile.TarFile, top: PurePosixPath, root: Path) -> list[str]:
    skipped: list[str] = []
    symlinks: list[Path] = []
    while (entry := archive.next()) is not None:
        archive.members.clear()  # type: ignore[attr-defined]
        try:
            path = _place(entry.name, top, root)
            source = _place(entry.linkname, top, root) if entry.islnk() else None
            linkname = str(source.relative_to(root)) if source else entry.linkname
            # Judged as if new, since an older link at this name is replaced rather than followed.
            fresh = path.with_name(secrets.token_hex()).relative_to(root)
            member = tarfile.data_filter(entry.replace(name=str(fresh), linkname=linkname), str(root))
            if source and (source.is_symlink() or not source.is_file()):
                raise ValueError(source)
        except (tarfile.FilterError, ValueError):
            skipped.append(entry.name)
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if member.isdir():
            if not path.is_symlink():
                path.mkdir(exist_ok=True)
        elif member.isreg():
            _write_file(archive, member, path)
        else:
            with _replacing(path) as new:
                if source:
                    new.hardlink_to(source)
                else:
                    new.symlink_to(member.linkname)
                    symlinks.append(path)
    # Links that are harmless one by one can lead outside together.
    for path in [path for path in symlinks if not Path(os.path.realpath(path)).is_relative_to(root)]:
        path.unlink(missing_ok=True)
        skipped.append(str(top / path.relative_to(root)))
    return skipped


def _place(name: str, top: PurePosixPath, root: Path) -> Path:
    """Where an entry belongs. Nothing is written through a link: older data filters miss some."""
    relative = PurePosixPath(name).relative_to(top)
    if not relative.parts or ".." in relative.parts or relative.is_absolute():
        raise ValueError(name)
    if any((root / parent).is_symlink() for parent in relative.parents):
        raise ValueError(name)
    return root / relative


def _write_file(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    content = archive.extractfile(member)
    assert content is not None
    with _replacing(path) as new:
        with new.open("xb") as file:
            new.chmod(member.mode)
            shutil.copyfileobj(content, file, CHUNK_BYTES)
        if 0 <= member.mtime < 2**33:
            os.utime(new, (member.mtime, member.mtime))


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    new = path.with_name(f".ax-download-{secrets.token_hex(8)}")
    try:
        yield new
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


class _Reader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        return count
