"""Holds an open call's messages while its server is cut off, since its token may have been revoked."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Any

from substrate.control.api.write_override import WriteOverride
from substrate.control.auth.guard import Context

Behaviour = Callable[[Any, Context], Awaitable[Any]]
Wait = Callable[[], Awaitable[None]]


def holding(behaviour: Behaviour, wait_for_contact: Wait, *, streams_requests: bool) -> Behaviour:
    async def call(request: Any, context: Context) -> Any:
        async def write(message: object) -> None:
            await wait_for_contact()
            await context.write(message)

        held: Any = WriteOverride(context, write)
        reply = await behaviour(_requests(request, wait_for_contact) if streams_requests else request, held)
        await wait_for_contact()
        return reply

    return call


async def _requests(requests: AsyncIterable[Any], wait_for_contact: Wait) -> AsyncIterator[Any]:
    async for request in requests:
        await wait_for_contact()
        yield request
