"""Looks up users in the sandbox's own /etc/passwd and /etc/group, by Docker's rules."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from .flow import Reset

USERS, GROUPS = "/etc/passwd", "/etc/group"
MAX_ID = 2**32 - 2
MAX_TABLE_BYTES = 16 << 20


class Account:
    def __init__(self, uid: int, gid: int, groups: list[int], name: str, home: str) -> None:
        self.uid, self.gid, self.groups, self.home = uid, gid, groups, home
        self.name = name  # Empty for an id that /etc/passwd does not list.


def find(user: str) -> Account:
    """The account for a name or an id, either of which may have `:GROUP` after it. Empty is root."""
    name, _, group = user.partition(":")
    uid, gid = 0 if name in ("", "root") else _as_id(name), 0
    name, home = (name, "/") if uid is None else ("", "/") if uid else ("root", "/root")
    for row in _table(USERS):
        if len(row) >= 6 and (row[0] == name if uid is None else _as_id(row[2]) == uid):
            its_uid, its_gid = _as_id(row[2]), _as_id(row[3])
            if its_uid is not None and its_gid is not None:
                name, uid, gid, home = row[0], its_uid, its_gid, row[5] or home
                break
    if uid is None:
        raise Reset(f"there is no user {name!r} in the sandbox's {USERS}", "UnknownUser")
    if group:
        gid = _group_id(group)
    rows = _table(GROUPS) if name and not group else []
    listed = {_as_id(row[2]) for row in rows if row[3:] and name in row[3].split(",")}
    return Account(uid, gid, sorted({gid, *(each for each in listed if each is not None)}), name, home)


def names(table: str) -> dict[int, str]:
    """The first name of each id in `USERS` or `GROUPS`."""
    return {number: row[0] for row in reversed(_table(table)) if (number := _as_id(row[2])) is not None}


def _group_id(group: str) -> int:
    if (gid := _as_id(group)) is None:
        gid = next((_as_id(row[2]) for row in _table(GROUPS) if row[0] == group), None)
    if gid is None:
        raise Reset(f"there is no group {group!r} in the sandbox's {GROUPS}", "UnknownUser")
    return gid


def _as_id(text: str) -> int | None:
    is_number = text.isascii() and text.isdigit() and len(text) <= 10
    return int(text) if is_number and int(text) <= MAX_ID else None


def _table(path: str) -> list[list[str]]:
    """The rows that have an id's column. Anything but a plain file, which could block the guest, has none."""
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        if stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
            text = file.read(min(status.st_size, MAX_TABLE_BYTES)).decode(errors="replace")
            rows = (line.strip().split(":") for line in text.removeprefix("\ufeff").split("\n"))
            return [row for row in rows if len(row) >= 3]
    return []
