"""Restores a backup for a cluster that is down."""

from __future__ import annotations

import asyncio
from contextlib import ExitStack
from pathlib import Path

from snapshot import open_store
from substrate.cluster.backend_setup import remember, use_same_store
from substrate.cluster.home import Home, read_key
from substrate.cluster.redis_watcher import private_redis
from substrate.cluster.remembered import Remembered
from substrate.errors import SetupError
from substrate.model.error_mapping import as_user_error
from substrate.model.settings import Settings
from substrate.provision import Report
from substrate.storage.backend import connect_redis
from substrate.storage.backups.restore import restore_records


def restore(settings: Settings, file: Path, report: Report) -> str:
    """Load a backup into the cluster's Redis, and return its name."""
    home = Home(Path(settings.home))
    if not settings.key_file and not home.key_file.exists():
        raise SetupError(
            f"a backup needs the key that it was made with: put it in {home.key_file}, or give --key-file"
        )
    key = read_key(Path(settings.key_file or home.key_file))
    with home.claimed(), ExitStack() as cleanup:
        redis_url = settings.redis or cleanup.enter_context(private_redis(home.path / "redis", report)).url
        try:
            return asyncio.run(_restore(settings, file, redis_url, key))
        except Exception as error:
            raise as_user_error(error) or error from None


async def _restore(settings: Settings, file: Path, redis_url: str, key: bytes) -> str:
    if earlier := Remembered.read(settings.home):
        await use_same_store(settings, earlier)
    store = open_store(settings.store_url, instance_role=settings.instance_role)
    async with await connect_redis(redis_url) as redis:
        name = await restore_records(file, redis, store, key)
    await remember(settings, store)
    return name
