"""Passes actors' events to listeners and watchers, and keeps each actor's latest ones in memory."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from scheduler import Actor, Event

log = logging.getLogger(__name__)

REMEMBERED_ACTORS = 4096
REMEMBERED_EVENTS = 16
MAX_UNREAD = 20_000
_FAILURES = ("wake-failed", "suspend-failed", "rolled-back")
_ROUTINE = ("frozen", "usage")


class PastEvent(NamedTuple):
    time: float
    kind: str
    detail: str


class Events:
    def __init__(self, on_event: Callable[[Event], None]) -> None:
        self._listeners = [on_event]  # And one for each watch.
        self._history: OrderedDict[str, deque[PastEvent]] = OrderedDict()

    def event(self, event: Event) -> None:
        if event.kind not in _ROUTINE:
            self._remember(event)
        level = logging.WARNING if event.kind in _FAILURES else logging.DEBUG
        if log.isEnabledFor(level):
            log.log(level, "%s", event.detail, extra={"actor": str(event.actor), "operation": event.kind})
        for listener in tuple(self._listeners):
            listener(event)

    def history(self, actor: Actor) -> list[PastEvent]:
        return list(self._history.get(actor.id, ()))

    @contextmanager
    def watching(self, wanted: Callable[[Actor], bool]) -> Iterator[asyncio.Queue[Event]]:
        """A queue of the wanted actors' events. Once it holds over MAX_UNREAD, it gets no more."""
        unread: asyncio.Queue[Event] = asyncio.Queue()

        def listen(event: Event) -> None:
            if wanted(event.actor) and unread.qsize() <= MAX_UNREAD:
                unread.put_nowait(event)

        self._listeners.append(listen)
        try:
            yield unread
        finally:
            self._listeners.remove(listen)

    def _remember(self, event: Event) -> None:
        history = self._history.pop(event.actor.id, None) or deque(maxlen=REMEMBERED_EVENTS)
        if event.kind != "deleted":
            detail = f"{event.detail} ({event.tier})" if event.tier else event.detail
            history.append(PastEvent(time.time(), event.kind, detail))
            self._history[event.actor.id] = history
        if len(self._history) > REMEMBERED_ACTORS:
            self._history.popitem(last=False)
