"""Stops the cache of /proc from growing in a sandbox that release 0.1.0 started. No I/O.

`substrate/guest/procfs.py` says why, and does the same for new ones. The cache keeps the length that it has.
"""

from __future__ import annotations

from substrate.worker.sandbox.gvisor.kernel_image import CHUNKED, Edit, KernelImage, Kind

FILESYSTEM = "pkg/sentry/fsimpl/kernfs.Filesystem"
DEFAULT_ENTRIES, OUR_ENTRIES = 1000, 16


def repairs(image: KernelImage) -> list[Edit]:
    if image.encoding != CHUNKED:
        return []
    found = image.matching(FILESYSTEM, lambda it: it["MaxCachedDentries"].number == DEFAULT_ENTRIES)
    return [filesystem["MaxCachedDentries"].replaced(Kind.UINT, OUR_ENTRIES) for filesystem in found]
