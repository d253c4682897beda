"""A sandbox that is started before its actor is known, as far as it can go without running any program.

A new one boots its guest. A restore is held at its last step, which is to open the sandbox's files: that
needs runsc's file server, the gofer, which is stopped. By then the RAM image is loaded, and no task has run.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress

import psutil

from snapshot import Checkout
from substrate.guest import frames
from substrate.worker.sandbox import SandboxError
from substrate.worker.sandbox.gvisor.runsc import COMMAND_SECONDS, Container
from substrate.worker.sandbox.gvisor.sandbox import GvisorSandbox

POLL_SECONDS, IDLE_POLLS = 0.025, 2
MARK = "unclaimed"  # This file in its folder tells a spare from an actor's sandbox, or from a leaked one.


class SpareSandbox:
    def __init__(self, sandbox: GvisorSandbox, container: Container) -> None:
        self.sandbox, self._container = sandbox, container
        self._held: tuple[psutil.Process, asyncio.Task[None]] | None = None  # The gofer, and the restore.

    async def prepare(self, checkout: Checkout, ipv6_addresses: set[str]) -> None:
        """Start it and freeze it. After an error, `destroy` must follow."""
        (self._container.folder / MARK).touch()
        async with asyncio.timeout(COMMAND_SECONDS):
            if checkout.ram_dir:
                await self._restore_until_held(checkout, ipv6_addresses)
            else:
                await self.sandbox.run(checkout, ipv6_addresses)
                await self._wait_for_guest()
                self.sandbox.memory()  # The first measurement has to search for the memory file.
        self.sandbox.freeze()

    def is_alive(self) -> bool:
        return self.sandbox.is_alive() and not (self._held and self._held[1].done())

    async def release(self) -> None:
        """Let it run. From here on it is like any other sandbox."""
        (self._container.folder / MARK).unlink()
        self.sandbox.thaw()
        await self._finish_restore()

    async def destroy(self) -> None:
        try:
            with suppress(SandboxError, OSError):
                self.sandbox.kill()
                await self._finish_restore()  # It fails now. A gofer that stayed stopped would never end.
        finally:
            await self.sandbox.destroy()

    async def _wait_for_guest(self) -> None:
        channel, decoder = self.sandbox.channel, frames.Decoder()
        channel.setblocking(False)
        channel.send(frames.encode(frames.PROBE))
        while data := await asyncio.get_running_loop().sock_recv(channel, frames.MAX_DATA):
            if decoder.feed(data):
                return
        raise SandboxError(f"its guest did not start. {self.sandbox.error_output()}")

    async def _restore_until_held(self, checkout: Checkout, ipv6_addresses: set[str]) -> None:
        try:
            (gofer := psutil.Process(self._container.gofer_pid())).suspend()
            while gofer.status() != psutil.STATUS_STOPPED:
                await asyncio.sleep(0.001)
        except psutil.Error as error:
            raise SandboxError(f"its gofer has ended: {error}") from None
        restore = asyncio.create_task(self.sandbox.run(checkout, ipv6_addresses))
        self._held = gofer, restore
        has_worked, idle_polls = self.sandbox.watch_progress(), 0
        while idle_polls < IDLE_POLLS:
            await asyncio.wait([restore], timeout=POLL_SECONDS)
            if restore.done():
                raise SandboxError(f"its restore was not held: {restore.exception() or 'it went through'}")
            idle_polls = 0 if has_worked() else idle_polls + 1

    async def _finish_restore(self) -> None:
        if self._held:
            (gofer, restore), self._held = self._held, None
            with suppress(psutil.NoSuchProcess):
                gofer.resume()
            await restore
