"""The stores that a chaos run can use: S3 behind a relay, or a directory on a small disk of its own."""

from __future__ import annotations

import os
import shutil
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from bench.chaos.history import Violation
from bench.chaos.hooks import STORE_MODE
from bench.chaos.namespace import Namespace
from bench.chaos.relay import Mode, Relay
from bench.seaweed import S3Server
from snapshot.format.packs import FOLDER

DIRECTORY_DISK = "512m"


class RelayedS3:
    def __init__(self, s3: S3Server, relay: Relay | None = None) -> None:
        """With no `relay`, it makes one on loopback."""
        self._s3, address = s3, urlsplit(s3.endpoint)
        self._relay = relay or Relay(
            socket.create_server(("127.0.0.1", 0)),
            lambda: socket.create_connection((address.hostname, address.port or 0)),
        )
        self.url = s3.url()
        self.environ = s3.environ | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._relay.port}"}

    @contextmanager
    def spoiled(self, mode: Mode) -> Iterator[None]:
        self._relay.mode = mode
        try:
            yield
        finally:
            self._relay.mode = "well"

    def packs(self) -> set[str]:
        prefix = f"{urlsplit(self.url).path[1:]}/{FOLDER}/"
        pages = (
            self._s3.client().get_paginator("list_objects_v2").paginate(Bucket=self._s3.bucket, Prefix=prefix)
        )
        return {found["Key"] for page in pages for found in page.get("Contents", ())}

    def close(self) -> None:
        self._relay.close()


class MountedDirectory:
    """Its disk really fills up. The other faults are played by `hooks`, in the processes that use it."""

    def __init__(self, namespace: Namespace, mount: Path, wires: Path) -> None:
        mount.mkdir()
        namespace.run("mount", "-t", "tmpfs", "-o", f"size={DIRECTORY_DISK}", "none", mount)
        self._disk, self._mode = namespace.path(mount), wires / STORE_MODE
        self.url = str(mount / "store")
        self.environ: dict[str, str] = {}

    @contextmanager
    def spoiled(self, mode: Mode) -> Iterator[None]:
        if mode == "full":
            with filled(self._disk):
                yield
            return
        self._mode.symlink_to(mode)  # A link, since it appears whole.
        try:
            yield
        finally:
            self._mode.unlink()

    def packs(self) -> set[str]:
        return {path.name for path in (self._disk / "store" / FOLDER).glob("*")}


@contextmanager
def filled(disk: Path, at_most: int = sys.maxsize) -> Iterator[None]:
    filler = disk / "filler"
    try:
        with filler.open("wb") as file:
            for _ in range(100):  # Others write and delete meanwhile.
                size = os.fstat(file.fileno()).st_size
                if not (free := min(shutil.disk_usage(filler).free, at_most - size)):
                    break
                with suppress(OSError):
                    os.posix_fallocate(file.fileno(), size, free)
            else:
                raise Violation("the disk could not be filled")
        yield
    finally:
        filler.unlink()
