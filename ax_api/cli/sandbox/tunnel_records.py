"""A file in AX_HOME for each `ax tunnel`. It is live for as long as its process holds a lock on it."""

from __future__ import annotations

import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from substrate.client.endpoint import find_home


class Record(NamedTuple):
    server: str
    atespace: str
    name: str
    ports: list[tuple[int, int]]  # Local and remote.
    pid: int
    created_at: float


def _folder() -> Path:
    return find_home() / "tunnels"


@contextmanager
def registered(record: Record) -> Iterator[None]:
    find_home().mkdir(0o700, parents=True, exist_ok=True)
    _folder().mkdir(0o700, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=_folder())
    with open(descriptor, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        json.dump(record._asdict(), file)
        file.flush()
        path = Path(f"{draft}.tunnel")
        os.rename(draft, path)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def records() -> dict[Path, Record]:
    found = {}
    for path in sorted(_folder().glob("*.tunnel")):
        with suppress(FileNotFoundError, ValueError):  # It has just ended, or a power cut left it empty.
            found[path] = Record(**json.loads(path.read_bytes()))
    return found


def is_active(path: Path) -> bool:
    try:
        with suppress(FileNotFoundError), path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
