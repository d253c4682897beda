"""Sandboxes as E2B's API shows them."""

from __future__ import annotations

import time
from typing import Any

from starlette.requests import Request

from ax_api.e2b.directory import directory_of
from ax_api.e2b.records import ENVD_VERSION, Record
from ax_api.e2b.web import client_of, rfc3339, state_of
from substrate import ActorInfo
from substrate.model.settings import is_loopback

CLIENT_ID = "ax"


def summary(id: str, record: Record) -> dict[str, Any]:
    return {
        "sandboxID": id,
        "templateID": record.template,
        "clientID": CLIENT_ID,
        "envdVersion": ENVD_VERSION,
        "cpuCount": record.cpu_count,
        "memoryMB": record.memory >> 20,
    } | ({"alias": record.alias} if record.alias else {})


def connection(request: Request, id: str, record: Record) -> dict[str, Any]:
    """What a client needs to reach the sandbox."""
    directory, url = directory_of(request), request.url
    is_private = record.network and record.network.allow_public_traffic is False
    return summary(id, record) | {
        # An address has no subdomains, and browsers and curl send every *.localhost to loopback.
        "domain": f"localhost:{url.port}" if url.port and is_loopback(url.hostname or "") else url.netloc,
        "envdAccessToken": directory.access_token(client_of(request), id),
        "trafficAccessToken": directory.traffic_token(client_of(request), id) if is_private else None,
    }


def listed(request: Request, info: ActorInfo, record: Record) -> dict[str, Any]:
    paused = info.explicitly_suspended
    return summary(info.name, record) | {
        "state": state(info),
        "startedAt": rfc3339(info.created_at),
        "endAt": rfc3339(time.time() if paused else info.expires_at or time.time()),
        "diskSizeMB": state_of(request).disk_limit >> 20,
        "metadata": record.metadata,
        "pausedRetentionSeconds": record.paused_retention,
        "expiresAt": rfc3339(info.expires_at) if paused and info.expires_at else None,
    }


def detail(request: Request, info: ActorInfo, record: Record) -> dict[str, Any]:
    shown = listed(request, info, record) | connection(request, info.name, record)
    shown["allowInternetAccess"] = record.internet
    shown["lifecycle"] = {
        "autoResume": record.auto_resume,
        "onTimeout": "pause" if record.auto_pause else "kill",
    }
    return shown | ({"network": record.network} if record.network else {})


def state(info: ActorInfo) -> str:
    """A sandbox that the scheduler has parked is still running, since any call wakes it."""
    return "paused" if info.explicitly_suspended else "running"
