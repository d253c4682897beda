"""A sandbox that is started before its actor is known, as far as it can go without running any program.

A new one boots its guest. A restored one is complete, and paused. runsc cannot restore into a pause, so its
file server, the gofer, is stopped meanwhile. The restore first needs that once it has loaded every task and
before it starts any, and a pause at that moment lasts.
"""

from __future__ import annotations

import asyncio
import fcntl
import os
import termios
from contextlib import ExitStack, suppress

import psutil

from snapshot import Checkout
from substrate.guest import frames
from substrate.system import syscalls
from substrate.worker.sandbox import SandboxError
from substrate.worker.sandbox.gvisor.runsc import COMMAND_SECONDS, Container
from substrate.worker.sandbox.gvisor.sandbox import GvisorSandbox

POLL_SECONDS = 0.02
MARK = "unclaimed"  # This file in its folder tells a spare from an actor's sandbox, or from a leaked one.


class SpareSandbox:
    def __init__(self, sandbox: GvisorSandbox, container: Container) -> None:
        self.sandbox, self._container = sandbox, container
        self._paused = False

    async def prepare(self, checkout: Checkout, ipv6_addresses: set[str]) -> None:
        """Start it and freeze it. After an error, `destroy` must follow."""
        (self._container.folder / MARK).touch()
        async with asyncio.timeout(COMMAND_SECONDS):
            if checkout.ram_dir:
                await self._restore_paused(checkout, ipv6_addresses)
                has_worked = self.sandbox.watch_progress()
                while has_worked():  # It makes its host processes, and may still be loading pages.
                    await asyncio.sleep(POLL_SECONDS)
            else:
                await self.sandbox.run(checkout, ipv6_addresses)
                await self._wait_for_guest()
        self.sandbox.memory()  # The first measurement has to search for the memory file.
        self.sandbox.freeze()

    def is_alive(self) -> bool:
        return self.sandbox.is_alive()

    async def release(self) -> None:
        """Let it run. From here on it is like any other sandbox."""
        (self._container.folder / MARK).unlink()
        self.sandbox.thaw()
        if self._paused:
            await self._container.call("containerManager.Resume", None)

    async def destroy(self) -> None:
        await self.sandbox.destroy()

    async def _wait_for_guest(self) -> None:
        channel, decoder = self.sandbox.channel, frames.Decoder()
        channel.setblocking(False)
        channel.send(frames.encode(frames.PROBE))
        while data := await asyncio.get_running_loop().sock_recv(channel, frames.MAX_DATA):
            if decoder.feed(data):
                return
        raise SandboxError(f"its guest did not start. {self.sandbox.error_output()}")

    async def _restore_paused(self, checkout: Checkout, ipv6_addresses: set[str]) -> None:
        try:
            (gofer := psutil.Process(self._container.gofer_pid())).suspend()
            while gofer.status() != psutil.STATUS_STOPPED:
                await asyncio.sleep(0.001)
        except psutil.Error as error:
            raise SandboxError(f"its gofer has ended: {error}") from None
        restore = asyncio.create_task(self.sandbox.run(checkout, ipv6_addresses))
        try:
            while not _has_request(gofer):
                if (await asyncio.wait([restore], timeout=POLL_SECONDS))[0]:
                    raise SandboxError(
                        f"its restore was not held: {restore.exception() or 'it went through'}"
                    )
            await self._container.call("containerManager.Pause", None)
            self._paused = True
        finally:
            if not self._paused:
                self.sandbox.kill()
            with suppress(psutil.NoSuchProcess):
                gofer.resume()  # One that stayed stopped would never end.
            await asyncio.gather(restore, return_exceptions=not self._paused)


def _has_request(gofer: psutil.Process) -> bool:
    """Whether a request waits on one of its connections to the sandbox."""
    lists = [word.partition("=")[2] for word in gofer.cmdline() if word.startswith("--io-fds=")]
    with ExitStack() as opened:
        opened.callback(os.close, handle := syscalls.pidfd_open(gofer.pid))
        for number in map(int, ",".join(lists).split(",")):
            opened.callback(os.close, connection := syscalls.pidfd_getfd(handle, number))
            if any(fcntl.ioctl(connection, termios.FIONREAD, bytes(4))):  # The count of unread bytes.
                return True
    return False
