"""An actor's /tmp, which is stored with its state as a tar archive."""

from __future__ import annotations

import io
import os
import pickle
from typing import Any

from substrate.worker.sandbox.python.guest import jail
from substrate.worker.sandbox.python.guest.state import Parts

# Runs `unpack` on the first buffer, ahead of the pickle, whose objects may open those files as they load.
_UNPACK = pickle.GLOBAL + f"{__name__}\nunpack\n".encode()
_UNPACK_FIRST = _UNPACK + pickle.NEXT_BUFFER + pickle.TUPLE1 + pickle.REDUCE + pickle.POP


class Unstorable(Exception):
    pass


def add_to(parts: Parts) -> Parts:
    if not (names := jail.scratch_files()):
        return parts
    import tarfile

    disk = os.statvfs(jail.SCRATCH)
    room = disk.f_blocks * disk.f_frsize

    def count(member: tarfile.TarInfo) -> tarfile.TarInfo:
        nonlocal room
        if (room := room - member.size) < 0:  # Holes take no memory now, but would in the archive.
            raise Unstorable(
                f"with {jail.SCRATCH}/{member.name}, the files in {jail.SCRATCH} are larger than the memory "
                f"limit, holes included. Move it to {jail.WORKSPACE}"
            )
        return member

    try:
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            for name in names:
                archive.add(f"{jail.SCRATCH}/{name}", name, filter=count)
    except OSError as error:
        raise Unstorable(
            f"{error.filename or 'a file in ' + jail.SCRATCH} cannot be read ({error.strerror or error}), "
            f"and all of {jail.SCRATCH} is stored"
        ) from None
    return [[memoryview(_UNPACK_FIRST), *parts[0]], [memoryview(packed.getvalue())], *parts[1:]]


def unpack(packed: Any) -> None:
    """Restore /tmp from its archive. Stored state calls this by name."""
    import tarfile

    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        archive.extraction_filter = lambda member, _: member  # They are the actor's own files.
        archive.extractall(jail.SCRATCH)
