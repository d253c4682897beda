"""Decodes an upload's body as it arrives. A body that is cut short is an error, never a shorter file."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import AsyncIterator

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from substrate.errors import InvalidArgument

MAX_INFLATED = 1 << 20  # At a time.
GZIP = 16 + zlib.MAX_WBITS


async def gunzip(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(GZIP)
    async for data in chunks:
        while data:
            if inflater.eof:  # A gzip file may have several members.
                inflater = zlib.decompressobj(GZIP)
            try:
                yield inflater.decompress(data, MAX_INFLATED)
            except zlib.error as error:
                raise InvalidArgument(f"the body is not valid gzip: {error}") from None
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    if not inflater.eof:
        raise InvalidArgument("the gzip body is cut short")


class Form:
    """The files of a multipart body. Each one's content must be read before the next is asked for."""

    def __init__(self, chunks: AsyncIterator[bytes], content_type: str) -> None:
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise InvalidArgument("a multipart body needs a boundary")
        self._chunks = chunks
        self._events: deque[tuple[str, bytes]] = deque()
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": lambda data, start, end: self._add("header", data[start:end].lower()),
                    "on_header_value": lambda data, start, end: self._add("value", data[start:end]),
                    "on_header_end": lambda: self._add("header end"),
                    "on_headers_finished": lambda: self._add("content"),
                    "on_part_data": lambda data, start, end: self._add("data", data[start:end]),
                    "on_part_end": lambda: self._add("part end"),
                    "on_end": lambda: self._add("end"),
                },
            )
        except FormParserError as error:
            raise InvalidArgument(f"the multipart body is not valid: {error}") from None

    async def files(self) -> AsyncIterator[tuple[str, AsyncIterator[bytes]]]:
        """The file name and the content of each part that is named `file`."""
        header, value, options = b"", b"", dict[bytes, bytes]()
        while (event := await self._next())[0] != "end":
            match event:
                case "header", data:
                    header += data
                case "value", data:
                    value += data
                case "header end", _:
                    if header == b"content-disposition":
                        options = parse_options_header(value)[1]
                    header = value = b""
                case "content", _:
                    if options.get(b"name") == b"file":
                        yield options.get(b"filename", b"").decode(errors="surrogateescape"), self._content()
                    options = {}

    async def _content(self) -> AsyncIterator[bytes]:
        while (event := await self._next())[0] == "data":
            yield event[1]

    def _add(self, kind: str, data: bytes = b"") -> None:
        self._events.append((kind, data))

    async def _next(self) -> tuple[str, bytes]:
        while not self._events:
            if (data := await anext(self._chunks, None)) is None:
                raise InvalidArgument("the multipart body is cut short")
            try:
                self._parser.write(data)
            except FormParserError as error:
                raise InvalidArgument(f"the multipart body is not valid: {error}") from None
        return self._events.popleft()
