"""Unpacks an archive that a sandbox made, and so may be hostile. Nothing lands outside the destination."""

from __future__ import annotations

import os
import shutil
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path, PurePosixPath

from substrate.errors import InvalidArgument


def unpack(archive: tarfile.TarFile, destination: Path) -> list[str]:
    """Make `destination` a copy of the archive's one top entry. Gives the names that were left out.

    Those are special files, and links that lead out of the copy, which a later copy could write through.
    A folder is merged into an existing one. Nothing changes until the whole archive has arrived.
    """
    beside = destination if _is_folder(destination) else destination.parent
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=beside, prefix=".ax-cp-") as staging:
        top = Path(staging, "top")
        skipped = _extract(archive, top)
        if not top.exists():
            raise InvalidArgument("that is neither a file nor a folder")
        _check_fit(top, destination)
        _move(top, destination)
    return skipped


def _extract(archive: tarfile.TarFile, top: Path) -> list[str]:
    links: list[tuple[Path, str]] = []
    skipped = []
    for member in archive:
        path = _within(top, member.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if member.isdir():
            path.mkdir(member.mode & 0o777 | 0o700, exist_ok=True)
        elif member.issym() and _stays_inside(member.linkname, len(path.relative_to(top).parts) - 1):
            links.append((path, member.linkname))
        elif member.islnk():
            os.link(_within(top, member.linkname), path)
        elif member.isfile() and (content := archive.extractfile(member)):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, member.mode & 0o777), "wb") as file:
                shutil.copyfileobj(content, file)
            with suppress(OverflowError, ValueError):
                os.utime(path, (member.mtime, member.mtime))
        else:
            skipped.append(member.name)
    # Links come last, and every parent is by now a real folder, so no write can pass through one.
    for path, target in links:
        path.symlink_to(target)
    return skipped


def _within(top: Path, name: str) -> Path:
    """The top entry's own name is dropped: where it goes is not the sandbox's to say."""
    _, *parts = name.split("/")
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise InvalidArgument(
            f"the sandbox sent {name[:200]!r}, which leads out of the folder; nothing was copied"
        )
    return top.joinpath(*parts)


def _stays_inside(target: str, depth: int) -> bool:
    """`..` may only come first: after another link, it could climb from anywhere."""
    parts = PurePosixPath(target).parts
    climbs = parts.count("..")
    return not target.startswith("/") and climbs <= depth and ".." not in parts[climbs:]


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _check_fit(source: Path, destination: Path) -> None:
    if not os.path.lexists(destination):
        return
    if _is_folder(source) != _is_folder(destination):
        there = "a folder" if _is_folder(destination) else "not a folder"
        raise InvalidArgument(f"cannot overwrite {destination}, which is {there}; nothing was copied")
    if _is_folder(source):
        for child in source.iterdir():
            _check_fit(child, destination / child.name)


def _move(source: Path, destination: Path) -> None:
    if _is_folder(destination):
        for child in list(source.iterdir()):
            _move(child, destination / child.name)
    else:
        source.replace(destination)
