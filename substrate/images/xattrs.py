"""The extended attributes that an image's files keep: file capabilities, and those of users."""

import errno
import os
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

Xattrs = tuple[tuple[str, bytes], ...]

PAX_PREFIX = "SCHILY.xattr."
FILE_CAPABILITIES = "security.capability"
# All that a sandbox's programs can have, with Linux's numbers.
CAPABILITIES = {
    "CAP_AUDIT_WRITE": 29,
    "CAP_CHOWN": 0,
    "CAP_DAC_OVERRIDE": 1,
    "CAP_FOWNER": 3,
    "CAP_FSETID": 4,
    "CAP_KILL": 5,
    "CAP_NET_ADMIN": 12,
    "CAP_NET_BIND_SERVICE": 10,
    "CAP_NET_RAW": 13,
    "CAP_SETFCAP": 31,
    "CAP_SETGID": 6,
    "CAP_SETPCAP": 8,
    "CAP_SETUID": 7,
    "CAP_SYS_CHROOT": 18,
    "CAP_SYS_PTRACE": 19,  # For `guest.relocation`. It reaches only the sandbox's own processes.
}
_AVAILABLE = sum(1 << number for number in CAPABILITIES.values())
_SETS = struct.Struct("<III")  # The version with flags, then the low halves of permitted and inheritable.
_VERSION_2, _EFFECTIVE = 0x02000000, 1


def of_member(pax_headers: Mapping[str, str]) -> Xattrs:
    return _kept(
        (key.removeprefix(PAX_PREFIX), value.encode(errors="surrogateescape"))
        for key, value in pax_headers.items()
        if key.startswith(PAX_PREFIX)
    )


def read(path: Path) -> Xattrs:
    with suppress(OSError):  # The file system has none, or without root, the file is unreadable.
        names = os.listxattr(path, follow_symlinks=False)
        return _kept((name, os.getxattr(path, name, follow_symlinks=False)) for name in names)
    return ()


def write(path: Path, xattrs: Xattrs) -> None:
    for name, value in xattrs:
        try:
            os.setxattr(path, name, value, follow_symlinks=False)
        except OSError as error:
            # Capabilities take root or subordinate ids, and not every file system has attributes.
            if error.errno not in (errno.EPERM, errno.ENOTSUP):
                raise


def _kept(xattrs: Iterable[tuple[str, bytes]]) -> Xattrs:
    kept = []
    for name, value in xattrs:
        if name == FILE_CAPABILITIES and len(value) >= _SETS.size:
            kept.append((name, _available(value)))
        # The overlay that stacks the layers would obey its own.
        elif name.startswith("user.") and not name.startswith("user.overlay."):
            kept.append((name, value))
    return tuple(kept)


def _available(capabilities: bytes) -> bytes:
    """Less those that no sandbox has, for which Linux would refuse to start the program at all."""
    flags, permitted, inheritable = _SETS.unpack_from(capabilities)
    low = _SETS.pack(_VERSION_2 | flags & _EFFECTIVE, permitted & _AVAILABLE, inheritable & _AVAILABLE)
    return low + bytes(8)
