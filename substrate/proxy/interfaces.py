"""What the proxy needs from the control plane, which passes in objects that fit these protocols."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from scheduler import ActivationId, Actor, Grant
from substrate.net.session import Service, Session, SessionState
from substrate.net.sockets import ByteStream


@dataclass(frozen=True)
class Connection:
    stream: ByteStream  # To a port in a sandbox. It outlives suspends and moves.
    tier: str  # Where the actor woke from: running, frozen, cached, stored or new.
    rollbacks: int


class ActorSource(Protocol):
    """What streams need of `Scheduler`, which documents these methods. A peer has a `RemoteScheduler`."""

    async def get(self, atespace: str, name: str) -> Actor: ...

    async def get_by_id(self, id: str) -> Actor: ...

    def acquire(self, id: str) -> AbstractAsyncContextManager[Grant]: ...

    def is_current(self, activation_id: ActivationId) -> bool: ...

    def touch(self, id: str) -> None: ...

    def expect_idle(self, id: str, seconds: float) -> None: ...

    def wake_for_data(self, id: str, *, request: bool = False) -> None: ...

    def sandbox_lost(self, activation_id: ActivationId, reason: str) -> None: ...

    async def update(self, id: str, *, annotations: Mapping[str, str]) -> Actor: ...

    async def checkpoint(self, id: str, *, keep: bool) -> str: ...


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
