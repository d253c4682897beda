"""Files and folders into and out of a sandbox."""

from __future__ import annotations

import stat
import warnings
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from contextlib import aclosing
from pathlib import Path, PurePosixPath

from substrate.client import archive, arguments
from substrate.client.arguments import Text
from substrate.client.link import Link, sending
from substrate.errors import InvalidArgument
from substrate.guest.archive import pack
from substrate.proto import control_pb2 as pb


async def read(
    link: Link, path: Text, *, packed: bool = False, user: str | None = None
) -> AsyncGenerator[bytes, None]:
    request = pb.FileRequest(actor=link.ref, path=_remote(path), archive=packed, user=_user(user))
    async with aclosing(link.stream("ReadFile", request)) as chunks:
        async for chunk in chunks:
            yield chunk.data


async def write(
    link: Link,
    path: Text,
    chunks: Iterator[bytes],
    *,
    mode: int = 0,
    packed: bool = False,
    user: str | None = None,
) -> None:
    file = pb.FileRequest(actor=link.ref, path=_remote(path), archive=packed, mode=mode, user=_user(user))

    def messages() -> Iterator[pb.WriteFileRequest]:
        message = pb.WriteFileRequest(file=file, data=next(chunks, b""))
        for chunk in chunks:
            yield message
            message = pb.WriteFileRequest(data=chunk)
        message.last = True
        yield message

    with sending(messages()) as requests:
        await link.call("WriteFile", requests)


async def write_async(
    link: Link, path: Text, data: AsyncIterable[bytes], mode: int, user: str | None
) -> None:
    """Like `write`, for data that an asyncio program is still receiving."""
    import asyncio  # Late: the blocking client never needs it.

    pieces, loop = aiter(data), asyncio.get_running_loop()
    fetching: asyncio.Task[object] | None = None
    abandoned = False

    async def fetch() -> bytes:
        nonlocal fetching
        fetching, gathered, size = asyncio.current_task(), list[bytes](), 0
        while size < arguments.CHUNK_BYTES and not abandoned:
            if (piece := await anext(pieces, None)) is None:
                return b"".join(gathered)
            gathered.append(piece)
            size += len(piece)
        if abandoned:
            raise asyncio.CancelledError
        return b"".join(gathered)

    def chunks(chunk: bytes) -> Iterator[bytes]:
        """Runs in gRPC's thread."""
        while chunk:
            yield from [chunk] if len(chunk) < 4 * arguments.CHUNK_BYTES else arguments.chunks(chunk, "data")
            chunk = asyncio.run_coroutine_threadsafe(fetch(), loop).result()

    if len(first := await fetch()) < arguments.CHUNK_BYTES:  # That is all, so it needs no thread.
        file = pb.FileRequest(actor=link.ref, path=_remote(path), mode=mode, user=_user(user))
        await link.call("WriteFile", [pb.WriteFileRequest(file=file, data=first, last=True)])
        return
    fetching = None
    try:
        await write(link, path, chunks(first), mode=mode, user=user)
    finally:
        abandoned = True
        if fetching and fetching.cancel():
            await asyncio.wait([fetching])


async def upload(link: Link, local: Text, remote: Text) -> None:
    source, target = Path(local).expanduser(), _remote(remote)
    mode = source.stat().st_mode
    if stat.S_ISDIR(mode):
        await write(link, target, pack(str(source), "", special=False), packed=True)
        return
    with source.open("rb") as file:
        target += source.name if target.endswith("/") else ""
        await write(link, target, arguments.chunks(file, "the file"), mode=mode & 0o777)


async def download(link: Link, remote: Text, local: Text) -> None:
    name, destination = PurePosixPath(_remote(remote)).name, Path(local).expanduser()
    if str(local).endswith("/"):
        destination.mkdir(parents=True, exist_ok=True)
    async with aclosing(read(link, remote, packed=True)) as chunks:
        skipped = await link.transport.consume(chunks, lambda data: archive.unpack(data, destination, name))
    if skipped:
        warnings.warn(
            f"left out {len(skipped)} special files or links that lead outside {destination}: {skipped[:10]}",
            stacklevel=2,
        )


def path_request(link: Link, path: Text, user: str | None, destination: Text | None = None) -> pb.PathRequest:
    to = "" if destination is None else _remote(destination)
    return pb.PathRequest(actor=link.ref, path=_remote(path), user=_user(user), destination=to)


def _user(user: str | None) -> str:
    return "" if user is None else arguments.text(user, "user")


def _remote(path: Text) -> str:
    if not (text := arguments.text(path, "the path")):
        raise InvalidArgument("the path is empty")
    return text
