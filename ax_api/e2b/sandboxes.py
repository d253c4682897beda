"""The routes of a sandbox's life: create, connect, pause, fork, change and kill."""

from __future__ import annotations

import asyncio
import math
import os
import time
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ax_api.e2b import bodies, directory, records, snapshots, sources, views
from ax_api.e2b.directory import Sandbox, directory_of
from ax_api.e2b.network import Network, egress_rules
from ax_api.e2b.records import Record
from ax_api.e2b.web import Failure, client_of, parse_query, reply, rfc3339, state_of, unsupported
from substrate import ActorInfo, errors
from substrate.model import specs
from substrate.model.units import parse_cpu, parse_size

IDEMPOTENCY_LABEL = "e2b.dev/idempotency-key"
METRICS_SLACK_SECONDS = 5  # E2B's samples are this far apart, and `end` is in whole seconds.

_creating: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()


async def create(request: Request) -> Response:
    client, asked = client_of(request), await bodies.read(request, bodies.Create)
    if not (key := request.headers.get("idempotency-key")):
        return await _create(request, asked, {})
    labels = {IDEMPOTENCY_LABEL: records.short_digest(key, 32)}
    async with _creating.setdefault((client.atespace, key), asyncio.Lock()):
        async for info in directory.scan(client, labels):
            if record := records.record_of(info):
                return reply(views.connection(request, info.name, record), 201)
        return await _create(request, asked, labels)


async def _create(request: Request, asked: bodies.Create, labels: dict[str, str]) -> Response:
    client = client_of(request)
    source = await sources.find(client, asked.template_id)
    options = _options(source, asked)
    record = Record(
        *(source.id, source.alias, source.user, source.cwd),
        env=source.env | (asked.env_vars or {}),
        metadata=asked.metadata or {},
        cpu_count=math.ceil(parse_cpu(options["cpu"])) if options.get("cpu") else os.cpu_count() or 1,
        memory=parse_size(options.get("memory") or specs.DEFAULT_MEMORY_LIMIT),
        timeout=asked.timeout,
        auto_pause=asked.auto_pause,
        auto_resume=bool(asked.auto_resume and asked.auto_resume.enabled),
        paused_retention=asked.paused_retention_seconds,
        internet=asked.internet,
        network=asked.network,
    )
    _check_retention(record, record.paused_retention)
    specs.check_process([], record.env, "")
    id = records.new_id(client.atespace)
    labels |= {records.RECORD: records.LABEL_VALUE, records.ATESPACE_LABEL: records.atespace_digest(id)}
    annotations = record.annotation() | directory_of(request).key_annotations(client, {})
    annotations[snapshots.RECORD] = ""  # It would inherit its snapshot's.
    options |= {"labels": labels, "annotations": annotations, "on_expiry": record.on_expiry}
    try:
        actor = await client.create(id, ttl=record.timeout, **options)
    except errors.QuotaExceeded as error:
        if (quota := await client.quota()) and quota.limits.actors:  # On these words, Harbor waits for room.
            raise Failure(429, f"the maximum number of concurrent sandboxes is reached: {error}") from None
        raise
    try:
        await Sandbox(actor, record).resume(record.timeout)  # Its time counts from when it runs.
    except errors.Error:
        with suppress(errors.Error):
            await actor.delete()
        raise
    return reply(views.connection(request, id, record), 201)


def _options(source: sources.Source, asked: bodies.Create) -> dict[str, Any]:
    options = dict(source.options)
    network = asked.network or Network()
    if "egress" not in options or asked.internet is not None or network.allow_out or network.deny_out:
        options["egress"] = egress_rules(network, asked.internet)
    if asked.cpu_count:
        options["cpu"] = asked.cpu_count
    if asked.memory_mb:
        options["memory"] = asked.memory_mb << 20
    return options


async def get(request: Request) -> Response:
    sandbox, info = await _find(request)
    await _keep_key(request, sandbox, info)
    return reply(views.detail(request, info, sandbox.record))


async def connect(request: Request) -> Response:
    asked = await bodies.read(request, bodies.Connect)
    sandbox, info = await _find(request)
    await _keep_key(request, sandbox, info)
    if info.explicitly_suspended:
        await sandbox.resume(asked.timeout or sandbox.record.timeout)
    elif info.expires_at and info.expires_at < time.time() + asked.timeout:
        await sandbox.set_timeout(asked.timeout)
        if info.expires_at <= time.time():  # It is being paused.
            await sandbox.actor.resume()
    return reply(
        views.connection(request, info.name, sandbox.record), 201 if info.explicitly_suspended else 200
    )


async def kill(request: Request) -> Response:
    sandbox, _ = await _find(request)
    await sandbox.actor.delete()
    return reply(status=204)


async def set_timeout(request: Request) -> Response:
    asked = await bodies.read(request, bodies.SetTimeout)
    sandbox, info = await _find(request)
    if info.explicitly_suspended:
        raise Failure(
            404, f"The sandbox {info.name} is paused: connect to it, with the time-out that you want"
        )
    await sandbox.set_timeout(asked.timeout)
    return reply(status=204)


