"""Makes every unicast IPv4 address local to a sandbox, so that its guest can listen on any of them.

It has to be done from outside and before a restore: runsc does not save addresses, and cannot restore a
socket whose address is missing. IPv6 addresses can only be added one by one, so each RAM image lists its own.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, summarize_address_range
from pathlib import Path

IPV6_FILE = "ipv6-addresses"
_RANGES = (("1.0.0.0", "126.255.255.255"), ("128.0.0.0", "223.255.255.255"))
OUTSIDE_LINK = {
    "Name": "egress",
    "Addresses": [
        {"Address": str(network[1]), "PrefixLen": network.prefixlen}
        for first, last in _RANGES
        for network in summarize_address_range(IPv4Address(first), IPv4Address(last))
    ],
}


def ipv6_addresses(allowed: Iterable[str], ram_dir: Path) -> list[str]:
    """The given addresses plus the RAM image's, whose sockets may use one that no rule names any more."""
    found = set(allowed)
    with suppress(FileNotFoundError):
        found.update((ram_dir / IPV6_FILE).read_text().split())
    return sorted(found)


def store_ipv6_addresses(addresses: list[str], ram_dir: Path) -> None:
    if addresses:
        (ram_dir / IPV6_FILE).write_text("\n".join(addresses))
