"""A container driven through the sandbox's own control socket.

Each start of runsc's command line costs over 20 ms of CPU, and a cycle needs three. The socket is internal to
gVisor and may change, which is why a build is adopted only after `self_test`.
"""

from __future__ import annotations

import asyncio
import base64
import io
import math
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from substrate.provision.gvisor import KNOWN_RELEASE, Runsc
from substrate.worker.sandbox.gvisor import pages_file
from substrate.worker.sandbox.gvisor.addresses import OUTSIDE_LINK, ipv6_addresses, store_ipv6_addresses
from substrate.worker.sandbox.gvisor.runsc import NAME, TRANSFER_SECONDS, Container

CURRENT_VERSION = "20260714"
IMAGE_FILES = ("checkpoint.img", "pages_meta.img", pages_file.NAME)
BACKGROUND_BYTES = 32 << 20  # Fewer pages are loaded by the time that gVisor's own state is.
LOOPBACK = {
    "Name": "lo",
    "Addresses": [{"Address": "127.0.0.1", "PrefixLen": 8}, {"Address": "::1", "PrefixLen": 128}],
    "Routes": [
        {"Destination": {"IP": address, "Mask": base64.b64encode(mask).decode()}}
        for address, mask in (("127.0.0.0", b"\xff\0\0\0"), ("::1", b"\xff" * 16))
    ],
}


class SocketContainer(Container):
    """A container driven by the socket calls of release 20240729, most of which current ones share."""

    bytes_loaded_later = 0  # The size of its pages, if `restore` returns before they are all loaded.

    async def start(self) -> None:
        await self._set_up_loopback()
        await self.call("containerManager.StartRoot", NAME)

    async def restore(self, ram_dir: Path) -> None:
        self.ipv6_addresses = ipv6_addresses(self.ipv6_addresses, ram_dir)
        await self._set_up_loopback()
        options = {"HavePagesFile": True, "Background": self.bytes_loaded_later > 0}
        await self._transfer("containerManager.Restore", options, ram_dir, os.O_RDONLY)

    async def pause(self) -> None:
        await self.call("containerManager.Pause", None)

    async def resume(self) -> None:
        await self.call("containerManager.Resume", None)

    async def prepare_checkpoint(self, ram_dir: Path, size: int) -> None:
        await asyncio.to_thread(pages_file.preallocate, ram_dir, size)

    async def checkpoint(self, ram_dir: Path) -> None:
        options = {"metadata": {"compression": "none"}, "have_pages_file": True, "Resume": True}
        await self._transfer("containerManager.Checkpoint", options, ram_dir, os.O_RDWR | os.O_CREAT)
        store_ipv6_addresses(self.ipv6_addresses, ram_dir)

    async def _set_up_loopback(self) -> None:
        await self.call("Network.CreateLinksAndRoutes", {"LoopbackLinks": [self._loopback()]})

    def _loopback(self, *more: object) -> dict[str, Any]:
        ipv6 = [{"Address": address, "PrefixLen": 128} for address in self.ipv6_addresses]
        return LOOPBACK | {"Addresses": [*LOOPBACK["Addresses"], *more, *ipv6]}

    async def _transfer(self, method: str, options: dict[str, Any], ram_dir: Path, flags: int) -> None:
        with ExitStack() as stack:
            files = [
                stack.enter_context(io.FileIO(os.open(ram_dir / name, flags, 0o666))) for name in IMAGE_FILES
            ]
            await self.call(method, options, [file.fileno() for file in files], TRANSFER_SECONDS)


class CurrentContainer(SocketContainer):
    """The socket calls of 20260714 and later, whose restore rebuilds the network from the last links given.

    The command line gives it the loopback addresses alone, which would end every connection to the outside.
    """

    async def add_outside_addresses(self) -> None:
        # On one link. With two, about one restore in eight fails to route a local connection, and closes it.
        link = self._loopback(*OUTSIDE_LINK["Addresses"])
        await self.call("containerManager.SetNetworkArgs", {"LoopbackLinks": [link]})

    async def restore(self, ram_dir: Path) -> None:
        if (size := pages_file.size(ram_dir)) > BACKGROUND_BYTES:
            self.bytes_loaded_later = size
        await super().restore(ram_dir)

    async def wait_for_pages(self) -> None:
        """Wait for `bytes_loaded_later`, as a checkpoint does by itself. A freeze can hold it up for ever."""
        await self.call("containerManager.WaitRestore", None, deadline=math.inf)

    async def _set_up_loopback(self) -> None:
        """Send the link again if the actor has IPv6 addresses, which were unknown when it was first sent."""
        if self.ipv6_addresses:
            await self.add_outside_addresses()


def container_for(build: Runsc, folder: Path, short_folder: Path) -> Container:
    if build.version == KNOWN_RELEASE:
        return SocketContainer(build, folder, short_folder)
    if build.version >= CURRENT_VERSION:
        return CurrentContainer(build, folder, short_folder)
    return Container(build, folder, short_folder)