async def pause(request: Request) -> Response:
    await bodies.read(request, bodies.Pause)
    sandbox, info = await _find(request)
    if info.explicitly_suspended:
        raise Failure(409, f"The sandbox {info.name} is already paused")
    await sandbox.actor.set_ttl(None)  # First, so that it cannot expire while it is stored.
    try:
        await sandbox.actor.suspend()
    except errors.Error:
        if info.expires_at:
            await sandbox.set_timeout(info.expires_at - time.time())
        raise
    if sandbox.record.paused_retention:
        await sandbox.actor.set_ttl(sandbox.record.paused_retention)
    return reply(status=204)


async def set_retention(request: Request) -> Response:
    seconds = (await bodies.read(request, bodies.Retention)).paused_retention_seconds
    sandbox, info = await _find(request)
    _check_retention(sandbox.record, seconds)
    await sandbox.actor.annotate(sandbox.record.annotation(paused_retention=seconds))
    if info.explicitly_suspended:
        await sandbox.actor.set_ttl(seconds)
    return reply(status=204)


async def fork(request: Request) -> Response:
    client, asked = client_of(request), await bodies.read(request, bodies.Fork)
    sandbox, info = await _find(request)
    record, timeout = sandbox.record, asked.timeout or bodies.DEFAULT_TIMEOUT
    children = await sandbox.actor.fork(
        [records.new_id(client.atespace) for _ in range(asked.count)],
        labels={IDEMPOTENCY_LABEL: ""} if IDEMPOTENCY_LABEL in info.labels else {},
        annotations=record.annotation(timeout=timeout)
        | directory_of(request).key_annotations(client, info.annotations),
        ttl=timeout,
        on_expiry=record.on_expiry,
    )
    return reply([{"sandbox": views.connection(request, child.name, record)} for child in children], 201)


async def set_network(request: Request) -> Response:
    asked = await bodies.read(request, bodies.NetworkUpdate)
    sandbox, _ = await _find(request)
    network = msgspec.structs.replace(
        sandbox.record.network or Network(), allow_out=asked.allow_out, deny_out=asked.deny_out
    )
    await sandbox.actor.set_egress(egress_rules(network, asked.internet))
    await sandbox.actor.annotate(sandbox.record.annotation(network=network, internet=asked.internet))
    return reply(status=204)


class Period(msgspec.Struct):
    start: int = 0
    end: int | None = None


async def metrics(request: Request) -> Response:
    """One sample, taken now. Sampling all the time would keep idle sandboxes from being frozen."""
    period, now = parse_query(request, Period), time.time()
    sandbox, info = await _find(request)
    if period.end is not None and period.end < now - METRICS_SLACK_SECONDS:
        raise unsupported("metrics of the past: leave out `end` to get the present ones")
    if info.explicitly_suspended or period.start > now:
        return reply([])
    usage, record = await sandbox.actor.unless_suspended().usage(), sandbox.record
    sample = {
        "timestamp": rfc3339(now),
        "timestampUnix": int(now),
        "cpuCount": record.cpu_count,
        "cpuUsedPct": min(100.0, round(100 * info.cpu / record.cpu_count, 2)),
        "memUsed": usage.memory_used,
        "memTotal": record.memory,
        "memCache": usage.memory_cached,
        "diskUsed": usage.disk_used,
        "diskTotal": state_of(request).disk_limit,
    }
    return reply([sample])


def _check_retention(record: Record, seconds: int | None) -> None:
    if seconds and record.auto_pause:
        raise unsupported("a paused retention for a sandbox that pauses at its time-out")


async def _find(request: Request) -> tuple[Sandbox, ActorInfo]:
    return await directory.find(client_of(request), request.path_params["id"])


async def _keep_key(request: Request, sandbox: Sandbox, info: ActorInfo) -> None:
    if changes := directory_of(request).key_annotations(client_of(request), info.annotations):
        await sandbox.actor.annotate(changes)


routes = [
    Route("/sandboxes", create, methods=["POST"]),
    Route("/v2/sandboxes", create, methods=["POST"]),
    Route("/sandboxes/{id}", get, methods=["GET"]),
    Route("/sandboxes/{id}", kill, methods=["DELETE"]),
    Route("/sandboxes/{id}/connect", connect, methods=["POST"]),
    Route("/v2/sandboxes/{id}/connect", connect, methods=["POST"]),
    Route("/sandboxes/{id}/timeout", set_timeout, methods=["POST"]),
    Route("/sandboxes/{id}/pause", pause, methods=["POST"]),
    Route("/sandboxes/{id}/paused-retention", set_retention, methods=["PUT"]),
    Route("/sandboxes/{id}/fork", fork, methods=["POST"]),
    Route("/sandboxes/{id}/network", set_network, methods=["PUT"]),
    Route("/sandboxes/{id}/metrics", metrics, methods=["GET"]),
]
