"""The value of `--chmod`: octal, or symbolic as `chmod` takes it."""

from __future__ import annotations

import re

_CLAUSE = re.compile(r"([ugoa]*)((?:[-+=][rwxXst]*)+)")
_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_BITS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}


def apply(change: str, mode: int, *, is_folder: bool) -> int:
    """The mode after the change. Raises ValueError if `change` is not one."""
    if re.fullmatch("0*[0-7]{1,4}", change):
        return int(change, 8)
    for clause in change.split(","):
        if not (parsed := _CLAUSE.fullmatch(clause)):
            raise ValueError(f"{change!r} is not a mode: write it like 755 or u+x")
        who = _union(_WHO, parsed[1] or "a")
        for operator, letters in re.findall("([-+=])([a-zX]*)", parsed[2]):
            bits = who & _union(_BITS, letters.replace("X", "x" if is_folder or mode & 0o111 else ""))
            mode = {"+": mode | bits, "-": mode & ~bits, "=": mode & ~who | bits}[operator]
    return mode


def _union(table: dict[str, int], letters: str) -> int:
    bits = 0
    for letter in letters:
        bits |= table[letter]
    return bits
