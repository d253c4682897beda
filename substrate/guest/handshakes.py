"""Finds TCP connections that are half open. runsc saves one, and then deadlocks restoring the image."""

from __future__ import annotations

from contextlib import suppress

from . import tcp_table


class Tally:
    def __init__(self) -> None:
        self.count = 0

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count -= 1


OURS = Tally()  # Those that the guest begins with raw packets, which no table lists.


def under_way() -> bool:
    with suppress(OSError):
        if any(state in (tcp_table.SYN_SENT, tcp_table.SYN_RECV) for _, state in tcp_table.rows()):
            return True
    return OURS.count > 0
