"""A cluster's settings. docs/reference/settings.md describes each."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from substrate.errors import InvalidArgument

MAX_WORKERS, MAX_SLOTS, MAX_RESIDENTS = 256, 4096, 65_536
E2B_PORT, PROXY_PORT = 8002, 8003
# Its last part has a letter, since an IP address has no subdomains.
_PREVIEW_DOMAIN = re.compile(r"(https?://)?([-a-z0-9]{1,63}\.)*[a-z][-a-z0-9]{0,62}(:[0-9]{1,5})?")


@dataclass(frozen=True)
class Settings:
    home: str
    workers: int = 2  # On each node.
    slots: int = 0  # How many actors each worker lets run at once. 0: it decides, by its node's cores.
    max_residents: int = 4096  # How many it keeps in memory, running or frozen.
    memory: int = 0  # For each worker's sandboxes. 0: 70% of the node's, shared among its workers.
    store: str = ""
    redis: str = ""
    ray: str = ""
    advertise: str = ""  # Where other servers reach this one. Empty: the address that leads to Ray or Redis.
    idle_node_timeout: float = 0  # 0: no node is ever emptied for being idle.
    min_nodes: int = 1
    listen: str = "127.0.0.1:8080"
    router_listen: str = "127.0.0.1:8001"
    e2b_listen: str = ""  # Empty: see `e2b_address`.
    proxy_listen: str = ""  # The router on each node of a joined cluster. Empty: see `proxy_address`.
    metrics_listen: str = "127.0.0.1:9464"
    preview_domain: str = ""  # `[SCHEME://]DOMAIN[:PORT]`, whose subdomains lead to the router.
    tls_cert: str = ""
    tls_key: str = ""
    tls_in_front: bool = False
    key_file: str = ""
    secrets_dir: str = ""
    idle_timeout: float = 300
    checkpoint_every: float = 60
    trace_retention: float = 30 * 86400
    queue_limit: int = 4096
    cache_size: int = 8 << 30
    disk_limit: int = 32 << 30  # For each actor's changes to one kept folder.
    file_limit: int = 500_000
    no_auth: bool = False
    instance_role: bool = False
    allow_loopback: bool = False
    python_actors: bool | None = None  # None: only if embedded and reachable from this machine alone.

    @property
    def embedded(self) -> bool:
        """Whether this server runs its own Ray, so that the workers end when it does."""
        return not self.ray

    @property
    def runs_python_actors(self) -> bool:
        if self.python_actors is not None:
            return self.python_actors
        return self.embedded and is_loopback(split_address(self.listen)[0]) and not self.tls_in_front

    @property
    def e2b_address(self) -> str:
        return self.e2b_listen or self._on_loopback(E2B_PORT)

    @property
    def proxy_address(self) -> str:
        return self.proxy_listen or self._on_loopback(PROXY_PORT)

    def _on_loopback(self, port: int) -> str:
        """A cluster whose router was moved may be one of several here, so by default it takes a free port."""
        is_usual = split_address(self.router_listen)[1] == split_address(Settings.router_listen)[1]
        return f"127.0.0.1:{port if is_usual else 0}"

    @property
    def store_url(self) -> str:
        return self.store or str(Path(self.home) / "store")

    def preview_base(self, router_port: int) -> str:
        """`SCHEME://DOMAIN[:PORT]` for preview URLs. Empty if only the operator can know it."""
        if not (domain := self.preview_domain.strip().lower().rstrip("/").replace("*.", "", 1)):
            is_local = is_loopback(split_address(self.router_listen)[0])
            return f"{'https' if self.tls_cert else 'http'}://localhost:{router_port}" if is_local else ""
        if not _PREVIEW_DOMAIN.fullmatch(domain):
            raise InvalidArgument(
                f"--preview-domain {self.preview_domain!r} is not a domain: write DOMAIN or DOMAIN:PORT"
            )
        scheme = "https" if self.tls_cert or self.tls_in_front else "http"
        return domain if "://" in domain else f"{scheme}://{domain}"

    def validate(self) -> None:
        """Raise InvalidArgument for a value out of range, or for options that cannot go together."""
        for flag, value, least, most in (
            ("--workers", self.workers, 1, MAX_WORKERS),
            ("--min-nodes", self.min_nodes, 1, 1 << 16),
            ("--slots", self.slots, 0, MAX_SLOTS),
            ("--max-residents", self.max_residents, 1, MAX_RESIDENTS),
        ):
            if not (isinstance(value, int) and least <= value <= most):
                raise InvalidArgument(f"{flag} must be a whole number from {least} to {most}, not {value!r}")
        for field in (
            "idle_timeout",
            "checkpoint_every",
            "trace_retention",
            "queue_limit",
            "disk_limit",
            "file_limit",
        ):
            if not getattr(self, field) > 0:
                raise InvalidArgument(f"--{field.replace('_', '-')} must be above 0")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise InvalidArgument("--tls-cert and --tls-key go together")
        if self.ray and (not self.redis or self.redis.startswith("unix:")):
            raise InvalidArgument(
                "with --ray, workers on every node need Redis: give --redis redis://HOST:PORT"
            )
        if self.ray and not self.store.startswith("s3://"):
            raise InvalidArgument(
                "with --ray, workers on every node need the store: give --store s3://BUCKET/PREFIX"
            )
        if self.ray and self.no_auth:
            raise InvalidArgument(
                "--no-auth cannot go with --ray: other servers pass their clients on to this one"
            )
        if self.advertise and not self.ray:
            raise InvalidArgument("--advertise is for several servers, which need --ray")
        if self.proxy_listen and not self.ray:
            raise InvalidArgument("--proxy-listen is for the nodes of --ray: here, use --router-listen")
        if self.idle_node_timeout and not (self.ray and self.idle_node_timeout > 0):
            raise InvalidArgument("--idle-node-timeout must be above 0, and is for nodes, which need --ray")
        split_address(self.metrics_listen)
        self.preview_base(0)
        for address in (self.listen, self.router_listen, self.e2b_address, self.proxy_address):
            if not is_loopback(split_address(address)[0]) and not (self.tls_cert or self.tls_in_front):
                raise InvalidArgument(
                    f"listening on {address} would send tokens in the clear: give --tls-cert and --tls-key, "
                    "or --tls-in-front if a proxy ends TLS"
                )
        if self.no_auth:
            self._require_only_local_callers()

    def _require_only_local_callers(self) -> None:
        if not is_loopback(split_address(self.listen)[0]):
            raise InvalidArgument(f"--no-auth works only on loopback, and --listen is {self.listen}")
        for flag, given, relay in (
            ("--tls-in-front", self.tls_in_front, "a proxy"),
            ("--redis", self.redis, "another server"),
            ("--allow-loopback", self.allow_loopback, "a sandbox"),
        ):
            if given:
                raise InvalidArgument(
                    f"--no-auth cannot go with {flag}: {relay} could bring in other callers"
                )


def split_address(address: str) -> tuple[str, int]:
    """Parse `HOST:PORT`. An empty host is every interface, and port 0 is any free one."""
    try:
        parts = urlsplit(f"//{address.strip()}")
        if parts.port is not None and not parts.path:
            return parts.hostname or "0.0.0.0", parts.port
    except ValueError:
        pass
    raise InvalidArgument(f"{address!r} is not an address to listen on: write HOST:PORT")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
