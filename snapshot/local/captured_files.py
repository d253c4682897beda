"""A checkout's files at one moment, so that its sandbox can run on while they are saved.

Only the files that changed since the parent are copied, one after another into a file with no name. That is
usually gone again before the kernel would write it to disk.
"""

import ctypes
import os
import tempfile
from typing import IO

from snapshot.content.changes import Changes, Entry
from snapshot.content.chunking import Content
from snapshot.content.walk import SMALL_BYTES, SMALL_ENTRIES
from snapshot.format.records import PAGE
from snapshot.local.state import LOGS, CheckoutFiles, NodeResources
from snapshot.threads import CLEANUP

_libc = ctypes.CDLL(None, use_errno=True)


class CapturedFiles:
    def __init__(self, node: NodeResources, files: CheckoutFiles) -> None:
        self.trees: dict[str, Changes] = {}  # by mount, and LOGS
        self._node, self._files = node, files
        self._copies: IO[bytes] | None = None
        self._end = self._entries = 0

    @property
    def is_small(self) -> bool:
        return self._entries <= SMALL_ENTRIES and self._end <= SMALL_BYTES

    def take(self) -> bool:
        """False if the files are past a limit, cannot be read, or would take over half the free space."""
        try:
            disk = os.statvfs(self._files.directory)
            room, limits = disk.f_bavail * disk.f_frsize // 2, self._node.limits
            for mount in (*self._files.parent.manifest.layers, LOGS):
                changes = self.trees[mount] = self._files.changes(mount, self._node.trust_stamps)
                entries: list[Entry] = []
                copied = 0
                for node, mark, content in changes.entries:
                    copied += content.data_bytes if content else 0
                    if copied > min(room, limits.layer_bytes) or len(entries) >= limits.layer_files:
                        return False
                    entries.append(Entry(node, mark, self._copy(content) if content else None))
                changes.entries = entries
                room -= copied
                self._entries += len(entries)
        except OSError:
            return False
        return True

    def close(self) -> None:
        if self._copies and self.is_small:
            self._copies.close()
        elif self._copies:
            CLEANUP.submit(self._copies.close)  # Freeing its pages takes time.

    def _copy(self, content: Content) -> Content:
        if self._copies is None:
            self._copies = tempfile.TemporaryFile(dir=self._files.directory, buffering=0)  # noqa: SIM115
        copy = content._replace(descriptor=self._copies.fileno(), offset=self._end)
        for start, end in content.extents():
            while start < end:
                count = _copy_range(
                    content.descriptor, start, copy.descriptor, copy.offset + start, end - start
                )
                if not count:
                    raise OSError("a file shrank while it was being copied")
                start += count
        self._end += content.size + -content.size % PAGE  # Holes and reflinks need whole blocks.
        return copy


def _copy_range(source: int, source_offset: int, target: int, target_offset: int, size: int) -> int:
    """copy_file_range(2), which the `os` of conda's Python lacks. It copies under 2 GiB at a time."""
    start, place = (ctypes.byref(ctypes.c_int64(each)) for each in (source_offset, target_offset))
    if (count := int(_libc.copy_file_range(source, start, target, place, ctypes.c_size_t(size), 0))) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return count
