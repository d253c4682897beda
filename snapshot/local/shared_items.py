"""Immutable cache items that checkouts share: sealed trees, RAM images, and manifests with logs."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from snapshot.content.walk import TreeSummary
from snapshot.local.cache import Cache, Pin
from snapshot.threads import DISK, in_thread

_CONTENT = "content"
_ALWAYS_CHECKED = 200  # entries; a larger tree is not walked for each of a thousand forks
_CHECK_INTERVAL = 60


class _Record(msgspec.Struct, array_like=True):
    summary: TreeSummary
    detail: msgspec.Raw


@dataclass
class SharedItem:
    pin: Pin
    detail: msgspec.Raw

    @property
    def path(self) -> Path:
        return self.pin.path / _CONTENT


Built = tuple[TreeSummary, object]  # of the directory, and what to keep in its record
Build = Callable[[Path], Awaitable[Built]]


class SharedItems:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._checked: dict[str, float] = {}

    async def find(self, name: str) -> SharedItem | None:
        return await in_thread(DISK, self._find, name)

    async def obtain(self, name: str, build: Build) -> SharedItem:
        """Pin an item. If the node lacks it, one caller has `build` create its directory."""
        if item := await self.find(name):
            return item
        async with self._cache.building(name):
            if item := await self.find(name):
                return item
            directory = self._cache.new_directory()
            try:
                summary, detail = await build(directory / _CONTENT)
                return await in_thread(DISK, self._add, name, directory, summary, detail)
            except BaseException:
                self._cache.discard(directory)
                raise

    def _add(self, name: str, directory: Path, summary: TreeSummary, detail: object) -> SharedItem:
        record = _Record(summary, msgspec.Raw(msgspec.msgpack.encode(detail)))
        pin = self._cache.add_pinned(name, directory, msgspec.msgpack.encode(record), summary.disk_bytes)
        self._mark_checked(name, summary)
        return SharedItem(pin, record.detail)

    def _find(self, name: str) -> SharedItem | None:
        found = self._cache.pin(name)
        if found is None:
            return None
        record = msgspec.msgpack.decode(found[1], type=_Record)
        item = SharedItem(found[0], record.detail)
        if time.monotonic() < self._checked.get(name, 0) and item.path.is_dir():
            return item
        if not record.summary.describes(item.path):
            self._cache.reject(item.pin)
            return None
        self._mark_checked(name, record.summary)
        return item

    def _mark_checked(self, name: str, summary: TreeSummary) -> None:
        if summary.entries > _ALWAYS_CHECKED:
            now = time.monotonic()
            recent = {other: until for other, until in self._checked.items() if until > now}
            self._checked = {**recent, name: now + _CHECK_INTERVAL}
