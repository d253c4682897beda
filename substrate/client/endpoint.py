"""Where a cluster is, how to reach it, and what its failures mean."""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import grpc

from substrate import errors

DEFAULT_SERVER = "127.0.0.1:8080"
UNIX = "unix:/"
MAX_MESSAGE_BYTES = 16 * 2**20


class Address(NamedTuple):
    host: str
    port: int
    tls: bool

    @classmethod
    def parse(cls, text: str) -> Address:
        """From `host:port`, `http://host:port` or `https://host:port`, or a server's own `unix:/path`."""
        text = text.strip()
        if text.startswith(UNIX):
            return cls(text, 0, False)
        try:
            url = urlsplit(text if "://" in text else f"http://{text}")
            port = url.port or (443 if url.scheme == "https" else None)
            if url.scheme in ("http", "https") and url.hostname and port and url.path in ("", "/"):
                return cls(url.hostname, port, url.scheme == "https")
        except ValueError:
            pass
        raise errors.InvalidArgument(
            f"{text[:80]!r} is not a server's address: write HOST:PORT or https://HOST:PORT"
        )

    @property
    def target(self) -> str:
        if self.host.startswith(UNIX):
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.target}"

    @property
    def is_loopback(self) -> bool:
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host == "localhost" or self.host.startswith(UNIX)
        return address.is_loopback or address.is_unspecified

    def __str__(self) -> str:
        return self.url if self.tls else self.target


def _listen_address() -> str:
    """Where `ax up` would serve the API, given the variables that are set."""
    listen = os.environ.get("AX_LISTEN", "").strip() or DEFAULT_SERVER
    host, colon, port = listen.rpartition(":")
    if not (colon and port.isdecimal()):
        raise errors.InvalidArgument(f"AX_LISTEN is {listen[:80]!r}: write HOST:PORT")
    if not int(port):
        raise errors.Unavailable("no cluster runs in AX_HOME; start one with `ax up`")
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
    return f"{'https://' if os.environ.get('AX_TLS_CERT') else ''}{host}:{port}"


def find_home(home: str | os.PathLike[str] | None = None) -> Path:
    return Path(home or os.environ.get("AX_HOME") or "~/.ax").expanduser()


class Endpoint(NamedTuple):
    address: Address
    token: str
    ca_file: str | None = None

    @classmethod
    def find(
        cls, server: str | None = None, token: str | None = None, home: str | os.PathLike[str] | None = None
    ) -> Endpoint:
        """Server and token each come from the argument, else the `AX_` variable, else a file in AX_HOME."""
        folder = find_home(home)
        own_server = _read_setting(folder / "server")
        address = Address.parse(server or os.environ.get("AX_SERVER") or own_server or _listen_address())
        token = (token or os.environ.get("AX_TOKEN") or "").strip()
        if not token and (address.is_loopback or (own_server and Address.parse(own_server) == address)):
            token = _read_setting(folder / "token")
        if not (token.isascii() and token.isprintable()):
            raise errors.InvalidArgument("the token is not valid: it must be one line of ASCII text")
        return cls(address, token, os.environ.get("AX_CA_FILE") or None)

    @classmethod
    def of_home(cls, home: Path) -> Endpoint:
        """The cluster that runs in `home`, whatever `AX_SERVER` and `AX_TOKEN` say."""
        return cls.find(_read_setting(home / "server"), _read_setting(home / "token"), home)

    @property
    def server(self) -> str:
        return str(self.address)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return bearer(self.token)

    def channel(self) -> grpc.Channel:
        if self.address.tls:
            return grpc.secure_channel(self.address.target, self._credentials(), self._options())
        return grpc.insecure_channel(self.address.target, self._options())

    def aio_channel(self) -> grpc.aio.Channel:
        if self.address.tls:
            return grpc.aio.secure_channel(self.address.target, self._credentials(), self._options())
        return grpc.aio.insecure_channel(self.address.target, self._options())

    def translate(self, error: grpc.RpcError) -> errors.Error:
        return translate(error, self.server)

    def __repr__(self) -> str:
        return f"Endpoint({self.server!r})"

    def _credentials(self) -> grpc.ChannelCredentials:
        try:
            return grpc.ssl_channel_credentials(Path(self.ca_file).read_bytes() if self.ca_file else None)
        except OSError as error:
            raise errors.SetupError(f"cannot read AX_CA_FILE {self.ca_file}: {error.strerror}") from None

    def _options(self) -> list[tuple[str, int]]:
        return [
            ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            ("grpc.enable_http_proxy", int(not self.address.is_loopback)),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 500),
            # Otherwise a new channel inherits the back-off of an older one to the same address.
            ("grpc.use_local_subchannel_pool", 1),
        ]


class WithMetadata:
    """Wraps a gRPC channel for a stub, so that every call carries the metadata."""

    def __init__(self, channel: grpc.Channel | grpc.aio.Channel, metadata: Sequence[tuple[str, str]]) -> None:
        self._channel, self._metadata = channel, metadata

    def __getattr__(self, shape: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: partial(
            getattr(self._channel, shape)(*args, **kwargs), metadata=self._metadata
        )


def bearer(token: str) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),) if token else ()


def nothing_listens(error: grpc.RpcError) -> bool:
    """Whether a call found no server. gRPC tells that from a failed TLS handshake only in its text."""
    details = (error.details() or "").lower()
    return (
        error.code().name == "UNAVAILABLE" and "failed to connect" in details and "handshake" not in details
    )


def translate(error: grpc.RpcError, server: str = "the server's address") -> errors.Error:
    """The error that a failed call stands for."""
    status, details = error.code().name, error.details() or ""
    trailers: Any = error.trailing_metadata()
    for key, name in trailers or ():
        if key == errors.ERROR_KEY:
            return errors.by_name(name)(details)
    if nothing_listens(error):
        return errors.Unavailable(f"no cluster at {server}; start one with `ax up`")
    if status == "UNAVAILABLE":
        return errors.Unavailable(f"cannot reach the cluster at {server}: {details}")
    if status == "DEADLINE_EXCEEDED":
        return errors.Timeout(f"the cluster at {server} did not answer in time")
    if status == "RESOURCE_EXHAUSTED":  # gRPC itself refused a message: our own errors carry their name.
        limit = f"{MAX_MESSAGE_BYTES >> 20} MiB"
        return errors.InvalidArgument(f"the request or its answer is over the limit of {limit}: {details}")
    if status == "CANCELLED":
        return errors.ConnectionLost(f"the call to {server} was cut off")
    return _BY_STATUS.get(status, errors.Error)(details or status)


_BY_STATUS: dict[str, type[errors.Error]] = {
    kind.grpc_status: kind
    for kind in (
        errors.InvalidArgument,
        errors.Unauthenticated,
        errors.PermissionDenied,
        errors.NotFound,
        errors.AlreadyExists,
    )
}


def _read_setting(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig", errors="replace").strip()
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise errors.SetupError(f"cannot read {file}: {error.strerror}") from None
