"""The client's network I/O.

The client is written once, as coroutines over a `Transport`. This one blocks and never suspends them, so
`finish` runs them to their end with no event loop. `AsyncioTransport` overrides each method that waits.
"""

from __future__ import annotations

import os
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

import grpc
from google.protobuf.message import Message

from substrate import errors
from substrate.client.call_streams import CallStreams
from substrate.client.endpoint import Address, Endpoint, nothing_listens
from substrate.proto import control_pb2 as pb
from substrate.proto.control_pb2_grpc import ControlStub

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    import httpx

T = TypeVar("T")
# One message, messages at hand, or messages whose making may block.
Requests = Message | list[Any] | Iterator[Message]
Trailers = dict[str, Any]

HANDSHAKE_TIMEOUT = 20

_shared: dict[tuple[type, Endpoint], Any] = {}
_registry_lock = threading.Lock()
_grpc_pid: int | None = None


def finish(work: Awaitable[T]) -> T:
    """The result of a coroutine that runs on a blocking transport."""
    try:
        work.__await__().send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise RuntimeError("a blocking call tried to wait on an event loop")


def iterate(items: AsyncGenerator[T, None]) -> Iterator[T]:
    """The items of a generator that runs on a blocking transport."""
    try:
        while True:
            yield finish(anext(items))
    except StopAsyncIteration:
        return
    finally:
        finish(items.aclose())


@dataclass
class Connections:
    channel: Any = None
    stub: Any = None
    http: Any = None


