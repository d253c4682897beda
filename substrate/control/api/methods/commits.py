"""The method that turns a sandbox's changes to its root into a layer of a new image."""

from __future__ import annotations

import asyncio
import posixpath
from dataclasses import dataclass
from typing import IO

from substrate.control.actors.quotas import Quotas
from substrate.control.api.methods.base import Context, Methods
from substrate.control.api.methods.images import show_image
from substrate.control.streams.processes import read_output, start_request
from substrate.control.workers.boot import TRUST_FILE
from substrate.errors import ImageError, InvalidArgument
from substrate.guest.paths import EXPORT_CHANGES
from substrate.images import ImageCache
from substrate.images.cache import failing_as
from substrate.images.limits import Limits
from substrate.net.session import Stream
from substrate.proto import control_pb2 as pb
from substrate.storage.image_catalog import ImageCatalog

WRITTEN_AT_BOOT = ("/etc/resolv.conf", TRUST_FILE)
# The image's values of these would apply to our own program.
CLEARED_VARIABLES = dict.fromkeys(("BASH_ENV", "LD_PRELOAD", "LD_LIBRARY_PATH"), "")
BUFFER_BYTES, COMPLAINT_BYTES = 4 << 20, 1000


@dataclass
class CommitMethods(Methods):
    catalog: ImageCatalog
    quotas: Quotas

    async def CommitActor(self, request: pb.CommitRequest, context: Context) -> pb.Image:
        actor = await self.allowed_actor(context, request.actor)
        if not (spec := pb.ActorSpec.FromString(actor.spec)).for_image:
            raise InvalidArgument(f"actor {actor} was not created with for_image, so it cannot be committed")
        await self.quotas.require_storage(actor.atespace)
        command = [EXPORT_CHANGES, *WRITTEN_AT_BOOT, *map(_absolute, request.exclude)]
        export = pb.StartProcessRequest(command=command, cwd="/", user="0:0", env=CLEARED_VARIABLES)
        start, cache = start_request("exec", export), ImageCache()
        with cache.scratch() as scratch:
            with (scratch / "layer").open("wb") as file:
                async with self.stream_into(context, actor, request.actor, start, pin=True) as stream:
                    await _receive(stream, file, cache.limits)
            layer = await self.catalog.images.put_layer(scratch / "layer")
        image = await self.catalog.derive(actor.atespace, spec.image_digest, [layer])
        await self.quotas.recount(actor.atespace)
        return show_image(image)


async def _receive(stream: Stream, file: IO[bytes], limits: Limits) -> None:
    pending, size, complaint = bytearray(), 0, b""
    async for output in read_output(stream, until_exit=True):
        pending += output.stdout
        complaint = (complaint + output.stderr)[-COMPLAINT_BYTES:]
        if output.exit.code:
            cause = complaint.decode(errors="replace").strip() or f"exit code {output.exit.code}"
            raise ImageError(f"cannot read the sandbox's changes: {cause}")
        if len(pending) >= BUFFER_BYTES or output.HasField("exit"):
            with failing_as("cannot store the sandbox's changes"):
                limits.check(size := size + len(pending))
                await asyncio.to_thread(file.write, pending)
            pending = bytearray()


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise InvalidArgument(f"the excluded path {path[:200]!r} must be absolute")
    return posixpath.normpath("/" + path.lstrip("/"))
