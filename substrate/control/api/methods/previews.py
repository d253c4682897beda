"""The method that makes preview URLs."""

from __future__ import annotations

import time
from dataclasses import dataclass

from substrate.control.actors.streams import connect_request
from substrate.control.api.methods.base import Context, Methods
from substrate.errors import InvalidArgument, SetupError
from substrate.model import previews, specs
from substrate.proto import control_pb2 as pb


@dataclass
class PreviewMethods(Methods):
    seals: previews.Seals
    base: str  # `SCHEME://DOMAIN[:PORT]`, or empty if the cluster has no domain for previews.

    async def CreateUrl(self, request: pb.UrlRequest, context: Context) -> pb.Url:
        actor = await self.allowed_actor(context, request.actor)
        port = connect_request(actor, request.port)["port"]
        previews.check_port(pb.ActorSpec.FromString(actor.spec), port)
        if (ttl := specs.check_seconds(request.ttl, "ttl") or previews.DEFAULT_TTL) > previews.MAX_TTL:
            raise InvalidArgument(f"a URL lasts at most {previews.MAX_TTL // 86400} days")
        if not self.base:
            raise SetupError(
                "the router serves other machines, so its URLs need a domain: start the cluster with "
                "--preview-domain DOMAIN, and point *.DOMAIN at the router"
            )
        scheme, _, domain = self.base.partition("://")
        caller, expires_at = self.guard.caller_of(context), time.time() + ttl
        seal = self.seals.make(actor.id, port, expires_at, caller.digest or self.guard.administrators_digest)
        expires_at = min(expires_at, caller.expires_at or expires_at)
        return pb.Url(url=f"{scheme}://{port}-{seal}.{domain}", expires_at=expires_at)
