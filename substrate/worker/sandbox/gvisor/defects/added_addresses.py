"""Finds sockets on an IPv6 address that a program added to the sandbox itself. No I/O.

A restore forgets such an address, and runsc 20240729 then crashes over the socket. IPv4 is safe, since every
sandbox has all of those addresses.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from ipaddress import IPv6Address

from substrate.worker.sandbox.gvisor.kernel_image import CHUNKED, MALFORMED, KernelImage

SOCKET_ID = "pkg/tcpip/stack.TransportEndpointID"


def one_in_use(image: KernelImage, restored: Collection[str]) -> IPv6Address | None:
    """An added address that a socket uses, if any. Those in `restored` survive, and do not count."""
    for socket in image.structs(SOCKET_ID) if image.encoding == CHUNKED else ():
        with suppress(*MALFORMED):
            if (local := socket["LocalAddress"])["length"].number == 16:
                address = IPv6Address(local["addr"].octets)
                is_own = address.is_unspecified or address.is_loopback or address.is_multicast
                if not (is_own or address.ipv4_mapped or str(address) in restored):
                    return address
    return None
