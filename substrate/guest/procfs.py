"""Mounts /proc again with a small cache under runsc 20240729, whose configuration cannot ask for that.

It caches a thousand entries of /proc, and each keeps its process in the RAM image long after that has ended.
Many programs look there, so the image would grow by tens of megabytes, and a save take seconds.
"""

from __future__ import annotations

import os

from .paths import SETUID_STUB

CACHED_ENTRIES = 16
_DETACH = 2


def shrink_cache() -> None:
    """Call this before any other process runs. It uses a child, so that no snapshot holds `ctypes`."""
    if not os.path.exists(SETUID_STUB):  # Only that release has the stub.
        return
    if child := os.fork():
        if os.waitpid(child, 0)[1]:
            raise OSError("/proc could not be mounted again")
        return
    status = 0
    try:
        if _call_libc("umount2", b"/proc", _DETACH) == 0:
            options = b"dentry_cache_limit=%d" % CACHED_ENTRIES
            status = _call_libc("mount", b"proc", b"/proc", b"proc", None, options)
    finally:
        os._exit(bool(status))


def _call_libc(name: str, *arguments: object) -> int:
    import _ctypes  # The rest of `ctypes` would take twice as long to import as all this does.

    return int(_ctypes.call_function(_ctypes.dlsym(_ctypes.dlopen("libc.so.6"), name), arguments))
