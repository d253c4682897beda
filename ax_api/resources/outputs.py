"""Where a Task's `outputs` are in its sandbox, and the names under which they are fetched. No I/O."""

from __future__ import annotations

import posixpath
from pathlib import PurePosixPath

MAX_OUTPUTS = 100


def locate(output: str, working_directory: str) -> tuple[str, str]:
    """An output's name and absolute path. The name starts from the working directory, or else from /."""
    path = "/" + posixpath.normpath(posixpath.join(working_directory, output)).lstrip("/")
    return posixpath.relpath(path, working_directory if covers(working_directory, path) else "/"), path


def covers(outer: str, inner: str) -> bool:
    return PurePosixPath(inner).is_relative_to(outer)
