"""Keeps git from taking a restored file for a changed one.

gVisor gives a file a new inode number after each wake, and no host can restore a ctime. git compares both
with its index unless it is told otherwise.
"""

from __future__ import annotations

import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePosixPath

from substrate.images import Image, image_folders, stack

_SETTINGS = {"checkStat": "minimal", "trustctime": "false"}
_SYSTEM_FILE = PurePosixPath("/etc/gitconfig")
_MOST_BYTES = 64 << 10

# For a git of any version, wherever it keeps its system file.
VARIABLES = {"GIT_CONFIG_PARAMETERS": " ".join(f"'core.{name}={value}'" for name, value in _SETTINGS.items())}


def files(image: Image, kept_folders: Iterable[str]) -> dict[str, str]:
    """The system's git config with our settings, for git libraries and for a git with no environment."""
    if any(map(_SYSTEM_FILE.is_relative_to, kept_folders)) or (theirs := _system_file(image)) is None:
        return {}
    ours = "[core]\n" + "".join(f"\t{name} = {value}\n" for name, value in _SETTINGS.items())
    return {str(_SYSTEM_FILE): ours + theirs}


def _system_file(image: Image) -> str | None:
    """The text of the image's system config, or None if it must not be replaced."""
    if not (found := stack.lookup(image_folders(image, str(_SYSTEM_FILE.parent)), (_SYSTEM_FILE.name,))):
        return ""
    path = found[0]
    with suppress(OSError, UnicodeError):
        if stat.S_ISREG((status := path.lstat()).st_mode) and status.st_size <= _MOST_BYTES:
            return path.read_text("utf-8-sig")
    return None
