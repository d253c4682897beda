"""The metadata address: where an actor reads who it is, sets alarms, suspends, and reaches extensions."""

from __future__ import annotations

import asyncio
import json
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from scheduler import Actor, Scheduler, SchedulerError
from substrate.errors import Error, InvalidArgument, NotFound
from substrate.model.error_mapping import as_user_error
from substrate.net.session import Session, Stream
from substrate.proto.control_pb2 import ActorSpec
from substrate.proxy.guests import Guest, GuestHandlers
from substrate.proxy.http.messages import BodyTooLarge
from substrate.proxy.http.serve import HttpRequest, HttpResponse, serve_http
from substrate.proxy.outbound.waits import KeptWait, Waits

PREFIX = "/metadata/v1alpha1/actor"
HANG_UP_SECONDS = 2
MAX_OWN_BODY, MAX_BODY = 4096, 256 << 10  # The second is for extensions.
IDENTITY_FIELDS = ("id", "atespace", "name", "labels", "incarnation", "generation", "rollbacks", "alarms")


class Alarm(msgspec.Struct, forbid_unknown_fields=True):
    at: float | None = None
    after: float | None = None


def alarm_time(body: bytes, now: float) -> float:
    try:
        alarm = msgspec.json.decode(body, type=Alarm)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidArgument(f'send {{"at": UNIX_SECONDS}} or {{"after": SECONDS}}: {error}') from None
    times = [at for at in (alarm.at, None if alarm.after is None else now + alarm.after) if at is not None]
    if len(times) != 1 or not math.isfinite(times[0]):
        raise InvalidArgument('send either {"at": UNIX_SECONDS} or {"after": SECONDS}')
    return times[0]


class _Recorder:
    """A guest's stream that remembers the request being answered, for the next server to read again."""

    def __init__(self, stream: Stream, unread: bytes) -> None:
        self.received, self._unread = bytearray(), unread
        self.write_eof, self.reset = stream.write_eof, stream.reset
        self._stream = stream

    async def read(self) -> bytes:
        data, self._unread = self._unread or await self._stream.read(), b""
        self.received += data
        return data

    async def write(self, data: bytes) -> None:
        if not self._stream.flow.ended:  # Otherwise an earlier server has sent this same reply.
            await self._stream.write(data)


class Metadata:
    def __init__(self, scheduler: Scheduler, handlers: GuestHandlers, waits: Waits) -> None:
        self._scheduler, self._handlers, self._waits = scheduler, handlers, waits
        waits.resumers["metadata"] = self._serve

    async def serve(self, session: Session, stream: Stream, request: dict[str, Any]) -> None:
        await self._serve(session, stream, KeptWait({"op": "metadata"}))

    async def _serve(self, session: Session, stream: Stream, kept: KeptWait) -> None:
        suspending: list[Actor] = []
        recorder, on_close = _Recorder(stream, kept.received), list[Callable[[bool], Awaitable[None]]]()

        async def answer(request: HttpRequest) -> HttpResponse:
            kept.received, recorder.received = bytes(recorder.received), bytearray()
            try:
                actor = await self._scheduler.get_by_id(session.actor)
                if not request.path.startswith(PREFIX):
                    guest = Guest(actor, partial(self._waits.wait, actor.id, stream, kept), on_close)
                    for handler in await self._handlers.all():
                        if response := await handler.answer(guest, request):
                            return response
                if len(request.body) > MAX_OWN_BODY:
                    raise BodyTooLarge(f"the request's body is over the limit of {MAX_OWN_BODY} bytes")
                if (request.method, request.path) != ("POST", f"{PREFIX}/suspend"):
                    return await self._answer(actor, request)
                if request.body.strip() not in (b"", b"{}"):
                    await self._scheduler.set_alarm(actor.id, at := alarm_time(request.body, time.time()))
                    actor = replace(actor, alarms=(*actor.alarms, at))
                suspending.append(actor)
                return HttpResponse(body=b"ok\n", headers={"connection": "close"})
            except SchedulerError as error:
                raise as_user_error(error) or error from None

        is_read = False
        try:
            await serve_http(recorder, answer, MAX_BODY)
            with self._waits.keeping(session.actor, stream, kept):
                while on_close and await stream.read():
                    pass
            is_read = stream.flow.error is None
        finally:
            for callback in on_close:
                await callback(is_read)
        if suspending:
            await self._suspend(suspending[0], stream)

    async def _suspend(self, actor: Actor, stream: Stream) -> None:
        # A reply that had not been delivered would wake the actor at once.
        with suppress(Error, TimeoutError):
            async with asyncio.timeout(HANG_UP_SECONDS):
                while await stream.read():
                    pass
        stream.reset("")
        if (await self._scheduler.get_by_id(actor.id)).incarnation != actor.incarnation:
            return
        await self._scheduler.suspend(actor.id, explicit=False)
        if any(at <= time.time() for at in actor.alarms):  # It went off while the actor was still awake.
            self._scheduler.wake_for_data(actor.id)

    async def _answer(self, actor: Actor, request: HttpRequest) -> HttpResponse:
        match "GET" if request.method == "HEAD" else request.method, request.path.removeprefix(PREFIX):
            case "GET", "/healthz" | "/readyz":
                return HttpResponse(body=b"ok\n")
            case "GET", "":
                identity = json.dumps({field: getattr(actor, field) for field in IDENTITY_FIELDS})
                return HttpResponse(body=identity.encode() + b"\n", content_type="application/json")
            case "POST", "/alarms":
                await self._scheduler.set_alarm(actor.id, alarm_time(request.body, time.time()))
                return HttpResponse(body=b"ok\n")
            case "DELETE", "/alarms":
                await self._scheduler.set_alarm(actor.id, None)
                return HttpResponse(body=b"ok\n")
        document = ActorSpec.FromString(actor.spec).access.documents.get(request.path)
        if request.method not in ("GET", "HEAD") or document is None:
            raise NotFound(f"the metadata address has no {request.method} {request.path[:200]}")
        return HttpResponse(body=document.content, content_type=document.content_type)
