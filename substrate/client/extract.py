"""The one extractor for tar archives that come out of a sandbox, and so may be hostile.

It unpacks into a staging folder and then moves the result into place. So nothing is written outside the
destination or through a link, and nothing changes until the whole archive has arrived.
"""

from __future__ import annotations

import errno
import os
import shutil
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from substrate.errors import InvalidArgument
from substrate.guest.tar_reader import write_content

_STAGING = ".ax-download-"


def extract(
    archive: tarfile.TarFile,
    destination: Path,
    name: str = "that",
    *,
    strict: bool = True,
    file_mode: Callable[[int], int] = lambda mode: mode & 0o777,
) -> list[str]:
    """Make `destination` a copy of the archive's first entry, merging folders. Returns the names left out.

    Special files and links that lead out of the copy are always left out. An entry that would be written
    outside it or through a link raises InvalidArgument if `strict`, and is otherwise left out too.
    """
    top = archive.next()
    if top is None or not (top.isdir() or top.isreg()):
        raise InvalidArgument(f"{name} is neither a regular file nor a folder")
    beside = destination if _is_folder(destination) else destination.parent
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=beside, prefix=_STAGING) as staging:
        copy = _StagedCopy(Path(staging, "top"), top.name, strict, file_mode)
        member: tarfile.TarInfo | None = top
        while member:
            copy.add(archive, member)
            archive.members.clear()  # type: ignore[attr-defined]  # Or memory grows with each entry.
            member = archive.next()
        return copy.move_to(destination)


class _StagedCopy:
    def __init__(self, root: Path, top_name: str, strict: bool, file_mode: Callable[[int], int]) -> None:
        self._root, self._top_name, self._strict, self._file_mode = root, top_name, strict, file_mode
        self._symlinks: dict[Path, tarfile.TarInfo] = {}  # Made last, so that no write passes through one.
        self._skipped: list[str] = []
        self._folders: dict[str, str] = {}  # Where those that were checked and made are, by their names.

    def add(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        parent, _, leaf = member.name.rpartition("/")
        if member.isreg() and parent in self._folders and leaf not in ("", ".", ".."):
            self._write(archive, member, f"{self._folders[parent]}/{leaf}")
            return
        path = self._place(member.name)
        source = self._place(member.linkname) if member.islnk() else path
        if not (path and source):
            self._skipped.append(member.name)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if member.isdir():
            path.mkdir(member.mode & 0o777 | 0o700, exist_ok=True)
            self._folders[member.name] = str(path)
        elif member.issym():
            self._symlinks[path] = member
        elif member.islnk() and source.is_file():
            path.hardlink_to(source)
        elif member.isreg():
            self._write(archive, member, str(path))
        else:
            self._skipped.append(member.name)

    def _write(self, archive: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> None:
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, self._file_mode(member.mode))
        try:
            write_content(archive, member, file)
        finally:
            os.close(file)

    def move_to(self, destination: Path) -> list[str]:
        """Move the staged files to `destination`, and return the names left out."""
        links, real = self._symlinks, destination.resolve()
        self._check_fit(self._root, destination)
        for path in [path for path in links if not path.parent.is_dir()]:  # Its folder was left out.
            del links[path]
        for path in [path for path in links if self._stays_inside(path, links[path].linkname)]:
            # Checked before the move too, or a link that is then left out would have replaced a file.
            target = destination / path.parent.relative_to(self._root) / links[path].linkname
            if Path(os.path.realpath(target)).is_relative_to(real):
                path.symlink_to(links[path].linkname)
                self._check_fit(path, destination / path.relative_to(self._root))
        self._skipped += [link.name for path, link in links.items() if not path.is_symlink()]
        made = [path for path in links if path.is_symlink()]
        _move(str(self._root), str(destination), merge=_is_folder(destination))
        for path in made:  # It may still lead out by way of a link that the destination already had.
            moved = destination / path.relative_to(self._root)
            if not Path(os.path.realpath(moved)).is_relative_to(real):
                moved.unlink()
                self._skipped.append(links[path].name)
        return sorted(self._skipped)

    def _place(self, name: str) -> Path | None:
        """Where an entry is staged. The top entry's name is dropped: the sandbox does not choose it."""
        with suppress(ValueError):
            relative = PurePosixPath(name).relative_to(self._top_name)
            path = self._root / relative
            through_link = any(parent in self._symlinks for parent in path.parents)
            if not (relative.is_absolute() or ".." in relative.parts or through_link):
                return path
        if self._strict:
            raise InvalidArgument(
                f"the sandbox sent {name[:200]!r}, which leads out of the folder; nothing was copied"
            )
        return None

    def _stays_inside(self, link: Path, target: str) -> bool:
        """`..` may only leave a real folder: after another link, it could climb from anywhere."""
        if target.startswith("/"):
            return False
        place = link.parent
        for part in PurePosixPath(target).parts:
            if part == ".." and (place == self._root or not os.path.isdir(place)):
                return False
            place = place.parent if part == ".." else place / part
        return True

    def _check_fit(self, source: Path, destination: Path) -> None:
        if not os.path.lexists(destination):
            return
        if _is_folder(source) and destination.is_symlink() and not self._strict:
            self._skipped.append(str(self._top_name / source.relative_to(self._root)))
            shutil.rmtree(source)
        elif _is_folder(source) != _is_folder(destination):
            there = "a folder" if _is_folder(destination) else "not a folder"
            raise InvalidArgument(f"cannot overwrite {destination}, which is {there}; nothing was copied")
        elif _is_folder(source):
            for name in _folders_among(source) | _folders_among(destination):  # Files replace each other.
                if os.path.lexists(source / name):
                    self._check_fit(source / name, destination / name)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _folders_among(folder: Path | str) -> set[str]:
    return {entry.name for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=False)}


def _move(source: str, destination: str, *, merge: bool) -> None:
    if merge:
        folders = _folders_among(destination)
        for name in os.listdir(source):
            _move(f"{source}/{name}", f"{destination}/{name}", merge=name in folders)
        return
    try:
        os.replace(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:  # Another file system is mounted inside the destination.
            raise
        with tempfile.TemporaryDirectory(dir=Path(destination).parent, prefix=_STAGING) as staging:
            os.replace(shutil.move(source, Path(staging, "top")), destination)
