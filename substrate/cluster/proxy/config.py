"""What a proxy is told when it starts."""

from __future__ import annotations

import os
import urllib.request
from pathlib import Path

import msgspec

from substrate.model.settings import Settings
from substrate.proxy.outbound import own_ports

EMBEDDED_NAME = "proxy"  # The same at each start, since snapshots name the holder of kept calls.
# What a proxy writes to its parent, on the socket that brought its configuration.
READY, DRAINING = b"r", b"d"


class ProxyConfig(msgspec.Struct, frozen=True):
    """A joined proxy may start with an older supervisor, which passes on the fields that it does not know."""

    name: str
    redis_url: str
    key: bytes
    token: str
    embedded: bool
    allow_loopback: bool
    http_proxies: dict[str, str]
    own_services: list[tuple[str, int]]
    ray: str
    secrets_dir: str  # On the servers.
    certificate: str  # The router's chain and private key, as PEM. Empty for no TLS.
    authorities: str  # Those of the server's SSL_CERT_FILE, as PEM, which a node may not have.
    listen: str  # A joined proxy's router.
    release: str
    worker_prefix: str = ""  # It serves the outbound connections of the workers whose names start so.
    log_file: str = ""
    api_socket: str = ""  # An embedded server's, which answers AX's guest services.


def proxy_config(
    settings: Settings, redis_url: str, key: bytes, token: str, release: str, api_socket: Path
) -> ProxyConfig:
    return ProxyConfig(
        name=EMBEDDED_NAME,
        redis_url=redis_url,
        key=key,
        token=token,
        embedded=settings.embedded,
        allow_loopback=settings.allow_loopback,
        http_proxies=urllib.request.getproxies(),
        own_services=own_ports.services(settings, os.environ),
        ray=settings.ray,
        secrets_dir=settings.secrets_dir and os.path.abspath(settings.secrets_dir),
        certificate=_joined(settings.tls_cert, settings.tls_key),
        authorities="" if settings.embedded else _joined(os.environ.get("SSL_CERT_FILE", "")),
        listen=settings.proxy_address,
        release=release,
        api_socket=str(api_socket) if settings.embedded else "",
    )


def _joined(*files: str) -> str:
    return "\n".join(Path(file).read_text("latin-1") for file in files if os.path.isfile(file))
