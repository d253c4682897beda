"""Changes in a sandbox's folder, as a stream or on request. A small program in the sandbox collects them."""

from __future__ import annotations

import json
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

from substrate.client.link import Link
from substrate.client.process import Process
from substrate.client.results import FileInfo
from substrate.errors import ConnectionLost, InvalidArgument
from substrate.proto import control_pb2 as pb

PROGRAM = ("/.ax/bin/python3", "-I", "-S", "-B", "/.ax/guest/watch.py")
ID_PREFIX = "watcher-"
MAX_LINE = 64 << 20


class Change(NamedTuple):
    kind: str  # create, write, chmod, rename (the old name; the new one is created) or remove
    path: str  # Relative to the watched folder.


class Watcher:
    """Collects a folder's changes until it is stopped. It lasts across suspends, and forks have a copy."""

    def __init__(self, link: Link, id: str) -> None:
        self.id = id
        self._process = Process(link, ID_PREFIX + id)

    async def changes(self) -> list[Change]:
        """The changes since the last call."""
        await self._process.write(b"\n")
        return await _first(self._process.consume())

    async def stop(self) -> None:
        await self._process.write(close=True)
        await self._process.wait()


async def start(link: Link, folder: FileInfo, recursive: bool) -> Watcher:
    watcher, request = Watcher(link, secrets.token_hex(12)), _request(link, folder, recursive, "poll")
    request.id, request.stdin = ID_PREFIX + watcher.id, True
    await _first(link.stream("LaunchProcess", request))
    return watcher


def stream(link: Link, folder: FileInfo, recursive: bool) -> AsyncGenerator[list[Change], None]:
    return _batches(link.stream("Exec", [pb.ExecInput(start=_request(link, folder, recursive, "stream"))]))


def _request(link: Link, folder: FileInfo, recursive: bool, mode: str) -> pb.StartProcessRequest:
    if folder.kind != "folder":
        raise InvalidArgument(f"{folder.path} is not a folder, so it cannot be watched")
    return pb.StartProcessRequest(
        actor=link.ref,
        command=[*PROGRAM, folder.path, "recursive" if recursive else "flat", mode],
        cwd="/",
        env={"LC_ALL": "C.UTF-8", "LD_PRELOAD": ""},
        user="0",  # Like every file call.
        parkable=True,
        passive=True,
    )


async def _first(messages: AsyncGenerator[pb.ProcessOutput, None]) -> list[Change]:
    async with aclosing(_batches(messages)) as batches:
        return await anext(batches)


async def _batches(messages: AsyncGenerator[pb.ProcessOutput, None]) -> AsyncGenerator[list[Change], None]:
    pending, stderr = b"", b""
    async with aclosing(messages):
        async for message in messages:
            *lines, pending = (pending + message.stdout).split(b"\n")
            stderr = (stderr + message.stderr)[-1000:]
            if lines:
                yield _parsed(lines)
            if len(pending) > MAX_LINE:
                break
    raise ConnectionLost(
        f"the watch has ended: {stderr.decode(errors='replace').strip() or 'it was stopped'}"
    )


def _parsed(lines: list[bytes]) -> list[Change]:
    try:
        return [Change(str(kind), str(path)) for line in lines for kind, path in json.loads(line)]
    except (ValueError, TypeError, RecursionError):
        raise ConnectionLost("the watch has ended: its output is damaged") from None
