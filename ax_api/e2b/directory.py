"""Finds the sandbox that a request is for: by id, by access token, by a URL's signature or by host.

All that it holds is a cache of the actors' records.
"""

from __future__ import annotations

import asyncio
import base64
import hashlib
import hmac
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from starlette.requests import HTTPConnection

from ax_api.e2b import records
from ax_api.e2b.clients import key_id_of
from ax_api.e2b.records import Record
from ax_api.e2b.web import State
from substrate import ActorInfo, aio
from substrate.errors import NotFound, Suspended, Unauthenticated

CACHED = 4096
# The id of each API key that has used a sandbox is kept with it, sealed, to check the URLs that it signs.
KEY_PREFIX, MAX_KEYS = "e2b.dev/key-", 16
LEAST_AUTO_RESUME_SECONDS = 300
ACCESS, TRAFFIC = "access", "traffic"  # What a token is sealed for.


@dataclass(frozen=True)
class Sandbox:
    actor: aio.Actor
    record: Record

    async def resume(self, timeout: float) -> None:
        """End a pause. The time-out is set last, so that a wake that fails cannot cost it its state."""
        await self.actor.resume()
        await self.set_timeout(timeout)

    async def set_timeout(self, timeout: float) -> None:
        await self.actor.set_ttl(max(timeout, 0.001), on_expiry=self.record.on_expiry)

    async def admit(self, info: ActorInfo) -> None:
        """Let traffic in, or raise Suspended."""
        if info.explicitly_suspended and not self.record.auto_resume:
            raise Suspended(self.actor.name)
        if info.explicitly_suspended:
            await self.resume(max(self.record.timeout, LEAST_AUTO_RESUME_SECONDS))


async def find(client: aio.Client, id: str) -> tuple[Sandbox, ActorInfo]:
    if not records.is_id_in(id, client.atespace):
        raise records.not_found(id)
    try:
        info = await (actor := await client.get(id)).info()
    except NotFound:
        raise records.not_found(id) from None
    if not (record := records.record_of(info)):
        raise records.not_found(id)
    return Sandbox(actor, record), info


async def scan(client: aio.Client, labels: Mapping[str, str], **scope: bool) -> AsyncIterator[ActorInfo]:
    token = None
    while token != "":
        page, token = await client.list_page(labels, token or "", **scope)
        for info in page:
            yield info


class Directory:
    def __init__(self, state: State) -> None:
        self._keys, self._clients = state.keys, state.clients
        self._by_token: OrderedDict[str, Sandbox] = OrderedDict()
        self._issued: OrderedDict[str, None] = OrderedDict()
        self._atespaces: dict[str, str] = {}  # By digest.
        self._stored: list[str] = []  # Every sandbox's access tokens, as of the last scan.
        self._scanning = asyncio.Lock()
        self._scanned_at = self._next_scan = 0.0

    def access_token(self, client: aio.Client, id: str) -> str:
        """It acts as the client's token, in that one sandbox, and does not reveal it."""
        _remember(self._issued, token := self._access_token(key_id_of(client), id), None)
        return token

    def traffic_token(self, client: aio.Client, id: str) -> str:
        """It opens that sandbox's ports, for as long as the client's token lasts."""
        return self._keys.seal(TRAFFIC, f"{key_id_of(client)}/{id}")

    async def as_holder(self, purpose: str, token: str, id: str) -> tuple[Sandbox, ActorInfo] | None:
        """The sandbox, with the rights of the key behind a token. None if that is not a token for it."""
        key_id, _, its_id = (self._keys.unseal(purpose, token) or "").partition("/")
        return await find(await self._clients.by_key_id(key_id), id) if its_id == id else None

    def key_annotations(self, client: aio.Client, present: Mapping[str, str]) -> dict[str, str]:
        """The changes that keep the id of the client's key with a sandbox."""
        sealed = self._keys.seal("key id", key_id_of(client))
        if (name := KEY_PREFIX + records.short_digest(sealed)) in present:
            return {}
        others = [key for key in present if key.startswith(KEY_PREFIX)]
        return dict.fromkeys(others[MAX_KEYS - 1 :], "") | {name: sealed}

    def id_of(self, token: str) -> str | None:
        """The sandbox that an access token is for."""
        return (self._keys.unseal(ACCESS, token) or "").partition("/")[2] or None

    async def by_token(self, token: str) -> Sandbox:
        """The sandbox of an access token, with a handle that never ends a pause by itself."""
        if not (sandbox := self._by_token.get(token)):
            if not (opened := self._keys.unseal(ACCESS, token)):
                raise Unauthenticated("the header X-Access-Token must hold the sandbox's envdAccessToken")
            key_id, _, id = opened.partition("/")
            found, _ = await find(await self._clients.by_key_id(key_id), id)
            sandbox = Sandbox(found.actor.unless_suspended(), found.record)
        _remember(self._by_token, token, sandbox)
        return sandbox

    async def by_id(self, id: str) -> tuple[Sandbox, ActorInfo]:
        """Any atespace's sandbox, with the administrator's rights."""
        if (digest := records.atespace_digest(id)) not in self._atespaces:
            labels = {records.ATESPACE_LABEL: digest}
            async for info in scan(await self._clients.administrator(), labels, all_atespaces=True):
                if records.is_id_in(id, info.atespace):
                    self._atespaces[digest] = info.atespace
                    break
            else:
                raise records.not_found(id)
        return await find(await self._clients.administrator(self._atespaces[digest]), id)

    async def signer(self, signature: str, before: str, after: str) -> str:
        """The access token with which `before + token + after` was signed. The URL names no sandbox."""

        def among(tokens: Iterable[str]) -> str | None:
            for token in tokens:
                digest = base64.b64encode(hashlib.sha256(f"{before}{token}{after}".encode()).digest())
                if hmac.compare_digest(b"v1_" + digest.rstrip(b"="), signature.encode()):
                    return token
            return None

        if not (token := among(reversed(self._issued)) or among(self._stored)):
            await self._scan_tokens()
            if not (token := among(self._stored)):
                raise Unauthenticated("the URL's signature is invalid, or its sandbox is gone")
        return token

    async def _scan_tokens(self) -> None:
        """Anyone can ask for a scan, so they are shared, and take a tenth of the time at most."""
        asked = time.monotonic()
        async with self._scanning:
            if self._scanned_at > asked:
                return
            await asyncio.sleep(self._next_scan - time.monotonic())
            began, labels = time.monotonic(), {records.RECORD: records.LABEL_VALUE}
            self._stored = [
                self._access_token(key_id, info.name)
                async for info in scan(await self._clients.administrator(), labels, all_atespaces=True)
                for name, sealed in info.annotations.items()
                if name.startswith(KEY_PREFIX) and (key_id := self._keys.unseal("key id", sealed))
            ]
            self._scanned_at, self._next_scan = began, began + 10 * (time.monotonic() - began)

    def _access_token(self, key_id: str, id: str) -> str:
        return self._keys.seal(ACCESS, f"{key_id}/{id}")


def directory_of(request: HTTPConnection) -> Directory:
    return cast(Directory, request.state.directory)


def _remember(cache: OrderedDict[str, Any], key: str, value: object) -> None:
    cache[key] = value
    cache.move_to_end(key)
    if len(cache) > CACHED:
        cache.popitem(last=False)
