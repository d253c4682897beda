"""The metadata address: where an actor reads who it is, and asks to be woken."""

from __future__ import annotations

import json
import math
import time
from typing import Any

import msgspec

from scheduler import Actor, Scheduler, SchedulerError
from substrate.errors import InvalidArgument, NotFound
from substrate.failures import as_user_error
from substrate.proto.control_pb2 import ActorSpec
from substrate.router import HttpRequest, HttpResponse, serve_http
from substrate.server.streams.session import Session, Stream

PREFIX = "/metadata/v1alpha1/actor"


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


class Metadata:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    async def serve(self, session: Session, stream: Stream, request: dict[str, Any]) -> None:
        async def answer(request: HttpRequest) -> HttpResponse:
            try:
                return await self._answer(await self._scheduler.get_by_id(session.actor), request)
            except SchedulerError as error:
                raise as_user_error(error) or error from None

        await serve_http(stream, answer, max_body=4096)

    async def _answer(self, actor: Actor, request: HttpRequest) -> HttpResponse:
        match "GET" if request.method == "HEAD" else request.method, request.path.removeprefix(PREFIX):
            case "GET", "/healthz" | "/readyz":
                return HttpResponse(body=b"ok\n")
            case "GET", "":
                fields = (
                    "id",
                    "atespace",
                    "name",
                    "labels",
                    "incarnation",
                    "generation",
                    "rollbacks",
                    "alarms",
                )
                identity = json.dumps({field: getattr(actor, field) for field in fields})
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
