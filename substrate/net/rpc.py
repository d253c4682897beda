"""Calls in both directions over one link, for the leader and its peers. They begin in the order sent."""

from __future__ import annotations

import asyncio
import functools
import inspect
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeVar, get_type_hints

import msgspec

from substrate import errors
from substrate.model.error_mapping import as_user_error
from substrate.net.link import Link
from substrate.protocol.messages import Cancel, Fault, Reply, Request
from substrate.system.background import Background

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# By method. A handler gets the caller's `Rpc`, and then the arguments, decoded by its annotations. It is a
# plain function, a coroutine function, or one that returns a context manager, for `Rpc.hold`.
Handlers = Mapping[str, Callable[..., Any]]

_DECODER = msgspec.msgpack.Decoder(Request | Reply | Cancel)


class LinkLost(errors.Unavailable):
    """The link ended before the reply came. The call may have been carried out."""


class Rpc:
    def __init__(self, key: bytes, handlers: Handlers, *, dialled: bool) -> None:
        self.link = Link(key, _DECODER, self._on_message, dialled=dialled)
        self._handlers = handlers
        self._numbers = itertools.count(1)
        self._calls: dict[int, asyncio.Future[Reply]] = {}
        self._serving: dict[int, asyncio.Task[None]] = {}
        self._background = Background()

    async def run(self) -> None:
        """Wait for the link to end. Then fail our calls, and cancel the other side's."""
        try:
            await self.link.closed.wait()
        finally:
            self.link.close()
            for call in self._calls.values():
                if not call.done():
                    call.set_exception(LinkLost("the link to another of the cluster's processes was lost"))
            await self._background.cancel()

    def notify(self, method: str, *arguments: object) -> None:
        self._request(0, method, arguments)

    async def call(self, method: str, result: type[Result], *arguments: object) -> Result:
        """Raises the handler's error, as users would see it. Cancelling it cancels the handler."""
        number = next(self._numbers)
        try:
            return await self._ask(number, method, result, arguments)
        except asyncio.CancelledError:
            self.link.send(Cancel(number))
            raise

    @asynccontextmanager
    async def hold(self, method: str, result: type[Result], *arguments: object) -> AsyncIterator[Result]:
        """Enter the handler's context manager. It is left when this block ends, or the link does."""
        number = next(self._numbers)
        try:
            yield await self._ask(number, method, result, arguments)
        finally:
            self.link.send(Cancel(number))

    async def _ask(
        self, number: int, method: str, result: type[Result], arguments: tuple[object, ...]
    ) -> Result:
        if self.link.closed.is_set():
            raise LinkLost("the link to another of the cluster's processes was lost")
        self._calls[number] = asyncio.get_running_loop().create_future()
        self._request(number, method, arguments)
        try:
            reply = await self._calls[number]
        finally:
            del self._calls[number]
        if reply.fault:
            raise errors.by_name(reply.fault.kind)(reply.fault.message)
        return msgspec.msgpack.decode(reply.result, type=result)

    def _request(self, number: int, method: str, arguments: tuple[object, ...]) -> None:
        self.link.send(Request(number, method, msgspec.Raw(msgspec.msgpack.encode(arguments))))

    def _on_message(self, message: Request | Reply | Cancel) -> None:
        if isinstance(message, Request):
            self._serve(message)
        elif isinstance(message, Cancel):
            if task := self._serving.get(message.id):
                task.cancel()
        elif (call := self._calls.get(message.id)) and not call.done():
            call.set_result(message)

    def _serve(self, request: Request) -> None:
        try:
            if not (handler := self._handlers.get(request.method)):
                raise errors.Incompatible(f"a process of another release does not know {request.method}")
            arguments = _arguments_decoder(getattr(handler, "__func__", handler)).decode(request.arguments)
            outcome = handler(self, *arguments)
        except Exception as error:
            self._fail(request, error)
            return
        if not (inspect.iscoroutine(outcome) or isinstance(outcome, AbstractAsyncContextManager)):
            self._answer(request, outcome)
            return
        task = self._serving[request.id] = self._background.start(self._finish(request, outcome))
        task.add_done_callback(lambda _: self._serving.pop(request.id, None))
        if inspect.iscoroutine(outcome):
            task.add_done_callback(lambda _: outcome.close())  # In case it never started.

    async def _finish(self, request: Request, outcome: Any) -> None:
        try:
            if inspect.iscoroutine(outcome):
                self._answer(request, await outcome)
                return
            async with outcome as value:
                self._answer(request, value)
                await asyncio.Future()
        except Exception as error:
            self._fail(request, error)

    def _answer(self, request: Request, result: object, fault: Fault | None = None) -> None:
        if request.id:
            self.link.send(Reply(request.id, msgspec.Raw(msgspec.msgpack.encode(result)), fault))

    def _fail(self, request: Request, error: Exception) -> None:
        if not (known := as_user_error(error)):
            log.error("a call failed", exc_info=error, extra={"operation": request.method})
            known = errors.Error(f"the server failed ({type(error).__name__}); its log has the details")
        self._answer(request, None, Fault(type(known).__name__, str(known)))


@functools.cache
def _arguments_decoder(function: Callable[..., Any]) -> msgspec.msgpack.Decoder[Any]:
    hints = get_type_hints(function)
    _caller, *names = (name for name in inspect.signature(function).parameters if name != "self")
    return msgspec.msgpack.Decoder(tuple[tuple(hints[name] for name in names)])  # type: ignore[misc]
