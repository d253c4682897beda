"""The methods for quotas and token totals."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from substrate.control.actors.quotas import Quotas
from substrate.control.api.methods.base import Context, Methods
from substrate.errors import InvalidArgument
from substrate.model.names import check_atespace
from substrate.proto import control_pb2 as pb
from substrate.proxy.outbound.totals import Totals


@dataclass
class QuotaMethods(Methods):
    quotas: Quotas
    totals: Totals

    async def SetQuota(self, request: pb.Quota, context: Context) -> pb.Quota:
        self.require_administrator(context)
        return await asyncio.shield(self.quotas.change(check_atespace(request.atespace), request.limits))

    async def ListQuotas(self, request: pb.ListRequest, context: Context) -> pb.QuotaList:
        return pb.QuotaList(quotas=await self.quotas.list(self.allowed_scope(context, request.atespace)))

    async def ListUsage(self, request: pb.ListRequest, context: Context) -> pb.TokenTotalList:
        scope, token = self.allowed_scope(context, request.atespace), request.page_token or "0"
        if not (token.isascii() and token.isdigit() and len(token) < 20):
            raise InvalidArgument(f"{token[:80]!r} is not a page token")
        cursor, totals = await self.totals.page(scope, int(token))
        wanted = dict(request.labels).items()
        totals = [total for total in totals if wanted <= dict(total.labels).items()]
        return pb.TokenTotalList(totals=totals, next_page_token=str(cursor or ""))
