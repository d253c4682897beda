"""Fixtures for real servers. Each starts on first use and serves the whole run."""

import os

import pytest
import redis

from substrate.cluster.redis_server import RedisServer


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def redis_url(shared_redis):
    """The URL of an empty Redis, with no client left from an earlier test."""
    with redis.Redis.from_url(shared_redis.url) as client:
        client.client_kill_filter(skipme=True)
        client.flushall()
        client.script_flush()
    return shared_redis.url


@pytest.fixture(scope="session")
def s3():
    """SeaweedFS, with the AWS_ variables set. `s3.url()` is a fresh `s3://bucket/prefix`."""
    from bench.seaweed import seaweed  # Only the tests that need boto3 wait for its import.

    with seaweed() as server:
        os.environ.update(server.environ)
        yield server
