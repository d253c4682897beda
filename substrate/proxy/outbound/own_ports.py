"""Recognises the ports of Redis, S3, Ray and our own processes, which no egress rule can open."""

from __future__ import annotations

import asyncio
import ipaddress
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from substrate.model.egress_rules import Address, as_address, unwrapped
from substrate.model.settings import Settings
from substrate.proxy.outbound.dialer import Resolve, resolve
from substrate.storage import sentinel_url, sentinels
from substrate.system import syscalls
from substrate.system.listening import listening_inodes

DNS_CACHE_SECONDS = 10
_MARK = "ax-own-process"
_DEFAULT_PORTS = {"http": 80, "https": 443, "redis": 6379, "rediss": 6379}
_RAY_PROGRAMS = ("raylet", "gcs_server", "ray::")
_RAY_SCRIPTS = ("/ray/dashboard/", "/ray/_private/", "/ray/autoscaler/", "ray.util.client.server")


def mark_own_process() -> None:
    """Let every proxy on this machine know this process and its descendants for the cluster's."""
    syscalls.memfd_create(_MARK)


def services(settings: Settings, environ: Mapping[str, str]) -> list[tuple[str, int]]:
    """The hosts and ports of Redis or its Sentinels, and of the S3 endpoint."""
    urls = [environ.get("AWS_ENDPOINT_URL", ""), environ.get("AWS_ENDPOINT_URL_S3", "")]
    listed = (
        sentinel_url.parse(settings.redis).sentinels if sentinel_url.is_sentinel_url(settings.redis) else []
    )
    parts = map(urlsplit, urls if listed else [settings.redis, *urls])
    return listed + [(u.hostname, u.port or _DEFAULT_PORTS.get(u.scheme, 0)) for u in parts if u.hostname]


class OwnPorts:
    """The cluster's ports. Ray may use any port, so all count on other hosts in `nodes` (HOST:PORT)."""

    def __init__(
        self, services: list[tuple[str, int]], nodes: Callable[[], Iterable[str]], resolve: Resolve = resolve
    ) -> None:
        self._services, self._nodes, self._resolve = services, nodes, resolve
        self._resolved: dict[str, tuple[float, list[Address]]] = {}
        self._foreign: dict[int, set[int]] = {}  # The sockets that were found to be others', by port.
        self._searching = asyncio.Lock()
        self._interfaces = {
            ipaddress.ip_address(each.address.partition("%")[0])
            for addresses in psutil.net_if_addrs().values()
            for each in addresses
            if each.family.name in ("AF_INET", "AF_INET6")
        }

    async def includes(self, address: Address, port: int) -> bool:
        local = self._is_local(address)
        nodes = [urlsplit(f"//{node.rpartition('//')[2]}") for node in self._nodes()]
        hosts = {host for host, taken in (*self._services, *sentinels.known_servers()) if taken == port}
        hosts |= {node.hostname for node in nodes if node.hostname and (node.port == port or not local)}
        for host in hosts:
            if any(
                each == address or (local and self._is_local(each)) for each in await self._addresses(host)
            ):
                return True
        return local and await self._is_ours_here(port)

    def _is_local(self, address: Address) -> bool:
        return address.is_loopback or address in self._interfaces

    async def _addresses(self, host: str) -> list[Address]:
        if address := as_address(host):
            return [unwrapped(address)]
        until, found = self._resolved.get(host, (0.0, []))
        if until < time.monotonic():
            with suppress(OSError):
                found = [unwrapped(each) for each in await self._resolve(host)]
            self._resolved[host] = time.monotonic() + DNS_CACHE_SECONDS, found
        return found

    async def _is_ours_here(self, port: int) -> bool:
        async with self._searching:
            sockets = listening_inodes(port)
            if sockets <= self._foreign.get(port, set()):
                return False
            owners = await asyncio.to_thread(_listeners, port)
            if owners and not any(owners):
                self._foreign[port] = sockets
            return any(owners)


def _listeners(port: int) -> list[bool]:
    """For each process that listens on the port here, whether it is ours. It reads every process's files."""
    listening = (each for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN)
    return [_is_ours(each.pid) for each in listening if each.laddr and each.laddr.port == port]


def _is_ours(pid: int | None) -> bool:
    if pid is None:  # Another user's.
        return False
    try:
        process = psutil.Process(pid)
        if any(each.pid == os.getpid() or _is_marked(each.pid) for each in (process, *process.parents())):
            return True
        words = process.cmdline()[:4]
        return process.name().startswith(_RAY_PROGRAMS) or any(s in w for s in _RAY_SCRIPTS for w in words)
    except psutil.Error:
        return True


def _is_marked(pid: int) -> bool:
    with suppress(OSError):  # Another user's.
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if os.readlink(descriptor).startswith(f"/memfd:{_MARK} "):
                    return True
    return False
