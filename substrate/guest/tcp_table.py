"""The sandbox's TCP sockets, as /proc lists them."""

from __future__ import annotations

from collections.abc import Iterator

SYN_SENT, SYN_RECV, LISTEN = "02", "03", "0A"


def rows() -> Iterator[tuple[str, str]]:
    """Each socket's local `ADDRESS:PORT` and its state, all in hex."""
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with open(table, "rb") as file:
            for row in file.read().decode().splitlines()[1:]:
                _, local, _, state, *_ = row.split()
                yield local, state
