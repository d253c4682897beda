"""Unpacks a layer with its owners. Without root, that takes a process that has the user's subordinate ids."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from substrate.errors import ImageError
from substrate.images import layers
from substrate.images.limits import Limits
from substrate.system import subordinate_ids


def unpack(archives: Sequence[Path], lowers: Sequence[Path], folder: Path, limits: Limits) -> None:
    """As `layers.unpack`."""
    if not (prefix := subordinate_ids.prefix()):
        layers.unpack(archives, lowers, folder, limits)
        return
    job = msgspec.msgpack.encode((archives, lowers, folder, limits), enc_hook=bytes)
    program = f"import {__name__} as module; module.main()"
    done = subprocess.run([*prefix, sys.executable, "-P", "-c", program], input=job, capture_output=True)
    if done.returncode:
        raise ImageError(done.stderr.decode(errors="replace").strip()[-1000:] or "its unpacking was killed")


def main() -> None:
    job = msgspec.msgpack.decode(
        sys.stdin.buffer.read(),
        type=tuple[list[Path], list[Path], Path, Limits],
        dec_hook=lambda _, path: Path(os.fsdecode(path)),
    )
    try:
        layers.unpack(*job)
    except Exception as error:
        sys.exit(str(error) or repr(error))
