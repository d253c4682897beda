"""Keeps dead processes from piling up in the images of runsc 20240729. No I/O.

It caches a thousand entries of /proc, and saves each with all that lies below it: about 100 KB for a thread
that ended long ago. The guest looks there at each save, so an actor that starts threads would grow its image
by tens of megabytes.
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
