"""Opens a home's store and Redis, and refuses those of another cluster before anything is written to them."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from redis.asyncio import Redis

from snapshot import Collector, ObjectStore, Repository, WrongKey, check, open_store
from substrate.cluster.home import Home, read_key, write_durably
from substrate.cluster.remembered import FILE, Remembered
from substrate.errors import SetupError
from substrate.model.settings import Settings
from substrate.provision import Report
from substrate.storage.backend import Backend, connect_redis, redis_address
from substrate.storage.catalog import RedisCatalog

LAST_RESORT = "For another cluster, choose another AX_HOME, or delete %s"


async def open_backend(
    settings: Settings, redis_url: str, report: Report
) -> tuple[Backend, Redis, Repository]:
    """Open the store and Redis, and if that works, have the home remember them."""
    if earlier := Remembered.read(settings.home):
        await use_same_store(settings, earlier)
        await _require_same_redis(settings, earlier, redis_url)
        if settings.key_file:
            with _advising("If the key has moved, give --key-file"):
                read_key(Path(settings.key_file))
    backend, redis, repository = await _open(settings, redis_url)
    try:
        if earlier and _is_other_store(settings, earlier):
            report("Checking that the store has moved whole")
            await _require_whole_store(settings, earlier, repository)
        if earlier and settings.redis != earlier.redis:
            await _require_current_records(settings, earlier, repository)
        await remember(settings, repository.store)
    except BaseException:
        await redis.aclose()
        raise
    return backend, redis, repository


async def remember(settings: Settings, store: ObjectStore) -> None:
    now = Remembered.of(settings, await Repository.binding_of(store) or "")
    if now != Remembered.read(settings.home):
        write_durably(Path(settings.home, FILE), msgspec.json.format(msgspec.json.encode(now)).decode())


async def use_same_store(settings: Settings, earlier: Remembered) -> None:
    """Use the S3 endpoint that the home remembers, and refuse the store of another cluster."""
    earlier.export_endpoint(settings)
    if not _is_other_store(settings, earlier):
        return
    store = await asyncio.to_thread(open_store, settings.store_url, instance_role=settings.instance_role)
    if (found := await Repository.binding_of(store)) != earlier.binding:
        problem = "belongs to another cluster" if found else "holds no store"
        raise _other_store(settings, earlier, problem)


async def _open(settings: Settings, redis_url: str) -> tuple[Backend, Redis, Repository]:
    home = Home(Path(settings.home))
    key_file = Path(settings.key_file or home.key_file)
    if new_key := not settings.key_file and not key_file.exists():
        write_durably(key_file, secrets.token_hex(32))
    backend = Backend(redis_url, settings.store_url, read_key(key_file), settings.instance_role)
    try:
        return backend, *await backend.open()
    except WrongKey as error:
        if not new_key:
            raise SetupError(f"wrong encryption key in {key_file}: {error}") from None
        key_file.unlink()
        raise SetupError(
            f"the store {settings.store_url} needs the encryption key that it was made with: "
            f"put it in {key_file}, or give --key-file"
        ) from None


async def _require_same_redis(settings: Settings, earlier: Remembered, redis_url: str) -> None:
    if settings.redis == earlier.redis:
        if settings.redis:
            with _advising("If its address or its password has changed, give --redis"):
                await (await connect_redis(redis_url)).aclose()
        return
    async with await connect_redis(redis_url) as redis:
        found = (await RedisCatalog(redis).state()).binding
    if found != earlier.binding:
        problem = "holds another cluster's records" if found else "holds no records"
        raise _other_redis(settings, earlier, problem)


async def _require_whole_store(settings: Settings, earlier: Remembered, repository: Repository) -> None:
    catalog = repository.catalog
    async for snapshots in catalog.snapshots():
        places = await asyncio.gather(*map(catalog.locate, snapshots))
        published = [snapshot for snapshot, place in zip(snapshots, places, strict=True) if place]
        for damage in await check(repository, published, read_data=False):
            problem = f"is an old or incomplete copy of it ({damage.object}: {damage.problem})"
            raise _other_store(settings, earlier, problem)


async def _require_current_records(settings: Settings, earlier: Remembered, repository: Repository) -> None:
    restored = (await repository.catalog.state()).outdated
    if not restored and await Collector(repository).is_newer_than_records():
        raise _other_redis(settings, earlier, "holds an old copy of them")


def _is_other_store(settings: Settings, earlier: Remembered) -> bool:
    now = Remembered.of(settings, earlier.binding)
    return (now.store, now.s3_endpoint) != (earlier.store, earlier.s3_endpoint)


def _other_store(settings: Settings, earlier: Remembered, problem: str) -> SetupError:
    def shown(place: Remembered) -> str:
        url = place.store if "://" in place.store else str(Path(settings.home, place.store or "store"))
        return f"{url} at {place.s3_endpoint.rpartition('@')[2]}" if place.s3_endpoint else url

    return SetupError(
        f"the cluster in {settings.home} has its store in {shown(earlier)}, and "
        f"{shown(Remembered.of(settings, ''))} {problem}. Leave out --store, AX_STORE and AWS_ENDPOINT_URL "
        f"to use its own. To move the store, first copy all of it. {LAST_RESORT % Path(settings.home, FILE)}"
    )


def _other_redis(settings: Settings, earlier: Remembered, problem: str) -> SetupError:
    own = f"the Redis at {redis_address(earlier.redis)}" if earlier.redis else "its private Redis"
    return SetupError(
        f"the cluster in {settings.home} has its records in {own}, and the Redis at "
        f"{redis_address(settings.redis)} {problem}. Leave out --redis and AX_REDIS to use its own. To move "
        f"the records, use `ax backup` and `ax restore`. {LAST_RESORT % Path(settings.home, FILE)}"
    )


@contextmanager
def _advising(advice: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"{str(error).rstrip('.')}. {advice}") from None
