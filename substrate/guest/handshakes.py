"""Finds TCP connections that are half open. runsc saves one, and then deadlocks restoring the image."""

from __future__ import annotations

from contextlib import suppress

OPENING_STATES = (b"02", b"03")  # SYN_SENT and SYN_RECV.


class Tally:
    def __init__(self) -> None:
        self.count = 0

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count -= 1


OURS = Tally()  # Those that the guest begins with raw packets, which no table lists.


def under_way() -> bool:
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(OSError), open(table, "rb") as file:
            if any(row.split()[3] in OPENING_STATES for row in file):
                return True
    return OURS.count > 0
