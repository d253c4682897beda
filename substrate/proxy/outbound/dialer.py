"""Resolves a destination and connects to an address that passes `checks`, directly or by an HTTP proxy."""

from __future__ import annotations

import asyncio
import base64
import functools
import ipaddress
import itertools
import socket
import ssl
import urllib.request
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from substrate.errors import ConnectionLost
from substrate.model import egress_rules
from substrate.model.egress_rules import Address, Rule
from substrate.proxy.outbound import checks

CONNECT_SECONDS, NEXT_ADDRESS_SECONDS = 30, 3

Pipe = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Resolve = Callable[[str], Awaitable[list[Address]]]
Check = Callable[[list[Address]], None]


async def resolve(host: str) -> list[Address]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(ipaddress.ip_address(entry[4][0]) for entry in found))


@dataclass(frozen=True)
class Outbound:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    address: Address | None  # None if only the proxy knows it.


@dataclass
class Dialer:
    allow_loopback: bool
    is_own: checks.IsOwnPort
    proxies: Mapping[str, str]  # As `urllib.request.getproxies` gives them.
    resolve: Resolve = resolve
    connect: Callable[[str, int], Awaitable[Pipe]] = asyncio.open_connection

    async def open(
        self, allowed: Sequence[Rule], host: str, port: int, *, tls: bool = False, check: Check | None = None
    ) -> Outbound:
        """Connect. Raises Refused, or ConnectionLost if an allowed destination cannot be reached.

        `check` gets the addresses that may be dialled, and can still refuse.
        """
        matching = egress_rules.require_match(allowed, host, port)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                outbound = await self._reach(allowed, matching, host, port, check)
                if tls:
                    await outbound.writer.start_tls(self._tls_context, server_hostname=host)
                return outbound
        except OSError as error:
            reason = str(error) or "it does not answer"
            raise ConnectionLost(f"cannot reach {egress_rules.endpoint(host, port)}: {reason}") from None

    @functools.cached_property
    def _tls_context(self) -> ssl.SSLContext:
        import httpx  # Only now, since it takes megabytes.

        return httpx.create_ssl_context()

    async def _reach(
        self, allowed: Sequence[Rule], matching: list[Rule], host: str, port: int, check: Check | None
    ) -> Outbound:
        proxy = self._proxy_for(host, port)
        try:
            found = await self.addresses(host)
        except socket.gaierror:
            # In some companies only the proxy can resolve outside names. `*` would let any name go unchecked.
            if not proxy or all(rule.hosts == "*" for rule in matching):
                raise
            return Outbound(*await self._connect_by_proxy(proxy, host, port), None)
        passed = await checks.allowed_addresses(allowed, host, port, found, self.allow_loopback, self.is_own)
        if check:
            check(passed)
        if proxy and not passed[0].is_loopback:
            # Proxies filter by name, but may resolve it differently: send only one that a rule names.
            by_name = passed == found and any(rule.hosts == host for rule in matching)
            target = host if by_name else str(passed[0])
            return Outbound(*await self._connect_by_proxy(proxy, target, port), passed[0])
        for address in passed[:-1]:
            with suppress(OSError):
                async with asyncio.timeout(NEXT_ADDRESS_SECONDS):
                    return Outbound(*await self.connect(str(address), port), address)
        return Outbound(*await self.connect(str(passed[-1]), port), passed[-1])

    async def addresses(self, host: str) -> list[Address]:
        if address := egress_rules.as_address("127.0.0.1" if host == egress_rules.HOST_LOOPBACK else host):
            return [address]
        found = await self.resolve(host)
        # IPv4 and IPv6 alternate, so that a broken one costs a single attempt.
        families = [
            [each for each in found if (each.version == found[0].version) is first] for first in (True, False)
        ]
        return [each for pair in itertools.zip_longest(*families) for each in pair if each]

    def _proxy_for(self, host: str, port: int) -> str:
        if urllib.request.proxy_bypass_environment(egress_rules.endpoint(host, port), self.proxies):  # type: ignore[attr-defined]
            return ""
        return self.proxies.get("http" if port == 80 else "https") or self.proxies.get("all", "")

    async def _connect_by_proxy(self, proxy: str, host: str, port: int) -> Pipe:
        url = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        target = egress_rules.endpoint(host, port)
        if url.scheme not in ("http", "https") or not url.hostname:
            raise OSError("the server's proxy must be an http:// or https:// address")
        head = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n"
        if url.username:
            login = base64.b64encode(f"{unquote(url.username)}:{unquote(url.password or '')}".encode())
            head += f"Proxy-Authorization: Basic {login.decode()}\r\n"
        reader, writer = await self.connect(url.hostname, url.port or (443 if url.scheme == "https" else 80))
        try:
            if url.scheme == "https":
                await writer.start_tls(self._tls_context, server_hostname=url.hostname)
            writer.write(f"{head}\r\n".encode())
            status = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")[0].partition(b" ")[2]
            if not status.startswith(b"2"):
                raise OSError(f"the proxy answered {status[:100].decode(errors='replace')}")
        except BaseException as error:
            writer.transport.abort()
            if isinstance(error, asyncio.IncompleteReadError | asyncio.LimitOverrunError):
                raise OSError("the proxy gave no valid answer") from None
            raise
        return reader, writer
