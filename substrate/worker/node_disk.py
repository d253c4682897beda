"""Keeps room on the node's disk, by dropping what the snapshot cache can do without."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress

from snapshot import SnapshotError, Snapshots

RESERVE_BYTES = 2 << 30
SAVE_HEADROOM = 256 << 20
MIN_FREE_BYTES, IDLE_POLL_SECONDS = 32 << 20, 1
PRUNE_SECONDS, MAX_PRUNE_SECONDS, PRUNE_SHARE = 30, 600, 0.01  # The share is of a core.


async def make_room(snapshots: Snapshots, wanted: int, needed: int = SAVE_HEADROOM) -> None:
    """Drop unused snapshots if the disk has under `wanted` bytes free.

    If it still has under `needed`, drop residents' RAM images too, which makes their next saves slower.
    """
    if snapshots.free_bytes() < wanted:
        await snapshots.drop_unused()
        await snapshots.drop_ram_images(min(wanted, needed) - snapshots.free_bytes())


async def keep_disk_free(snapshots: Snapshots) -> None:
    """Keeps a little of the disk free even while no actor runs: a Redis on it must record the next wake."""
    while True:
        await asyncio.sleep(IDLE_POLL_SECONDS)
        with suppress(SnapshotError):
            await make_room(snapshots, MIN_FREE_BYTES)


async def keep_pruning(snapshots: Snapshots) -> None:
    """Removes deleted actors' files from the cache. The larger the cache, the less often."""
    while True:
        began = time.monotonic()
        with suppress(SnapshotError):
            await snapshots.drop_forgotten()
        await asyncio.sleep(
            min(max(PRUNE_SECONDS, (time.monotonic() - began) / PRUNE_SHARE), MAX_PRUNE_SECONDS)
        )
