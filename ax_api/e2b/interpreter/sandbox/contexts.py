"""A context: one Jupyter kernel, which runs one cell at a time."""

from __future__ import annotations

import asyncio
import queue
import tempfile
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress

from jupyter_client.manager import AsyncKernelManager

from . import events
from .events import Event
from .languages import Language

POLL_SECONDS = 0.5
KEEPALIVE_SECONDS = 5
START_SECONDS = 240


class KernelDied(Exception):
    pass


class _Manager(AsyncKernelManager):
    command: list[str]

    def format_kernel_cmd(self, extra_arguments: list[str] | None = None) -> list[str]:
        return [*self.command, "-f", self.connection_file]


class Kernel:
    """One process, on Unix sockets so that it opens no port. Once it has stopped it stays so."""

    def __init__(self, language: Language) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="kernel-")
        self._manager = _Manager(transport="ipc", connection_file=f"{self._folder.name}/kernel.json")
        self._manager.command = language.command
        self._stopped = False
        self.given_variables: dict[str, str] = {}

    async def start(self, cwd: str) -> None:
        await self._manager.start_kernel(cwd=cwd)
        self._client = self._manager.client()
        self._client.start_channels(stdin=False, hb=False, control=False)
        await self._client.wait_for_ready(START_SECONDS)

    async def is_alive(self) -> bool:
        return not self._stopped and bool(await self._manager.is_alive())

    async def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            await self._manager.shutdown_kernel(now=True)
            self._folder.cleanup()

    def close(self) -> None:
        """Close our sockets, once nothing reads them."""
        self._client.stop_channels()

    async def run(self, code: str, cell: Cell | None = None) -> None:
        """Run a cell to its end. With no `cell` the code is ours, and leaves no output or history."""
        id = self._client.execute(code, silent=cell is None, allow_stdin=False, stop_on_error=False)
        interrupt_at, now = None, asyncio.get_running_loop().time
        while True:
            if cell and cell.abandoned and interrupt_at is not None and now() >= interrupt_at:
                await self._manager.interrupt_kernel()
                interrupt_at = now() + KEEPALIVE_SECONDS
            try:
                message = await self._client.get_iopub_msg(timeout=POLL_SECONDS)
            except queue.Empty:
                if not await self.is_alive():
                    raise KernelDied from None
                continue
            if message["parent_header"].get("msg_id") != id:
                continue
            if message["content"].get("execution_state") == "idle":
                break
            interrupt_at = interrupt_at or now()  # The kernel ignores an interrupt until it has begun.
            if cell and (event := events.of_message(message["msg_type"], message["content"])):
                cell.add(event)
        with suppress(queue.Empty):  # Replies say nothing new, but must not pile up.
            while await self._client.get_shell_msg(timeout=0):
                pass


class Cell:
    """A cell's events. They are queued here, since a kernel drops what is not read at once."""

    def __init__(self) -> None:
        self.abandoned = False
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()

    def add(self, event: Event | None) -> None:
        """None is the end."""
        if not self.abandoned:
            self._events.put_nowait(event)

    async def next(self) -> Event | None:
        try:
            return await asyncio.wait_for(self._events.get(), KEEPALIVE_SECONDS)
        except TimeoutError:
            return {"type": "keepalive"}


class Context:
    def __init__(self, language: Language, cwd: str, spawn: Callable[..., object]) -> None:
        """`spawn` runs a coroutine to its end, whatever becomes of the request that began it."""
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self._spawn = spawn
        self._kernel: Kernel | None = None
        self._running = asyncio.Lock()
        self._removed = False

    async def prepare(self, code: str = "") -> None:
        """Start the kernel if none runs, and have it run `code` silently."""
        async with self._running:
            await (await self._live_kernel()).run(code)

    async def restart(self) -> None:
        if self._kernel:
            await self._kernel.stop()
        await self.prepare()

    async def remove(self) -> None:
        self._removed = True
        if self._kernel:
            await self._kernel.stop()
        async with self._running:
            await self._discard_kernel()

    async def run(
        self, code: str, lasting: dict[str, str], variables: dict[str, str]
    ) -> AsyncGenerator[Event, None]:
        """The cell's events. Closing this early interrupts the cell, and keeps the kernel.

        `lasting` are the sandbox's environment variables, and `variables` those of this cell alone.
        """
        self._spawn(self._execute(code, lasting, variables, cell := Cell()))
        try:
            while event := await cell.next():
                yield event
        finally:
            cell.abandoned = True

    async def _execute(
        self, code: str, lasting: dict[str, str], variables: dict[str, str], cell: Cell
    ) -> None:
        try:
            async with self._running:
                kernel = await self._live_kernel()
                if lasting and lasting != kernel.given_variables:
                    await kernel.run(self.language.variables(lasting)[0])
                    kernel.given_variables = lasting
                setting, undoing = self.language.variables(variables)
                if variables:
                    await kernel.run(setting)
                if not cell.abandoned:
                    await kernel.run(code, cell)
                if variables:
                    await kernel.run(undoing)
        except KernelDied:
            cell.add(events.error("KernelDied", "the context's process ended, and its variables are lost"))
        except Exception as error:
            cell.add(events.error(type(error).__name__, f"the interpreter failed: {error}"))
        finally:
            cell.add(None)

    async def _live_kernel(self) -> Kernel:
        if self._removed:
            raise KernelDied
        if not (self._kernel and await self._kernel.is_alive()):
            await self._discard_kernel()
            await (kernel := Kernel(self.language)).start(self.cwd)
            self._kernel = kernel
        return self._kernel

    async def _discard_kernel(self) -> None:
        if kernel := self._kernel:
            self._kernel = None
            await kernel.stop()
            kernel.close()
