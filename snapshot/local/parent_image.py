"""The RAM image of a checkout's parent: what the next save compares with, and what a cache entry holds."""

from collections.abc import Mapping
from concurrent.futures import Future, wait
from pathlib import Path

from snapshot.content import ram_updates
from snapshot.content.pages import Indexes
from snapshot.content.ram import RamState
from snapshot.local.cache import Cache
from snapshot.local.state import CheckoutFiles, State
from snapshot.threads import COMPUTE


class ParentImage:
    """Keeps `files.ram_dir` and `files.parent.ram` in step. Read those only after `settle`."""

    def __init__(self, cache: Cache, files: CheckoutFiles) -> None:
        self._cache, self._files = cache, files
        # Not so for the image that the sandbox started from, which it may still read.
        self._is_from_save = False
        self._updating: Future[None] | None = None

    def replace(self, state: State, ram_dir: Path | None, equal_pages: Mapping[bytes, Indexes]) -> None:
        """Take the image of a committed save. Give `equal_pages` if more saves are likely to follow."""
        files = self._files
        old_dir, old, was_from_save = files.ram_dir, files.parent.ram, self._is_from_save
        files.ram_dir = ram_dir
        self._is_from_save = ram_dir is not None and ram_dir.parent == files.directory and ram_dir != old_dir
        if not old_dir or old_dir == ram_dir or old_dir.parent != files.directory:
            return
        may_update = was_from_save and self._is_from_save
        if may_update and old and ram_updates.is_worth_updating(old, equal_pages):
            self._updating = COMPUTE.submit(self._update, old_dir, old, state, equal_pages)
        else:
            (self._cache.recycle if files.parent.is_small else self._cache.discard)(old_dir)

    def settle(self) -> None:
        """Block until an update has ended."""
        if self._updating:
            wait([self._updating])
            self._updating = None

    def put_in_order(self) -> None:
        """Make the image one that a sandbox can start from, or drop it if the disk has no room for that."""
        directory, state = self._files.ram_dir, self._files.parent
        if directory and state.ram and state.ram.slots and state.manifest.ram:
            target = directory.with_name(directory.name + "-ordered")
            try:
                target.mkdir()
                ordered = ram_updates.put_in_order(directory, state.ram, state.manifest.ram, target)
                self._use(state, target, ordered)
            except OSError:
                self._cache.discard(target)
                self._use(state, None, None)

    def drop(self) -> int:
        """Delete the image if only saves need it. Returns the bytes freed."""
        state = self._files.parent
        if not (self._is_from_save and state.ram) or (self._updating and not self._updating.done()):
            return 0
        size = state.ram.summary.disk_bytes
        self._use(state, None, None)
        return size

    def _update(
        self, old_dir: Path, old: RamState, state: State, equal_pages: Mapping[bytes, Indexes]
    ) -> None:
        assert self._files.ram_dir and state.ram
        try:
            if not old.summary.describes(old_dir):
                raise OSError("a RAM image has changed on disk")
            updated = ram_updates.update(old_dir, old, self._files.ram_dir, state.ram, equal_pages)
        except OSError:
            self._cache.discard(old_dir)
        else:
            self._use(state, old_dir, updated)

    def _use(self, state: State, directory: Path | None, ram: RamState | None) -> None:
        left, self._files.ram_dir = self._files.ram_dir, directory
        state.ram, state.ram_folder = ram, directory.name if directory else ""
        if left:
            self._cache.discard(left)
