"""The server's ports. They are bound before anything else starts, so that a clash costs nothing."""

from __future__ import annotations

import errno
import ipaddress
import socket
import ssl
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

from substrate.errors import SetupError
from substrate.model.egress_rules import endpoint
from substrate.model.settings import Settings, is_loopback, split_address


class Listeners:
    def __init__(self, settings: Settings, cleanup: ExitStack) -> None:
        self.api = cleanup.enter_context(bind(settings.listen, "--listen"))
        self.router = cleanup.enter_context(bind(settings.router_listen, "--router-listen"))
        self.metrics = cleanup.enter_context(bind(settings.metrics_listen, "--metrics-listen"))
        self.e2b = cleanup.enter_context(bind(settings.e2b_address, "--e2b-listen"))
        self.tls = tls_context(settings.tls_cert, settings.tls_key) if settings.tls_cert else None
        self.api_address, self.router_address, self.metrics_address = map(
            address_of, (self.api, self.router, self.metrics)
        )
        # API and router without TLS, for the E2B endpoint: a certificate need not be valid for loopback.
        self.plain: tuple[socket.socket, socket.socket] | None = None
        if self.tls or settings.tls_in_front:
            api, router = (cleanup.enter_context(bind("127.0.0.1:0", "--listen")) for _ in range(2))
            self.plain = api, router
        self.plain_addresses = [address_of(sock) for sock in self.plain or (self.api, self.router)]
        self.peer_host = ""
        self.peers: tuple[socket.socket, socket.socket] | None = None  # API and router, for other servers.
        if not settings.embedded:
            host = settings.advertise.strip().strip("[]") or _own_host(f"//{settings.ray}", settings.redis)
            api, router = (cleanup.enter_context(bind(endpoint(host, 0), "--advertise")) for _ in range(2))
            self.peer_host, self.peers = api.getsockname()[0], (api, router)
            if ipaddress.ip_address(self.peer_host).is_unspecified:
                raise SetupError(f"--advertise needs an address that other servers can reach, not {host}")

    @property
    def routers(self) -> list[socket.socket]:
        """The router's sockets for clients. Only the first has TLS."""
        return [self.router, self.plain[1]] if self.plain else [self.router]

    @property
    def url(self) -> str:
        """Where a client on this machine finds the API."""
        return f"https://{self.api_address}" if self.tls else self.api_address


def address_of(sock: socket.socket) -> str:
    host, port = sock.getsockname()[:2]
    return endpoint({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


def _own_host(*urls: str) -> str:
    """Our address on the route to the first of these that is beyond loopback. No packet is sent."""
    for url in urls:
        with suppress(OSError, ValueError):
            if (host := urlsplit(url).hostname) and host != "auto":
                family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
                with socket.socket(family, kind) as probe:
                    probe.connect(target)
                    if not is_loopback(ours := str(probe.getsockname()[0])):
                        return ours
    return "127.0.0.1"


def bind(address: str, flag: str) -> socket.socket:
    host, port = split_address(address)
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096
        )
    except OSError as error:
        reason = "the port is already in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise SetupError(
            f"cannot listen on {address}: {reason}. Choose another address with {flag}"
        ) from None


def tls_context(cert: str, key: str) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["h2", "http/1.1"])
    try:
        context.load_cert_chain(cert, key)
    except OSError as error:
        raise SetupError(f"cannot use the certificate {cert} with the key {key}: {error}") from None
    return context