class Transport:
    """Connections to one cluster, opened on demand and shared by the whole process."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._clients = 0
        self._router_port = 0
        self._opening = threading.Lock()
        self._open: dict[AbstractEventLoop | None, Connections] = {}  # Those that block are under None.
        self._call_streams = CallStreams(lambda calls: self._invoke(self._method("CallStream"), calls, None))

    @classmethod
    def acquire(cls, endpoint: Endpoint) -> Self:
        with _registry_lock:
            transport: Self = _shared.setdefault((cls, endpoint), cls(endpoint))
            transport._clients += 1
            return transport

    async def release(self) -> None:
        with _registry_lock:
            self._clients -= 1
            unused = not self._clients
            if unused:  # Or a server that tries its callers' tokens would keep one for each that is wrong.
                _shared.pop((type(self), self.endpoint), None)
        if unused:
            await self._close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _acquire, (type(self), self.endpoint)

    async def handshake(self) -> pb.Cluster:
        cluster: pb.Cluster = await self.call("GetCluster", pb.Empty(), timeout=HANDSHAKE_TIMEOUT)
        self._router_port = cluster.router_port
        return cluster

    async def router(self) -> Address:
        if router := os.environ.get("AX_ROUTER"):
            return Address.parse(router)
        return self.endpoint.address._replace(port=self._router_port or (await self.handshake()).router_port)

    def forget_router(self) -> None:
        self._router_port = 0

    async def call(
        self, method: str, requests: Requests, timeout: float | None = None, trailers: Trailers | None = None
    ) -> Any:
        """The reply of a Control method. `trailers` is filled in whether or not it succeeds."""
        try:
            reply, metadata = await self._call(method, requests, timeout)
        except grpc.RpcError as error:
            raise self._failure(error, trailers) from None
        _record(trailers, metadata)
        return reply

    async def stream(
        self, method: str, requests: Requests, timeout: float | None = None, trailers: Trailers | None = None
    ) -> AsyncGenerator[Any, None]:
        """Like `call`, for many replies. Closing the generator cancels the call."""
        call = self._start_stream(method, requests, timeout)
        try:
            while (reply := await call.read()) is not grpc.aio.EOF:
                yield reply
            _record(trailers, await call.trailing_metadata())
        except grpc.RpcError as error:
            raise self._failure(error, trailers) from None
        finally:
            call.cancel()

    @asynccontextmanager
    async def http(self, router: Address, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        """Send an HTTP request, and give its reply with the body unread."""
        with closing(self._http_client(router).send(request, stream=True)) as reply:
            yield reply

    async def read_body(self, reply: httpx.Response) -> None:
        reply.read()

    async def consume(self, chunks: AsyncGenerator[bytes, None], reader: Callable[[Iterator[bytes]], T]) -> T:
        """Feed the chunks to a blocking function, and return its result."""
        return reader(iterate(chunks))

    async def run_blocking(self, work: Callable[[], T]) -> T:
        """The result of a function that would hold up an event loop."""
        return work()

    def new_lock(self) -> AbstractAsyncContextManager[None]:
        return _BlockingLock()

    async def _call(self, method: str, requests: Requests, timeout: float | None) -> tuple[Any, Any]:
        """The reply and the trailing metadata."""
        unary = self._method(method)
        if method == "Call":  # It has no deadline, and no trailers unless it fails.
            return self._call_streams.call(requests, lambda: self._invoke(unary, requests, timeout)), ()
        reply, call = self._invoke(unary.with_call, requests, timeout)
        return reply, call.trailing_metadata()

    def _start_stream(self, method: str, requests: Requests, timeout: float | None) -> Any:
        given = iter(requests) if isinstance(requests, list) else requests
        return BlockingCall(self._invoke(self._method(method), given, timeout))

    def _invoke(self, method: Any, requests: Requests, timeout: float | None) -> Any:
        return method(requests, timeout=timeout, metadata=self.endpoint.metadata)

    def _method(self, name: str, loop: AbstractEventLoop | None = None) -> Any:
        global _grpc_pid
        _grpc_pid = _grpc_pid or os.getpid()
        if _grpc_pid != os.getpid():
            raise errors.SetupError(
                "gRPC cannot be used in a process forked from one that has used it: "
                "use threads, Ray, or multiprocessing.get_context('spawn')"
            )
        with self._opening:
            connections = self._connections(loop)
            if connections.stub is None:
                connections.channel = self.endpoint.aio_channel() if loop else self.endpoint.channel()
                connections.stub = ControlStub(connections.channel)
            return getattr(connections.stub, name)

    def _http_client(self, router: Address, loop: AbstractEventLoop | None = None) -> Any:
        with self._opening:
            connections = self._connections(loop)
            if connections.http is None:
                from substrate.client.http import new_client

                connections.http = new_client(router, self.endpoint.ca_file, for_asyncio=bool(loop))
            return connections.http

    def _connections(self, loop: AbstractEventLoop | None) -> Connections:
        if loop not in self._open:
            self._open = {key: kept for key, kept in self._open.items() if not (key and key.is_closed())}
            self._open[loop] = Connections()
        return self._open[loop]

    def _failure(self, error: grpc.RpcError, trailers: Trailers | None) -> errors.Error:
        _record(trailers, error.trailing_metadata())
        if nothing_listens(error):
            # A fresh channel has no back-off to sit out, so the first call after a restart succeeds.
            with self._opening:
                for connections in self._open.values():
                    connections.stub = None
        return self.endpoint.translate(error)

    async def _close(self) -> None:
        with self._opening:
            connections = self._open.pop(None, Connections())
        for connection in filter(None, (connections.channel, connections.http)):
            connection.close()


class BlockingTransport(Transport):
    """The blocking client's transport. Pickled handles name it, and every release must load them."""


class BlockingCall:
    """A synchronous gRPC call behind the interface of an asyncio one."""

    def __init__(self, call: Any) -> None:
        self._call = call

    async def read(self) -> Any:
        return next(self._call, grpc.aio.EOF)

    async def trailing_metadata(self) -> Any:
        return self._call.trailing_metadata()

    def cancel(self) -> None:
        self._call.cancel()


class _BlockingLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *exception: object) -> None:
        self._lock.release()


def _record(trailers: Trailers | None, metadata: Any) -> None:
    if trailers is not None:
        trailers.update(tuple(pair) for pair in metadata or ())


def _acquire(kind: type[Transport], endpoint: Endpoint) -> Transport:
    """Unpickle a transport. Not a class method, which cloudpickle would pickle by value, with our locks."""
    return kind.acquire(endpoint)
