"""`Checkout`: one sandbox's working copy of a snapshot, and saving it as a new snapshot.

`save` makes the snapshot durable. The scheduler then commits it, and `finish_save` is told whether it did.
The sandbox stays paused until `save` returns, or only until `capture_files` does.
"""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from snapshot.content.pages import Indexes
from snapshot.content.walk import is_small
from snapshot.errors import SnapshotError
from snapshot.local.captured_files import CapturedFiles
from snapshot.local.parent_image import ParentImage
from snapshot.local.saving import Save
from snapshot.local.state import LOGS, CheckoutFiles, NodeResources, State, item_name, local_errors
from snapshot.threads import DISK, SAVING, in_thread
from snapshot.transfer.publisher import Draft, Refused
from snapshot.transfer.writer import Upload


@dataclass(frozen=True)
class Layer:
    """The directories of one overlay."""

    lowers: list[Path]  # topmost first; immutable and shared
    upper: Path
    work: Path  # for whoever mounts it to make


@dataclass(frozen=True)
class SaveStats:
    changed: bool  # if not, no snapshot was made and `finish_save` has nothing to do
    held_bytes: int  # the RAM image, own files and logs, uncompressed
    uploaded_bytes: int


class Checkout:
    """A snapshot's content as directories, for one sandbox. Calls must not overlap."""

    def __init__(self, resources: NodeResources, files: CheckoutFiles, tier: str) -> None:
        self.tier = tier
        self.meta = files.parent.manifest.meta
        self.logs_dir = files.directory / LOGS
        self.layers = {
            mount: Layer([lower.path for lower in lowers], files.upper(mount), files.work(mount))
            for mount, lowers in files.lowers.items()
        }
        self._resources = resources
        self._files = files
        self._image = ParentImage(resources.cache, files)
        self._pending: tuple[State, Path | None, dict[bytes, Indexes]] | None = None
        self._new_ram_dirs: set[Path] = set()
        self._captured: CapturedFiles | None = None
        self._parent_is_lost = self._is_saving = self._closed = False

    @property
    def ram_dir(self) -> Path | None:
        """The RAM image to start a sandbox from, before any save."""
        return self._files.ram_dir

    def new_ram_dir(self) -> Path:
        """An empty directory for the next RAM image. Earlier ones that no save is waiting on are dropped."""
        self._drop_captured()
        self._drop_new_ram_dirs(keep=self._pending[1] if self._pending else None)
        path = self._files.directory / f"ram-{secrets.token_hex(6)}"
        with local_errors("make room for a RAM image"):
            self._resources.cache.make(path)
        self._new_ram_dirs.add(path)
        return path

    async def capture_files(self) -> bool:
        """Fix the files that the next `save` stores, so that the paused sandbox can run on during it.

        False if that cannot be done, as on a disk with no room for copies: the sandbox must then stay paused.
        """
        self._drop_captured()
        self._pending = None
        if self._closed or self._parent_is_lost:
            return False
        captured = CapturedFiles(self._resources, self._files)
        is_quick = all(map(is_small, [self.logs_dir, *(layer.upper for layer in self.layers.values())]))
        try:
            if captured.take() if is_quick else await in_thread(DISK, captured.take):
                self._captured = captured
        finally:
            if not self._captured:
                captured.close()
        return self._captured is not None

    async def save(
        self,
        snapshot_id: str,
        *,
        atespace: str,
        ram_dir: Path | None,
        meta: bytes,
        skip_unchanged: bool = False,
    ) -> SaveStats:
        """Store the captured files, or else the directories, which must then not change meanwhile.

        After a failure, the directories are as they were, and a captured save must begin afresh.
        """
        if self._closed:
            raise SnapshotError("the checkout is closed")
        self._pending, self._is_saving = None, True
        skip_unchanged = skip_unchanged and bool(self._files.parent.manifest.snapshot)
        try:
            return await self._save(snapshot_id, atespace, ram_dir, meta, skip_unchanged, True)
        except Refused:
            # The parent was released, as after a commit whose answer was lost. All the data is still here,
            # unless the sandbox has changed a file that was not copied. The next save then keeps it paused.
            for source in self._files.sources:
                if await self._resources.repository.catalog.locate(source) is None:
                    self._parent_is_lost = True
                    return await self._save(snapshot_id, atespace, ram_dir, meta, False, False)
            raise
        finally:
            self._is_saving = False
            if self._captured and not self._pending:  # The image does not go with the files as they now are.
                self._drop_new_ram_dirs()
            self._drop_captured()

    async def _save(
        self, snapshot: str, atespace: str, ram_dir: Path | None, meta: bytes, may_skip: bool, reuse: bool
    ) -> SaveStats:
        files, publisher = self._files, self._resources.publisher
        upload = Upload(publisher, snapshot)
        save = Save(self._resources, files, self._captured, reuse)

        def write() -> tuple[State, Draft] | None:
            self._image.settle()
            try:
                with local_errors("read the actor's state"):
                    state = save.run(upload.add, snapshot, ram_dir, meta, may_skip)
                if state is None:
                    return None
                tail, sources = upload.finish(), files.sources if reuse else []
                return state, Draft(state.manifest, tail, sources, upload.uploaded_bytes)
            finally:
                upload.wait()

        is_quick = reuse and self._is_small(ram_dir)
        written = write() if is_quick else await in_thread(SAVING, write, on_cancel=upload.abandon)
        if written is None:
            return SaveStats(False, save.held_bytes, 0)
        state, draft = written
        await publisher.publish(atespace, draft)
        self._pending = state, ram_dir, save.equal_pages
        return SaveStats(True, save.held_bytes, draft.uploaded_bytes)

    def _is_small(self, ram_dir: Path | None) -> bool:
        """Whether to save on the event loop: a small save is quick, and uploads no pack on the way."""
        files = self._files
        if any(files.lowers.values()) or not files.parent.is_small:
            return False
        if self._captured and not self._captured.is_small:
            return False
        return (ram_dir is None or ram_dir in self._new_ram_dirs) and is_small(files.directory)

    def abandon_save(self) -> None:
        """Free the disk space of a save that will not be finished."""
        self._pending = None
        self._drop_captured()
        self._drop_new_ram_dirs()

    def finish_save(self, committed: bool) -> None:
        """Say whether the last save was committed. If so, it is the next one's parent, and has `ram_dir`."""
        pending, self._pending = self._pending, None
        if not pending or not committed:
            return
        files = self._files
        state, ram_dir, equal_pages = pending
        self._image.replace(state, ram_dir, equal_pages)
        self._new_ram_dirs -= {ram_dir}
        self._drop_new_ram_dirs()
        self.meta = state.manifest.meta
        files.parent, files.sources = state, [state.manifest.snapshot]
        self._parent_is_lost = False
        files.entry = state if ram_dir is None or ram_dir.parent == files.directory else None

    def drop_ram_image(self) -> int:
        """Free the last saved image's disk space, and say how much. The next save then uploads all RAM."""
        return 0 if self._is_saving or self._closed else self._image.drop()

    async def close(self, *, keep: bool) -> None:
        """Give up the unmounted directories. `keep`: nothing ran since the last commit or the checkout."""
        if not self._closed:
            self._closed = True
            self._drop_captured()
            if keep and self._files.entry and self._files.entry.is_small and self._resources.cache.has_room():
                self._close(keep)
            else:
                await in_thread(DISK, self._close, keep)

    def _close(self, keep: bool) -> None:
        cache, files = self._resources.cache, self._files
        self._image.settle()
        try:
            if keep and files.entry:
                self._keep(files.entry)
            else:
                cache.discard(files.directory)
        except OSError:  # The store has the snapshot, so a full disk costs only a slower wake.
            cache.discard(files.directory)
        finally:
            for item in files.pinned:  # Only now, or pruning could find that nothing needs them.
                item.pin.release()
        if files.pinned:
            with suppress(OSError):
                cache.enforce_limit()

    def _keep(self, entry: State) -> None:
        cache = self._resources.cache
        self._drop_new_ram_dirs()
        self._image.put_in_order()
        for mount, layer in self.layers.items():
            cache.discard(layer.work)
            if mount not in entry.uppers:
                cache.discard(layer.upper)
        name = item_name("own", entry.manifest.snapshot)
        cache.add(name, self._files.directory, msgspec.msgpack.encode(entry), entry.disk_bytes)

    def _drop_captured(self) -> None:
        if self._captured:
            self._captured.close()
            self._captured = None

    def _drop_new_ram_dirs(self, keep: Path | None = None) -> None:
        for path in self._new_ram_dirs - {keep}:
            self._resources.cache.discard(path)
        self._new_ram_dirs &= {keep}
