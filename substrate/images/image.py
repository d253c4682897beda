"""An unpacked image, and safe ways to look inside it."""

import os
import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from substrate.errors import ImageError
from substrate.images.paths import Parts, resolve

MAX_ID = 2**32 - 2
MAX_ACCOUNTS_BYTES = 16 << 20


@dataclass(frozen=True)
class Image:
    digest: str  # The SHA-256 of the archive's content, in hex.
    rootfs: Path  # The unpacked tree. Nothing may write to it.
    archive: Path  # The one file from which `ImageCache.adopt` rebuilds this image.
    env: dict[str, str] = field(hash=False)
    user: str  # As the image gives it: `name`, `uid`, either with `:group`, or empty for root.
    cwd: str
    command: tuple[str, ...] | None = None  # ENTRYPOINT and then CMD, or None if the archive does not say.


def image_folder(image: Image, path: str) -> Path | None:
    """The host directory for the absolute `path` in the image, or None if no directory is there."""
    found = _host_path(image, path)
    return found if os.path.isdir(found) else None


def has_file(image: Image, path: str) -> bool:
    return os.path.isfile(_host_path(image, path))


@lru_cache(64)  # Every boot asks, and an image never changes.
def resolve_user(image: Image) -> tuple[int, int, str]:
    """The uid, gid and home folder of the image's USER, by Docker's rules."""
    user, _, group = image.user.partition(":")
    uid = _as_id(user or "0")
    accounts = [row for row in _table(image, "/etc/passwd") if len(row) >= 6]
    account = next(
        (row for row in accounts if (row[0] == user if uid is None else _as_id(row[2]) == uid)), None
    )
    gid: int | None = 0
    home = "/root" if uid == 0 else "/"
    if account:
        uid, gid, home = _as_id(account[2]), _as_id(account[3]), account[5] or home
    if uid is None or gid is None:
        raise ImageError(f"the image's USER is {user!r}, but its /etc/passwd has no valid entry of that name")
    if group and (gid := _as_id(group)) is None:
        gid = next(
            (_as_id(row[2]) for row in _table(image, "/etc/group") if row[2:] and row[0] == group), None
        )
    if gid is None:
        raise ImageError(f"the image's USER names the group {group!r}, which its /etc/group lacks")
    return uid, gid, home


def extra_groups(image: Image) -> list[int]:
    """The groups of the image's USER, by Docker's rules: none from /etc/group if USER names a group."""
    uid, gid, _ = resolve_user(image)
    user, _, group = image.user.partition(":")
    names = (row[0] for row in _table(image, "/etc/passwd") if row[2:] and _as_id(row[2]) == uid)
    name = user if user and _as_id(user) is None else next(names, "")
    rows = _table(image, "/etc/group") if name and not group else []
    listed = {_as_id(row[2]) for row in rows if row[3:] and name in row[3].split(",")}
    return sorted({gid, *(found for found in listed if found is not None)})


def _as_id(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,10}", text) and int(text) <= MAX_ID else None


def _table(image: Image, path: str) -> list[list[str]]:
    found = _host_path(image, path)
    if not os.path.isfile(found):
        return []
    try:
        with found.open(encoding="utf-8", errors="replace") as file:
            return [line.strip().split(":") for line in file.read(MAX_ACCOUNTS_BYTES).splitlines()]
    except OSError as error:
        raise ImageError(f"cannot read {path} in the image: {error.strerror}") from None


def _host_path(image: Image, path: str) -> Path:
    def read_link(parts: Parts) -> str | None:
        candidate = image.rootfs.joinpath(*parts)
        return os.readlink(candidate) if os.path.islink(candidate) else None

    return image.rootfs.joinpath(*resolve(path, read_link))
