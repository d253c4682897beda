"""Stops a sandbox at a consistent point for a snapshot, and writes its RAM image."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from scheduler.fleet import Busy, Gone, Reason
from snapshot import Checkout, Snapshots
from substrate.errors import SuspendFailed
from substrate.guest import frames
from substrate.worker.guest_channel import GuestChannel, Status
from substrate.worker.lifecycle import BeginCapture, Event, FinishCapture
from substrate.worker.node_disk import SAVE_HEADROOM, make_room
from substrate.worker.permits import Permits
from substrate.worker.sandbox import HoldsDeletedFiles, RetryableSaveError, Sandbox, SandboxError, Unsaveable

RETRY_PAUSES, RETRY_SECONDS = (0.02, 0.1, 0.3, 0.6, 1.2), 3


async def ask_guest(channel: GuestChannel, kind: int, payload: bytes = b"") -> Status:
    """Send PROBE or BARRIER, and raise the errors that the scheduler knows."""
    try:
        return await channel.ask(kind, payload)
    except TimeoutError:
        raise SuspendFailed("its guest does not answer") from None
    except ConnectionError as error:
        raise Gone(str(error)) from None


@dataclass
class Capture:
    """The first half of one save. It leaves the sandbox paused, or after a failure, to be resumed."""

    reason: Reason
    sandbox: Sandbox
    channel: GuestChannel
    checkout: Checkout
    snapshots: Snapshots
    permits: Permits
    cost: Callable[[], int]  # Of writing the image, in bytes.
    apply: Callable[[Event], Awaitable[None]]  # Takes a step of the lifecycle, and waits for its effects.
    lap: Callable[[str], None]  # Records that a timed step has ended.
    _has_begun: bool = False

    async def run(self) -> tuple[Status, Path | None]:
        """Returns the guest's status, and the RAM image's folder unless only files are wanted."""
        if self.reason is Reason.FILES:
            await self.apply(BeginCapture())
            status = await ask_guest(self.channel, frames.PROBE)
            await self.apply(FinishCapture(hold=True, files_only=True))
            await self.sandbox.quiesce_files()
            await asyncio.sleep(0.02)  # For a write that it had begun.
            return status, None
        captured = await self._write_with_retries()
        may_run_on = self.reason is Reason.CHECKPOINT and await self.checkout.capture_files()
        await self.apply(FinishCapture(hold=not may_run_on))
        return captured

    async def _write_with_retries(self) -> tuple[Status, Path]:
        deadline = time.monotonic() + RETRY_SECONDS
        for pause in RETRY_PAUSES:
            with suppress(RetryableSaveError):
                return await self._write_under_permit()
            await self.sandbox.proceed()
            self.channel.send(frames.encode(frames.PROCEED))
            await asyncio.sleep(pause)
            if time.monotonic() > deadline:  # Calls wait meanwhile, and a large image is slow to write.
                break
        return await self._write_under_permit()

    async def _write_under_permit(self) -> tuple[Status, Path]:
        async with self.permits.sandbox.permit(self.cost(), self.sandbox.watch_progress()):
            size = self.sandbox.memory() + self.sandbox.root_bytes()
            await make_room(self.snapshots, 2 * size + SAVE_HEADROOM, size + SAVE_HEADROOM)
            ram_dir = self.checkout.new_ram_dir()
            if self.reason is Reason.CHECKPOINT and not self._has_begun:
                await self.sandbox.prepare_save(ram_dir)
            self.lap("queue")
            if not self._has_begun:  # While it queued, it went on serving or stayed frozen.
                self._has_begun = True
                await self.apply(BeginCapture())
            try:
                return await self._write(ram_dir)
            except SandboxError as error:
                if isinstance(error, Unsaveable) or self.snapshots.free_bytes() < SAVE_HEADROOM:
                    raise
                raise Unsaveable(str(error)) from error  # Unless it has died, which resuming it finds out.

    async def _write(self, ram_dir: Path) -> tuple[Status, Path]:
        status = await ask_guest(self.channel, frames.BARRIER)
        if self.reason is Reason.IDLE and status.needs_timer_wakes:
            raise Busy("it may be waiting for a timer")
        if self.reason is Reason.EVICT and status.working:
            raise Busy("it is using CPU")
        if status.error:
            raise Unsaveable(status.error[:2000])
        self.lap("barrier")
        try:
            await self.sandbox.save(ram_dir)
        except HoldsDeletedFiles as refusal:
            ram_dir = await self._write_with_remedy(refusal)
        return status, ram_dir

    async def _write_with_remedy(self, refusal: HoldsDeletedFiles) -> Path:
        await self.sandbox.proceed()
        status = await ask_guest(self.channel, frames.BARRIER, msgspec.json.encode(refusal.remedy))
        if status.error:
            raise Unsaveable(f"{refusal}: {status.error[:2000]}")
        ram_dir = self.checkout.new_ram_dir()
        await refusal.save_again(ram_dir)
        return ram_dir
