"""The methods for templates and secrets."""

from __future__ import annotations

import asyncio

from substrate.names import check_name
from substrate.proto import control_pb2 as pb
from substrate.server.control.base import Calls, Context


class ResourceCalls(Calls):
    async def CreateTemplate(self, request: pb.Template, context: Context) -> pb.Template:
        request.atespace = await self.allowed_atespace(context, request.atespace)
        self.core.guard.caller_of(context).vet(request.spec)
        return await asyncio.shield(self.core.factory.create_template(request))

    async def GetTemplate(self, request: pb.Ref, context: Context) -> pb.Template:
        return await self.core.factory.get_template(*await self._allowed_name(context, request))

    async def ListTemplates(self, request: pb.ListRequest, context: Context) -> pb.TemplateList:
        templates = await self.core.factory.list_templates(
            await self.allowed_scope(context, request.atespace)
        )
        wanted = dict(request.labels).items()
        return pb.TemplateList(templates=[each for each in templates if wanted <= dict(each.labels).items()])

    async def DeleteTemplate(self, request: pb.Ref, context: Context) -> pb.Empty:
        await asyncio.shield(self.core.factory.delete_template(*await self._allowed_name(context, request)))
        return pb.Empty()

    async def PutSecret(self, request: pb.Secret, context: Context) -> pb.SecretInfo:
        atespace, name = await self._allowed_name(context, request)
        return await self.core.secrets.put(atespace, name, request.data, replace=request.replace)

    async def GetSecret(self, request: pb.Ref, context: Context) -> pb.SecretInfo:
        return await self.core.secrets.info(*await self._allowed_name(context, request))

    async def ListSecrets(self, request: pb.ListRequest, context: Context) -> pb.SecretList:
        return pb.SecretList(
            secrets=await self.core.secrets.list(await self.allowed_scope(context, request.atespace))
        )

    async def DeleteSecret(self, request: pb.Ref, context: Context) -> pb.Empty:
        await self.core.secrets.delete(*await self._allowed_name(context, request))
        return pb.Empty()

    async def _allowed_name(self, context: Context, request: pb.Ref | pb.Secret) -> tuple[str, str]:
        return await self.allowed_atespace(context, request.atespace), check_name(request.name)
