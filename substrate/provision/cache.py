"""The user's cache. An entry is either absent or complete, however many processes want it at once."""

import itertools
import os
import shutil
import stat
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock

from substrate.errors import SetupError
from substrate.system import subordinate_ids

Report = Callable[[str], None]

_FEW_FILES = 32


def cache_dir() -> Path:
    """`$AX_CACHE`, else the platform's cache folder for this user."""
    folder = os.environ.get("AX_CACHE") or platformdirs.user_cache_dir("ax-substrate")
    return Path(folder).expanduser().absolute()


def announce(report: Report | None, line: str) -> None:
    if report:
        report(line)


def build_once(entry: Path, build: Callable[[Path], object]) -> Path:
    """Return the folder `entry`, first having `build` fill an empty folder if it is absent."""
    if not entry.exists():
        with staging(entry) as draft:
            if not entry.exists():
                build(draft)
                _flush(draft)  # After a power cut the name must not outlive the files.
                draft.rename(entry)
    return entry


def _flush(folder: Path) -> None:
    """Write a few files to disk one by one, since flushing all waits for every other program's writes too."""
    paths = [folder, *itertools.islice(folder.rglob("*"), _FEW_FILES)]
    with suppress(PermissionError):  # An image's file may be unreadable.
        if len(paths) <= _FEW_FILES:
            for path in paths:
                if stat.S_IFMT(path.lstat().st_mode) in (stat.S_IFDIR, stat.S_IFREG):
                    _flush_one(path)
            return
    os.sync()


def _flush_one(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def staging(entry: Path) -> Iterator[Path]:
    """Hold the lock on `entry` and lend an empty folder beside it, clearing what a killed build left."""
    draft = entry.with_name(f".{entry.name}.draft")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_name(f".{entry.name}.lock")):
            remove_tree(draft)
            draft.mkdir()
            try:
                yield draft
            finally:
                remove_tree(draft)
    except OSError as error:
        raise SetupError(
            f"cannot write to the cache in {entry.parent}: {error}. "
            "Set AX_CACHE to a folder that you can write to and that has room."
        ) from error


def remove_tree(folder: Path) -> None:
    """Remove `folder` if it exists, read-only subfolders and those of a sandbox's other users included."""
    if not folder.exists():
        return
    try:
        _remove_own_tree(folder)
    except PermissionError:
        prefix = subordinate_ids.prefix()
        if not prefix or subprocess.run([*prefix, "rm", "-rf", "--", folder], capture_output=True).returncode:
            raise


def _remove_own_tree(folder: Path) -> None:
    for parent, names, _ in os.walk(folder):
        for name in names:
            if not os.path.islink(path := os.path.join(parent, name)):
                os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(folder)
