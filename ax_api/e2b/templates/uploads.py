"""The archives that SDKs send for COPY steps. They wait on this server's disk, apart for each atespace."""

from __future__ import annotations

import os
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from ax_api.e2b.web import Failure

KEPT_SECONDS = 3600  # After the last use.
MAX_BYTES = 10 << 30  # For each atespace.


class Uploads:
    def __init__(self) -> None:
        self._last_used: dict[tuple[str, str], float] = {}
        self._sizes: dict[tuple[str, str], int] = {}
        self._bytes = Counter[str]()

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="ax-e2b-uploads-")

    def has(self, atespace: str, files_hash: str) -> bool:
        """Asking counts as a use."""
        if found := (atespace, files_hash) in self._last_used:
            self._last_used[atespace, files_hash] = time.monotonic()
        return found

    async def receive(self, atespace: str, files_hash: str, chunks: AsyncIterator[bytes]) -> None:
        key, size = (atespace, files_hash), 0
        with tempfile.NamedTemporaryFile(dir=self._folder.name) as draft:
            try:
                async for chunk in chunks:
                    size += len(chunk)
                    self._bytes[atespace] += len(chunk)
                    if self._bytes[atespace] > MAX_BYTES:
                        raise Failure(
                            413, f"an atespace's recent uploads are limited to {MAX_BYTES >> 30} GiB"
                        )
                    draft.write(chunk)
                draft.flush()
                self._forget(key)
                os.link(draft.name, self._path(key))
            except BaseException:
                self._bytes[atespace] -= size
                raise
        self._sizes[key], self._last_used[key] = size, time.monotonic()

    @contextmanager
    def context(self, atespace: str, hashes: Iterable[str]) -> Iterator[Path]:
        """A folder that holds these uploads, even if they expire meanwhile."""
        with tempfile.TemporaryDirectory(dir=self._folder.name) as folder:
            for each in set(hashes):
                if not self.has(atespace, each):
                    raise Failure(400, f"the files {each} were not uploaded to this server")
                os.link(self._path((atespace, each)), Path(folder, each))
            yield Path(folder)

    def expire(self) -> None:
        for key, used in list(self._last_used.items()):
            if time.monotonic() - used > KEPT_SECONDS:
                self._forget(key)

    def _forget(self, key: tuple[str, str]) -> None:
        if self._last_used.pop(key, None) is not None:
            self._bytes[key[0]] -= self._sizes.pop(key)
            self._path(key).unlink(missing_ok=True)

    def _path(self, key: tuple[str, str]) -> Path:
        return Path(self._folder.name, ".".join(key))
