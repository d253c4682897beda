"""Holds an open call's messages while its server is cut off, since its token may have been revoked."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Any

from substrate.control.auth.guard import Context

Behaviour = Callable[[Any, Context], Awaitable[Any]]
Wait = Callable[[], Awaitable[None]]


def holding(behaviour: Behaviour, wait_for_contact: Wait, *, streams_requests: bool) -> Behaviour:
    async def call(request: Any, context: Context) -> Any:
        held: Any = _HoldingContext(context, wait_for_contact)
        reply = await behaviour(_requests(request, wait_for_contact) if streams_requests else request, held)
        await wait_for_contact()
        return reply

    return call


async def _requests(requests: AsyncIterable[Any], wait_for_contact: Wait) -> AsyncIterator[Any]:
    async for request in requests:
        await wait_for_contact()
        yield request


class _HoldingContext:
    def __init__(self, context: Context, wait_for_contact: Wait) -> None:
        self._context, self._wait_for_contact = context, wait_for_contact

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    async def write(self, message: object) -> None:
        await self._wait_for_contact()
        await self._context.write(message)
