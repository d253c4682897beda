"""What the proxy needs from the control plane, which passes in objects that fit these protocols."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from substrate.net.session import Service, Session, SessionState
from substrate.net.sockets import ByteStream


@dataclass(frozen=True)
class Connection:
    stream: ByteStream  # To a port in a sandbox. It outlives suspends and moves.
    tier: str  # Where the actor woke from: running, frozen, cached, stored or new.
    rollbacks: int


class Connector(Protocol):
    def connect(
        self, atespace: str, name: str, port: int = 0, seen_rollbacks: int | None = None, id: str = ""
    ) -> AbstractAsyncContextManager[Connection]:
        """Wake the actor and connect to a port in it; 0 is its own. Leaving closes the connection.

        Raises a `substrate.errors.Error`: `RolledBack` if that happened more often than the caller has seen.
        If nothing listens on the port, the first `read` raises.
        """


class Authorizer(Protocol):
    def admit(self, token: str, atespace: str) -> AbstractAsyncContextManager[None]:
        """Check the token: raises `Unauthenticated` or `PermissionDenied`. Revoking it ends the block."""

    def admit_by_hash(self, start: bytes, atespace: str) -> AbstractAsyncContextManager[None]:
        """As `admit`, for a token of the atespace whose hash starts so."""


class SessionTable(Protocol):
    by_actor: dict[str, Session]

    def restore(self, actor: str, state: SessionState, services: Mapping[int, Service]) -> bool: ...
