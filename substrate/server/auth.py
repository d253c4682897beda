"""Who a token stands for, and what they may touch."""

from __future__ import annotations

import hmac
from dataclasses import dataclass
from typing import Any

import grpc

from substrate.errors import Unauthenticated


@dataclass(frozen=True)
class Caller:
    name: str


ADMINISTRATOR = Caller("admin")


class Guard:
    def __init__(self, administrators_token: str) -> None:
        self._administrators_token = administrators_token.encode()

    async def authorize(self, token: str, atespace: str) -> Caller:
        """`atespace` is "*" for what concerns the whole cluster."""
        if not token:
            raise Unauthenticated(
                "a token is needed: set AX_TOKEN to the content of the file `token` in the cluster's AX_HOME"
            )
        if not hmac.compare_digest(token.encode(errors="replace"), self._administrators_token):
            raise Unauthenticated("the token is not valid for this cluster")
        return ADMINISTRATOR

    async def authorize_call(self, context: grpc.aio.ServicerContext[Any, Any], atespace: str) -> Caller:
        header = next(
            (value for key, value in context.invocation_metadata() or () if key == "authorization"), ""
        )
        scheme, _, token = str(header).partition(" ")
        return await self.authorize(token.strip() if scheme.lower() == "bearer" else "", atespace)
