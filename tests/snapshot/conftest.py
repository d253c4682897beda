import pytest
from redis.asyncio import Redis

from snapshot import Repository, open_store
from substrate.storage.catalog import RedisCatalog
from tests.snapshot.rig import KEY, CountingStore, Rig


@pytest.fixture
async def redis(redis_url):
    async with Redis.from_url(redis_url) as client:
        yield client


@pytest.fixture
def s3_url(s3, monkeypatch):
    for name, value in s3.environ.items():
        monkeypatch.setenv(name, value)
    return s3.url()


@pytest.fixture
def store(request, tmp_path):
    on_s3 = getattr(request, "param", "directory") == "s3"
    return CountingStore(open_store(request.getfixturevalue("s3_url") if on_s3 else str(tmp_path / "store")))


@pytest.fixture
async def rig(store, redis, tmp_path):
    return Rig(await Repository.open(store, RedisCatalog(redis), KEY), tmp_path)
