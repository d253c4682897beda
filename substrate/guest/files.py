"""Reads and writes single files for the host. Folders go through archive.py."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from io import BufferedRandom

from . import archive, frames, loop
from .channel import Request, Stream
from .children import Context
from .entries import locate
from .flow import Reset

COPY_STEP = 4 << 20


class Files:
    def __init__(self, context: Context) -> None:
        self._context = context

    async def read(self, stream: Stream, request: Request) -> None:
        _, path = locate(self._context, request["path"], request.get("user", ""))
        _require_plain_file(path)
        with open(path, "rb", buffering=0) as file:
            while data := file.read(frames.MAX_DATA):
                await stream.write(data)

    async def pack(self, stream: Stream, request: Request) -> None:
        """Send a plain file as an archive, which saves starting a program. Anything else gives no data."""
        if os.path.isfile(path := self._context.path(request["path"])):
            for chunk in archive.pack(path, os.path.basename(path)):
                await stream.write(chunk)

    async def write(self, stream: Stream, request: Request) -> None:
        context, path = locate(self._context, request["path"], user := request.get("user", ""))
        path = os.path.realpath(path)
        with suppress(FileNotFoundError):
            _require_plain_file(path)
        context.make_folder(os.path.dirname(path))
        staged = os.path.join(os.path.dirname(path), f".ax-upload-{os.urandom(8).hex()}")
        try:
            with open(staged, "x+b") as file:
                while data := await stream.read():
                    file.write(data)
                file.flush()
                if os.path.exists(path):
                    await _overwrite(path, file)
                    if user:
                        os.chown(path, context.uid, context.gid)
                else:
                    context.give(staged)
                    os.rename(staged, path)
        except OSError as error:
            error.filename = path
            raise
        finally:
            with suppress(FileNotFoundError):
                os.unlink(staged)
        if request["mode"]:
            os.chmod(path, request["mode"])


async def _overwrite(path: str, source: BufferedRandom) -> None:
    """Write in place: replacing a file that some process holds open would make suspends fail."""
    source.seek(0)
    with open(path, "r+b") as target:
        while data := source.read(COPY_STEP):
            target.write(data)
            with suppress(loop.Cancelled):  # Stopping now would leave half of each version.
                await loop.sleep(0)
        target.truncate()


def _require_plain_file(path: str) -> None:
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        raise Reset(f"{path} is a folder", "IsAFolder")
    if not stat.S_ISREG(mode):
        raise Reset(f"{path} is not a plain file", "InvalidArgument")
