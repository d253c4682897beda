"""Reads what many Tasks need alike, once for all that ask at about the same time."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from ax_api.proto import ax_pb2 as ax
from ax_api.resources.control import Control, call, if_found
from ax_api.resources.records import R, Records
from substrate.model.image_names import is_internal
from substrate.proto import control_pb2 as pb
from substrate.system.singleflight import SingleFlight

T = TypeVar("T")


class Lookups:
    """Those who ask during one read share the next, so no answer is stale. None may change an answer."""

    def __init__(self, records: Records, control: Control) -> None:
        self._records = records
        self._control = control
        self._reads: SingleFlight[Any] = SingleFlight()

    async def resource(self, kind: type[R], atespace: str, name: str) -> R | None:
        record = await self._share(self._records.get, kind, atespace, name)
        return record.resource if record else None

    async def models(self, atespace: str) -> list[ax.Model]:
        return list(await self._share(self._read_models, atespace))

    async def secret(self, atespace: str, name: str) -> pb.SecretInfo | None:
        return await self._share(self._read_secret, atespace, name)

    async def quota(self, atespace: str) -> pb.Quota:
        return await self._share(self._read_quota, atespace)

    async def image(self, atespace: str, reference: str) -> pb.Image:
        # A pull can be slow, and the server lets a caller join one that has begun in any case.
        # A name in this cluster is read afresh, so that a Task gets the image that was just built.
        if is_internal(reference):
            return await self._share(self._resolve_image, atespace, reference)
        image: pb.Image = await self._reads.join(reference, partial(self._resolve_image, atespace, reference))
        return image

    async def close(self) -> None:
        await self._reads.close()

    async def _share(self, read: Callable[..., Coroutine[Any, Any, T]], *arguments: object) -> T:
        result: T = await self._reads.join_next((read, arguments), partial(read, *arguments))
        return result

    async def _read_models(self, atespace: str) -> list[ax.Model]:
        return await self._records.select(ax.Model, atespace, {})

    async def _read_secret(self, atespace: str, name: str) -> pb.SecretInfo | None:
        return await if_found(self._control.GetSecret(pb.Ref(atespace=atespace, name=name)))

    async def _read_quota(self, atespace: str) -> pb.Quota:
        found = await call(self._control.ListQuotas(pb.ListRequest(atespace=atespace)))
        return found.quotas[0] if found.quotas else pb.Quota()

    async def _resolve_image(self, atespace: str, reference: str) -> pb.Image:
        return await call(self._control.ResolveImage(pb.ImageRequest(reference=reference, atespace=atespace)))
