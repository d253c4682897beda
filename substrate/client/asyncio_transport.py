"""The transport of `substrate.aio`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from typing import TYPE_CHECKING, Any

import grpc

from substrate.client.endpoint import Address
from substrate.client.transport import BlockingCall, Connections, Requests, T, Transport

if TYPE_CHECKING:
    import httpx


class AsyncioTransport(Transport):
    @asynccontextmanager
    async def http(self, router: Address, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        client = self._http_client(router, asyncio.get_running_loop())
        async with aclosing(await client.send(request, stream=True)) as reply:
            yield reply

    async def read_body(self, reply: httpx.Response) -> None:
        await reply.aread()

    async def consume(self, chunks: AsyncGenerator[bytes, None], reader: Callable[[Iterator[bytes]], T]) -> T:
        loop = asyncio.get_running_loop()
        fetching: asyncio.Task[Any] | None = None
        abandoned = False

        async def fetch() -> bytes | None:
            nonlocal fetching
            if abandoned:
                raise asyncio.CancelledError
            fetching = asyncio.current_task()
            return await anext(chunks, None)

        try:
            return await asyncio.to_thread(
                reader, iter(lambda: asyncio.run_coroutine_threadsafe(fetch(), loop).result(), None)
            )
        finally:
            abandoned = True
            if fetching and fetching.cancel():
                await asyncio.wait([fetching])

    async def run_blocking(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    def new_lock(self) -> AbstractAsyncContextManager[None]:
        return asyncio.Lock()

    async def _call(self, method: str, requests: Requests, timeout: float | None) -> tuple[Any, Any]:
        if isinstance(requests, Iterator):
            call: Any = _ThreadedCall(self._invoke(self._method(method).future, requests, timeout))
        else:
            call = self._invoke(self._method(method, asyncio.get_running_loop()), requests, timeout)
        try:
            return await call, await call.trailing_metadata()
        finally:
            call.cancel()

    def _start_stream(self, method: str, requests: Requests, timeout: float | None) -> Any:
        if isinstance(requests, Iterator):
            return _ThreadedCall(self._invoke(self._method(method), requests, timeout))
        return self._invoke(self._method(method, asyncio.get_running_loop()), requests, timeout)

    async def _close(self) -> None:
        with self._opening:
            connections = self._open.pop(asyncio.get_running_loop(), Connections())
        if connections.channel:
            await connections.channel.close()
        if connections.http:
            await connections.http.aclose()
        await super()._close()


class _ThreadedCall(BlockingCall):
    """A synchronous call that waits in a thread, for calls that upload.

    If the server ends a call during a write, `grpc.aio` replaces its status with "Internal error".
    """

    def __init__(self, call: Any) -> None:
        super().__init__(call)
        self._thread = ThreadPoolExecutor(1, "substrate-upload")

    def __await__(self) -> Generator[Any, None, Any]:
        return asyncio.wrap_future(self._thread.submit(self._call.result)).__await__()

    async def read(self) -> Any:
        return await asyncio.wrap_future(self._thread.submit(next, self._call, grpc.aio.EOF))

    def cancel(self) -> None:
        super().cancel()
        self._thread.shutdown(wait=False)
