"""How an extension answers sandboxes: metadata requests, and connections that need approval."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from scheduler import Actor
from substrate.proxy.http.serve import HttpRequest, HttpResponse

T = TypeVar("T")

NO_TASK = "it needs approval, which only a Task's own sandbox can ask for"


class Wait(Protocol):
    async def __call__(self, work: Coroutine[Any, Any, T], /) -> T:
        """Await something slow, for which the actor is idle. Raises ConnectionLost if the program gives up.

        If the server stops meanwhile, the next one is given the same request again.
        """


@dataclass
class Guest:
    """One connection that a program in a sandbox made."""

    actor: Actor
    wait: Wait
    # Each is called when the connection ends, with whether the program read the reply and closed it.
    on_close: list[Callable[[bool], Awaitable[None]]] = field(default_factory=list)


class GuestHandler(Protocol):
    async def answer(self, guest: Guest, request: HttpRequest) -> HttpResponse | None:
        """Answer a request to the metadata address. None if the path is not this handler's."""

    async def approve_connection(self, guest: Guest, host: str) -> str | None:
        """Returns None once a person has approved the host for this actor, or else why it is refused."""


class GuestHandlers:
    """The extensions' handlers. Actors may wake before extensions are loaded, so `all` waits for that."""

    def __init__(self) -> None:
        self._handlers: list[GuestHandler] = []
        self.loaded = asyncio.Event()

    def add(self, handler: GuestHandler) -> None:
        self._handlers.append(handler)

    async def all(self) -> list[GuestHandler]:
        await self.loaded.wait()
        return self._handlers

    async def approve_connection(self, guest: Guest, host: str) -> str | None:
        """None if any handler approves, or else the last one's refusal."""
        refusal: str | None = NO_TASK
        for handler in await self.all():
            if (refusal := await handler.approve_connection(guest, host)) is None:
                break
        return refusal
