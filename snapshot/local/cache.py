"""A node's cache of ready directories, shared by its worker processes.

An item is a directory with a record. Whoever uses one either renames it into its own work folder or holds a
shared `flock` on it, and eviction needs the exclusive lock. Nothing is synced to disk, so each boot of the
machine starts a new cache.
"""

import asyncio
import errno
import fcntl
import itertools
import os
import re
import secrets
import struct
import threading
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from blake3 import blake3

from snapshot.content.walk import DIRECTORY, remove_tree
from snapshot.threads import CLEANUP

_LAYOUT = 1
_RECORD = "record"
_HEAD = struct.Struct("<Q16s")  # the item's size, and a checksum of the record
_FILE_LOCK = struct.Struct("hhqqi4x")
_OVERHEAD = 16 << 10  # an item's own directories
_TRIM_TO = 0.9
_MAX_RECYCLED = 64


class Pin:
    """Keeps a shared item from eviction until it is released."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self._descriptor = descriptor
        self.release = weakref.finalize(self, os.close, descriptor)

    def is_in_place(self) -> bool:
        return os.path.samestat(os.fstat(self._descriptor), self.path.stat())


class Cache:
    def __init__(self, directory: Path, limit: int, owner: str) -> None:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._root = directory.absolute() / f"boot-{boot[:13]}-{_LAYOUT}"
        self._items = self._root / "items"
        self._limit = limit
        self._last_total = self._unrecorded = 0
        self._accounting = threading.Lock()
        self._numbers = itertools.count()
        self._recycled: list[str] = []
        name = re.sub(r"[^A-Za-z0-9_-]", "_", owner)[:40]
        self.work = self._root / "work" / f"{name}-{secrets.token_hex(4)}"
        self._claim_work_folder()
        CLEANUP.submit(self._sweep, boot)

    def _claim_work_folder(self) -> None:
        with self._ledger():
            self._items.mkdir(exist_ok=True)
            self.work.mkdir(parents=True, exist_ok=True)
            self._alive = _lock(self.work, fcntl.LOCK_SH)

    def new_path(self) -> Path:
        return self.work / str(next(self._numbers))

    def new_directory(self) -> Path:
        path = self.new_path()
        try:
            path.mkdir()
        except FileNotFoundError:  # Someone emptied the cache.
            self._claim_work_folder()
            path.mkdir()
        return path

    def discard(self, path: Path) -> None:
        """Take a directory out of the way now, and delete it in the background."""
        try:
            os.rmdir(path)
        except OSError as error:
            if error.errno != errno.ENOENT:
                with suppress(FileNotFoundError):
                    os.rename(path, trash := f"{self.work}/{next(self._numbers)}")
                    CLEANUP.submit(remove_tree, trash)

    def recycle(self, path: Path) -> None:
        """Discard a small, flat directory, and keep it for `make`: ext4 is slow to replace a fresh inode."""
        if len(self._recycled) >= _MAX_RECYCLED:
            self.discard(path)
            return
        try:
            for name in os.listdir(path):
                os.unlink(f"{path}/{name}")
            os.rename(path, recycled := f"{self.work}/{next(self._numbers)}")
        except OSError:
            self.discard(path)
        else:
            self._recycled.append(recycled)

    def make(self, path: Path) -> None:
        """Make an empty directory."""
        try:
            os.rename(self._recycled.pop(), path)
        except (IndexError, FileNotFoundError):
            path.mkdir()

    def take(self, name: str) -> tuple[Path, bytes] | None:
        """Move an item that nobody has pinned into the work folder."""
        path = self.new_path()
        try:
            os.rename(f"{self._items}/{name}", path)
        except FileNotFoundError:
            return None
        found = _read_record(path)
        if found is None:
            self.discard(path)
            return None
        self._account(-found[0])
        return path, found[1]

    def pin(self, name: str) -> tuple[Pin, bytes] | None:
        pin = _lock(self._items / name, fcntl.LOCK_SH)
        if pin is None:
            return None
        found = _read_record(pin.path)
        if found is None:
            self.reject(pin)
            return None
        os.utime(pin.path / _RECORD)
        return pin, found[1]

    def reject(self, pin: Pin) -> None:
        """Free a damaged item's name. Others may have it mounted, so its deletion is left to eviction."""
        with self._ledger(), suppress(FileNotFoundError):
            if pin.is_in_place():
                pin.path.rename(self._items / f"damaged-{secrets.token_hex(8)}")
        pin.release()

    def add(self, name: str, path: Path, record: bytes, size: int) -> None:
        """Make a directory of the work folder an item, unless there is one of that name."""
        size += len(record) + _OVERHEAD
        # Truncating a file to nothing would make ext4 write it out at once.
        with open(os.open(f"{path}/{_RECORD}", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(_HEAD.pack(size, blake3(record).digest(16)) + record)
            file.truncate()
        try:
            try:
                os.rename(path, f"{self._items}/{name}")
            except FileNotFoundError:
                self._items.mkdir(exist_ok=True)
                path.rename(self._items / name)
        except OSError:
            self.discard(path)
            if not (self._items / name).exists():
                raise
            return
        self.enforce_limit(size)

    def add_pinned(self, name: str, path: Path, record: bytes, size: int) -> Pin:
        """As `add`, for the holder of the name's building lock."""
        pin = _lock(path, fcntl.LOCK_SH)
        assert pin is not None
        self.add(name, path, record, size)
        pin.path = self._items / name
        return pin

    @asynccontextmanager
    async def building(self, name: str) -> AsyncIterator[None]:
        """Exclude other builders of an item, in any process, with a lock on one byte of a shared file."""
        position = int.from_bytes(blake3(name.encode()).digest(7), "little")
        request = _FILE_LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, position, 1, 0)
        with open(self._open_shared_file("building"), "wb", buffering=0) as file:
            while True:
                try:
                    fcntl.fcntl(file, fcntl.F_OFD_SETLK, request)
                    break
                except BlockingIOError:
                    await asyncio.sleep(0.005)
            yield

    def has_room(self) -> bool:
        """Whether the cache had room when last counted, so that a small item will start no long eviction."""
        return self._last_total + (1 << 20) < self._limit

    def enforce_limit(self, added: int = 0) -> None:
        if self._account(added) > self._limit:
            self.trim(int(self._limit * _TRIM_TO))

    def trim(self, target: int) -> None:
        """Evict unused items, the least recently used first, until the rest fit `target` bytes."""
        before = self._account(0)
        items = sorted(self._list_items())
        total = sum(size for _, size, _ in items)
        for used_ns, size, path in items:
            if (total > target or not used_ns) and (pin := _lock(path, fcntl.LOCK_EX)):
                self.discard(path)
                pin.release()
                total -= size
        self._account(total - before)

    def names(self) -> set[str]:
        try:
            return set(os.listdir(self._items))
        except FileNotFoundError:  # Someone emptied the cache.
            return set()

    def record(self, name: str) -> bytes | None:
        found = _read_record(self._items / name)
        return found[1] if found else None

    def evict(self, names: Iterable[str]) -> None:
        """Remove those of the items that are not pinned."""
        for name in names:
            if pin := _lock(self._items / name, fcntl.LOCK_EX):
                taken = self.take(name)
                pin.release()
                if taken:
                    self.discard(taken[0])

    def _list_items(self) -> Iterator[tuple[int, int, Path]]:
        with suppress(FileNotFoundError):
            for path in self._items.iterdir():
                try:
                    with open(path / _RECORD, "rb", buffering=0) as file:
                        size, _ = _HEAD.unpack(file.read(_HEAD.size))
                        yield os.fstat(file.fileno()).st_mtime_ns, min(size, 1 << 48), path
                except (OSError, struct.error):
                    yield 0, 0, path

    def _account(self, change: int) -> int:
        """Adjust the running total of item sizes, which `trim` corrects.

        The event loop comes here too, so if another process has the ledger, the change waits for the next.
        """
        with self._accounting:
            self._unrecorded += change
            with suppress(BlockingIOError), self._ledger(fcntl.LOCK_NB) as ledger:
                total = max(0, int.from_bytes(os.pread(ledger, 8, 0), "little") + self._unrecorded)
                os.pwrite(ledger, (total % 2**64).to_bytes(8, "little"), 0)
                self._last_total, self._unrecorded = total, 0
            return self._last_total + self._unrecorded

    @contextmanager
    def _ledger(self, flags: int = 0) -> Iterator[int]:
        descriptor = self._open_shared_file("ledger")
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
            yield descriptor
        finally:
            os.close(descriptor)

    def _open_shared_file(self, name: str) -> int:
        try:
            return os.open(f"{self._root}/{name}", os.O_RDWR)
        except FileNotFoundError:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            return os.open(self._root / name, os.O_RDWR | os.O_CREAT, 0o600)

    def _sweep(self, boot: str) -> None:
        with self._ledger():
            abandoned = [_lock(path, fcntl.LOCK_EX) for path in self.work.parent.iterdir()]
        for pin in filter(None, abandoned):
            remove_tree(pin.path)
            pin.release()
        for path in self._root.parent.glob("boot-????????-????-*"):
            if not path.name.startswith(f"boot-{boot[:13]}"):
                remove_tree(path)
        self.trim(self._limit)


def _lock(path: Path, mode: int) -> Pin | None:
    """Lock a directory. None if it is gone, or has a lock that conflicts with `mode`."""
    try:
        descriptor = os.open(path, DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        return None
    pin = Pin(path, descriptor)
    with suppress(BlockingIOError, FileNotFoundError):
        # An exclusive lock on an item lasts for one rename, so a reader can wait for it.
        fcntl.flock(descriptor, mode if mode == fcntl.LOCK_SH else mode | fcntl.LOCK_NB)
        if pin.is_in_place():
            return pin
    pin.release()
    return None


def _read_record(item: Path) -> tuple[int, bytes] | None:
    try:
        with open(f"{item}/{_RECORD}", "rb", buffering=0) as file:
            size, checksum = _HEAD.unpack(file.read(_HEAD.size))
            record = file.readall()
    except (OSError, struct.error):
        return None
    return (size, record) if blake3(record).digest(16) == checksum else None
