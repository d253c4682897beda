"""Authenticates callers by their tokens, and ends a token's open calls when it is revoked or expires."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from datetime import UTC, datetime
from typing import Any

import grpc
from redis.asyncio import Redis

from substrate.control.auth.tenancy import Caller
from substrate.control.auth.tokens import Tokens
from substrate.errors import NoCapacity, PermissionDenied, Unauthenticated
from substrate.model.token_hashes import digest_of, parse_stand_in

MAX_OPEN_CALLS = 4096  # For each limited token, in each process.

ADMINISTRATOR = Caller("admin", built_in=True)
CONTROLLER = Caller("controller", built_in=True)
ANONYMOUS = Caller("anonymous", built_in=True)

Context = grpc.aio.ServicerContext[Any, Any]


class Guard:
    def __init__(self, administrators_token: str, redis: Redis, *, no_auth: bool = False) -> None:
        self.tokens = Tokens(redis, self._end_calls)
        self.controllers_token = secrets.token_urlsafe(32)
        self.administrators_digest = digest_of(administrators_token)
        self._built_in = {
            self.administrators_digest: ADMINISTRATOR,
            digest_of(self.controllers_token): CONTROLLER,
        }
        self._no_auth = no_auth
        self._open: dict[Caller, set[asyncio.Timeout]] = {}
        # On a peer, it raises Unavailable if a token may have been revoked without our hearing of it.
        self.require_contact: Callable[[], None] = lambda: None
        # On a peer, open calls await it before they pass anything on.
        self.wait_for_contact: Callable[[], Awaitable[None]] | None = None

    def identify(self, token: str) -> Caller:
        if not token:
            raise Unauthenticated(
                "a token is needed: set AX_TOKEN to the content of the file `token` in the cluster's AX_HOME"
            )
        if (stand_in := parse_stand_in(token)) and digest_of(stand_in[0]) == self.administrators_digest:
            return self._identify(stand_in[1])
        return self._identify(digest_of(token))

    def _identify(self, digest: bytes) -> Caller:
        if caller := self._built_in.get(digest):
            return caller
        self.require_contact()
        if not (caller := self.tokens.find(digest)):
            raise Unauthenticated("the token is not valid for this cluster")
        if caller.expires_at and caller.expires_at <= time.time():
            raise _expired(caller.expires_at)
        return caller

    def caller_of(self, context: Context) -> Caller:
        metadata = context.invocation_metadata() or ()
        header = next((value for key, value in metadata if key == "authorization"), "")
        if self._no_auth and not header:  # Never for the router, which a browser's page could reach.
            return ANONYMOUS
        scheme, _, token = str(header).partition(" ")
        return self.identify(token.strip() if scheme.lower() == "bearer" else "")

    async def authorize_call(self, context: Context, atespace: str) -> Caller:
        """The caller, if its token covers `atespace`, which is "*" for the whole cluster."""
        caller = self.caller_of(context)
        caller.require_atespace(atespace)
        return caller

    def admit(self, token: str, atespace: str) -> AbstractAsyncContextManager[None]:
        caller = self.identify(token)
        caller.require_atespace(atespace)
        return self.until_revoked(caller)

    def admit_by_hash(self, start: bytes, atespace: str) -> AbstractAsyncContextManager[None]:
        for digest in (self.administrators_digest, *self.tokens.digests()):
            if digest.startswith(start):
                with suppress(PermissionDenied):  # Another atespace's may start alike.
                    (caller := self._identify(digest)).require_atespace(atespace)
                    return self.until_revoked(caller)
        raise Unauthenticated("the token that made this URL was revoked")

    def until_revoked(self, caller: Caller) -> AbstractAsyncContextManager[None]:
        """The token's revocation or expiry cancels the body, and raises Unauthenticated."""
        return nullcontext() if caller.built_in else self._revocable(caller)

    @asynccontextmanager
    async def _revocable(self, caller: Caller) -> AsyncIterator[None]:
        calls = self._open.setdefault(caller, set())
        if caller.is_limited and len(calls) >= MAX_OPEN_CALLS:
            raise NoCapacity(f"the token already has {MAX_OPEN_CALLS} calls open")
        scope = asyncio.timeout(caller.expires_at - time.time() if caller.expires_at else None)
        calls.add(scope)
        try:
            async with scope:
                yield
        except TimeoutError:
            if scope.expired() and caller.expires_at and scope.when():  # A revocation sets that to 0.
                raise _expired(caller.expires_at) from None
            if scope.expired():
                raise Unauthenticated("the token was revoked") from None
            raise
        finally:
            calls.discard(scope)

    def _end_calls(self, caller: Caller) -> None:
        for scope in self._open.pop(caller, ()):
            if not scope.expired():
                scope.reschedule(0)


def _expired(at: float) -> Unauthenticated:
    return Unauthenticated(f"the token expired at {datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC")
