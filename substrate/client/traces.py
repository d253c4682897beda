"""Reads a trace's lines from the chunks that the server sends."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from substrate.client.transport import Transport
from substrate.proto import control_pb2 as pb

TraceLine = dict[str, Any]


class Lines:
    """Cuts chunks into lines. One line may span many chunks."""

    def __init__(self) -> None:
        self._unfinished: list[bytes] = []

    def feed(self, chunk: bytes) -> list[bytes]:
        *lines, rest = chunk.split(b"\n")
        if lines:
            lines[0], self._unfinished = b"".join([*self._unfinished, lines[0]]), []
        self._unfinished.append(rest)
        return lines


async def read(transport: Transport, request: pb.TraceRequest) -> AsyncGenerator[TraceLine, None]:
    lines = Lines()
    async with aclosing(transport.stream("ReadTrace", request)) as chunks:
        async for chunk in chunks:
            for line in lines.feed(chunk.data):
                yield json.loads(line)
