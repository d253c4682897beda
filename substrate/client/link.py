"""The state behind an actor's handle: its transport, its identity and the rollbacks seen so far."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from substrate.client.transport import Requests, Trailers, Transport
from substrate.errors import ROLLBACKS_KEY, Error, RolledBack
from substrate.proto import control_pb2 as pb


@dataclass
class Link:
    transport: Transport
    atespace: str
    name: str
    id: str
    rollbacks: int
    unless_suspended: bool = False

    @classmethod
    def to(cls, transport: Transport, actor: pb.Actor) -> Link:
        return cls(transport, actor.atespace, actor.name, actor.id, actor.rollbacks)

    def __str__(self) -> str:
        return f"{self.atespace}/{self.name}"

    @property
    def ref(self) -> pb.Ref:
        """A reference with the rollback count, for calls that depend on the actor's state."""
        ref = pb.Ref(atespace=self.atespace, name=self.name, id=self.id, rollbacks=self.rollbacks)
        ref.unless_suspended = ref.keep_suspended = self.unless_suspended
        return ref

    @property
    def record(self) -> pb.Ref:
        """A reference without the rollback count, for calls that mean the same after a rollback."""
        return pb.Ref(atespace=self.atespace, name=self.name, id=self.id)

    def acknowledge(self, rollbacks: int) -> None:
        self.rollbacks = max(self.rollbacks, rollbacks)

    def require_seen(self, rollbacks: int) -> None:
        """Raise RolledBack if a successful call reported a rollback that this handle has not seen."""
        if rollbacks > self.rollbacks:
            self.acknowledge(rollbacks)
            raise RolledBack(
                f"actor {self} lost unsaved work and went back to its last snapshot; "
                "this call was carried out, perhaps on the older state"
            )

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[Trailers]:
        """Wrap a call that carries `ref`, so that each rollback raises `RolledBack` once."""
        trailers: Trailers = {}
        try:
            yield trailers
        except RolledBack:
            count = trailers.get(ROLLBACKS_KEY)
            self.acknowledge(int(count or (await self.transport.call("GetActor", self.record)).rollbacks))
            raise
        self.require_seen(int(trailers.get(ROLLBACKS_KEY, 0)))

    async def call(self, method: str, requests: Requests, via: Transport | None = None) -> Any:
        async with self.watching() as trailers:
            return await (via or self.transport).call(method, requests, trailers=trailers)

    async def stream(
        self, method: str, requests: Requests, timeout: float | None = None
    ) -> AsyncGenerator[Any, None]:
        async with (
            self.watching() as trailers,
            aclosing(self.transport.stream(method, requests, timeout, trailers)) as replies,
        ):
            async for reply in replies:
                yield reply


@contextmanager
def sending(messages: Iterable[Message], on_failure: Iterable[Message] = ()) -> Generator[Iterator[Message]]:
    """Requests made from local data. If reading it fails, that error is raised; gRPC would only log it."""
    failures: list[Exception] = []

    def guarded() -> Iterator[Message]:
        try:
            yield from messages
        except Exception as failure:
            failures.append(failure)
            yield from on_failure

    try:
        yield guarded()
    except Error:
        if not failures:
            raise
    if failures:
        raise failures[0]
