"""The methods for templates, secrets, tokens and repositories."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from substrate.control.actors.quotas import Quotas
from substrate.control.actors.templates import ActorFactory
from substrate.control.api.methods.base import Context, Methods
from substrate.control.auth.tenancy import WHOLE_CLUSTER
from substrate.errors import ConnectionLost, InvalidArgument
from substrate.model.names import check_atespace, check_name
from substrate.model.specs import check_seconds
from substrate.model.urls import Url
from substrate.proto import control_pb2 as pb
from substrate.proxy.outbound.dialer import Dialer
from substrate.proxy.outbound.repositories import login_header
from substrate.proxy.outbound.upstream import connected
from substrate.storage.secrets import Secrets

MAX_GIT_REPLY_BYTES = 1 << 20
_GIT_HEADERS = ((b"Git-Protocol", b"version=2"), (b"Content-Type", b"application/x-git-upload-pack-request"))


@dataclass
class ResourceMethods(Methods):
    factory: ActorFactory
    secrets: Secrets
    dialer: Dialer
    quotas: Quotas

    async def CreateTemplate(self, request: pb.Template, context: Context) -> pb.Template:
        request.atespace = self.allowed_atespace(context, request.atespace)
        self.guard.caller_of(context).vet(request.spec)
        return await self.quotas.counting(request.atespace, self.factory.create_template(request))

    async def SaveTemplate(self, request: pb.SaveTemplateRequest, context: Context) -> pb.Template:
        actor = await self.allowed_actor(context, request.actor)
        await self.quotas.require_storage(actor.atespace)
        return await self.quotas.counting(actor.atespace, self.factory.save_template(actor, request))

    async def GetTemplate(self, request: pb.Ref, context: Context) -> pb.Template:
        return await self.factory.get_template(*self._allowed_name(context, request))

    async def ListTemplates(self, request: pb.ListRequest, context: Context) -> pb.TemplateList:
        templates = await self.factory.list_templates(self.allowed_scope(context, request.atespace))
        wanted = dict(request.labels).items()
        return pb.TemplateList(templates=[each for each in templates if wanted <= dict(each.labels).items()])

    async def DeleteTemplate(self, request: pb.Ref, context: Context) -> pb.Empty:
        atespace, name = self._allowed_name(context, request)
        await self.quotas.counting(atespace, self.factory.delete_template(atespace, name))
        return pb.Empty()

    async def PutSecret(self, request: pb.Secret, context: Context) -> pb.SecretInfo:
        atespace, name = self._allowed_name(context, request)
        return await self.secrets.put(atespace, name, request.data, replace=request.replace)

    async def GetSecret(self, request: pb.Ref, context: Context) -> pb.SecretInfo:
        return await self.secrets.info(*self._allowed_name(context, request))

    async def ListSecrets(self, request: pb.ListRequest, context: Context) -> pb.SecretList:
        return pb.SecretList(secrets=await self.secrets.list(self.allowed_scope(context, request.atespace)))

    async def DeleteSecret(self, request: pb.Ref, context: Context) -> pb.Empty:
        await self.secrets.delete(*self._allowed_name(context, request))
        return pb.Empty()

    async def CreateToken(self, request: pb.Token, context: Context) -> pb.Token:
        self.require_administrator(context)
        if request.expires_at:
            raise InvalidArgument("the server sets a token's expires_at: give its ttl")
        ttl = check_seconds(request.ttl, "ttl")
        return await asyncio.shield(self.guard.tokens.create(*_token_name(request), request.images, ttl))

    async def ListTokens(self, request: pb.ListRequest, context: Context) -> pb.TokenList:
        self.require_administrator(context)
        scope = self.allowed_scope(context, request.atespace)
        return pb.TokenList(tokens=await self.guard.tokens.list(scope))

    async def RevokeToken(self, request: pb.Ref, context: Context) -> pb.Empty:
        self.require_administrator(context)
        await asyncio.shield(self.guard.tokens.revoke(*_token_name(request)))
        return pb.Empty()

    async def ReadRepository(self, request: pb.RepositoryRequest, context: Context) -> pb.Chunk:
        atespace, route = self.allowed_atespace(context, request.atespace), request.repository
        url, headers, body = Url.parse(route.url), list(_GIT_HEADERS), bytearray()
        if route.secret.name:
            headers.append(login_header(route.url, await self.secrets.text(atespace, route.secret)))
        async with connected(url, self.dialer.open([url.rule], url.host, url.port, tls=url.tls)) as host:
            reply = await host.ask(b"POST", f"{url.path}/git-upload-pack", headers, request.command)
            if reply.status != 200:
                raise ConnectionLost(f"{url.authority} answered {reply.status}")
            while piece := await host.read():
                body += piece
                if len(body) > MAX_GIT_REPLY_BYTES:
                    raise ConnectionLost(f"the reply of {url.authority} is over the limit of 1 MiB")
        return pb.Chunk(data=bytes(body))

    def _allowed_name(self, context: Context, request: pb.Ref | pb.Secret) -> tuple[str, str]:
        return self.allowed_atespace(context, request.atespace), check_name(request.name)


def _token_name(request: pb.Token | pb.Ref) -> tuple[str, str]:
    atespace = request.atespace if request.atespace == WHOLE_CLUSTER else check_atespace(request.atespace)
    return atespace, check_name(request.name)
