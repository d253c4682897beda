"""Fixtures for real servers. Each starts only if it is needed, and serves the whole run."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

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


@pytest.fixture(scope="session", autouse=True)
def start_s3(request):
    """SeaweedFS takes no writes for its first 15 s, so it starts beside the first tests if any needs it."""

    @functools.cache
    def start():
        from bench.seaweed import seaweed  # Only the runs that need boto3 wait for its import.

        return thread.submit(cleanup.enter_context, seaweed())

    with ExitStack() as cleanup, ThreadPoolExecutor(1) as thread:
        if any("s3" in item.fixturenames for item in request.session.items):
            start()
        yield start


@pytest.fixture(scope="session")
def s3(start_s3):
    """SeaweedFS, with the AWS_ variables set. `s3.url()` is a fresh `s3://bucket/prefix`."""
    server = start_s3().result()
    os.environ.update(server.environ)
    return server
