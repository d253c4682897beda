"""Intercepts outbound connections: a gate is a listener on an address and port that a program dials.

A restore keeps sockets, but no added address, route, firewall rule or NAT entry. So each outward connection
is a plain local one. The firewall drops its opening, which a raw socket still sees: we listen, and send it
again. The latest gates are let through at once, since a raw socket loses packets during a large transfer.
"""

from __future__ import annotations

import socket
import struct
from contextlib import suppress

from . import loop, packets, raw, sockets
from .channel import Channel

FIRST_SYNTHETIC, MAX_SYNTHETIC = 0x7F400001, 1 << 16  # From 127.64.0.1.
MAX_LISTENERS, MAX_WATCHES = 512, 32
IPT_SO_SET_REPLACE = 64

Gate = tuple[str, int]


class Gates:
    FAMILY, LEVEL, EVERY_ADDRESS = socket.AF_INET, socket.IPPROTO_IP, "0.0.0.0"
    LITERALS, MAX_OPEN = packets.LITERALS, packets.MAX_OPEN_GATES

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._addresses: dict[str, str] = {}  # By name. Here and below, the least recently used comes first.
        self._names: dict[str, str] = {}
        self._listeners: dict[Gate, loop.Task] = {}
        self._open: list[Gate] = []
        self._watches: dict[str, loop.Task] = {}
        self._literals = False

    def admit(self, name: str, ports: list[int]) -> str:
        """Admit connections to a host name, and return the synthetic address that stands for it."""
        address = self._addresses[name] = self._addresses.pop(name, "") or self._free_address()
        self._names[address] = name
        for port in ports[-packets.MAX_OPEN_GATES :]:
            self._listen((address, port))
        self._update()
        return address

    def expect_literals(self, known: list[Gate] | None) -> None:
        """Listen on the IP addresses that rules name. `known` is None if no rule can match an address."""
        self._literals = known is not None
        for address, port in (known or [])[: MAX_LISTENERS // 2]:  # The rest would push out the names'.
            self._listen((address, port))
        self._update()

    def _free_address(self) -> str:
        if len(self._addresses) < MAX_SYNTHETIC:
            return socket.inet_ntoa(struct.pack("!I", FIRST_SYNTHETIC + len(self._addresses)))
        address = self._addresses.pop(next(iter(self._addresses)))
        for gate in [gate for gate in self._listeners if gate[0] == address]:
            self._listeners.pop(gate).cancel()
        return address

    def _listen(self, gate: Gate) -> None:
        address, port = gate
        request = {"op": "dial", "host": self._names.get(address, address), "port": port, "overdraft": True}
        with suppress(OSError):  # A server that does not share its port has it on every address.
            listener = self._listeners.pop(gate, None) or sockets.listen(self._channel, *gate, request)
            self._listeners[gate] = listener
        if len(self._listeners) > MAX_LISTENERS:
            self._listeners.pop(next(iter(self._listeners))).cancel()

    def _update(self) -> None:
        # One watch on every address would wake us for all of the sandbox's own traffic.
        wanted = (
            {self.EVERY_ADDRESS} if self._literals or len(self._names) > MAX_WATCHES else set(self._names)
        )
        for address in self._watches.keys() - wanted:
            self._watches.pop(address).cancel()
        for address in wanted - self._watches.keys():
            self._watches[address] = loop.Task(self._keep_watch(self._watch(address)))
        self._open = list(self._listeners)[-self.MAX_OPEN :]
        blocked = [packets.SYNTHETIC_RANGE] * bool(self._names) + [self.LITERALS] * self._literals
        table = packets.firewall(self.FAMILY, blocked, self._open)
        with socket.socket(self.FAMILY, socket.SOCK_RAW, socket.IPPROTO_RAW) as control:
            control.setsockopt(self.LEVEL, IPT_SO_SET_REPLACE, table)

    def _watch(self, address: str) -> socket.socket:
        return raw.tcp_socket(address)

    def _receive(self, watch: socket.socket) -> tuple[str, str, bytes]:
        """Read one packet, as its source, its target and its TCP segment."""
        return packets.unpack_ipv4(watch.recv(packets.HEADERS_BYTES))

    async def _keep_watch(self, watch: socket.socket) -> None:
        with watch:
            while True:
                await loop.readable(watch.fileno())
                was_open = self._open  # What waits here met the firewall as it is now.
                with suppress(OSError):
                    for _ in range(256):
                        source, address, segment = self._receive(watch)
                        if packets.is_opening(segment):
                            port = int.from_bytes(segment[2:4], "big")
                            if (address, port) not in was_open and self._is_outside(address):
                                self._let_in((address, port), source, segment)

    def _is_outside(self, address: str) -> bool:
        return address in self._names or (
            self._literals and not address.startswith("127.") and address != "::1"
        )

    def _let_in(self, gate: Gate, source: str, segment: bytes) -> None:
        if gate not in self._open:
            self._listen(gate)
            self._update()
        raw.send([packets.marked(segment)], source, gate[0])


class Gates6(Gates):
    """Listeners for IPv6 literals. Only the addresses that the worker gave this sandbox can be dialled."""

    FAMILY, LEVEL, EVERY_ADDRESS = socket.AF_INET6, socket.IPPROTO_IPV6, "::"
    LITERALS, MAX_OPEN = packets.LITERALS6, packets.MAX_OPEN_GATES6

    def expect_literals(self, known: list[Gate] | None) -> None:
        """Listen on the IPv6 addresses that rules name; port 0 is any. Free if there never was one."""
        if known or self._literals:
            super().expect_literals([gate for gate in known if gate[1]] if known else None)

    def _watch(self, address: str) -> socket.socket:
        watch = raw.tcp_socket(address)
        watch.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)  # It is given no IP header.
        return watch

    def _receive(self, watch: socket.socket) -> tuple[str, str, bytes]:
        segment, [(_, _, info)], _, source = watch.recvmsg(packets.HEADERS_BYTES, 64)
        return source[0], socket.inet_ntop(socket.AF_INET6, info[:16]), segment
