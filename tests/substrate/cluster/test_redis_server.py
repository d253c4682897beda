import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
import redis

from substrate.cluster.redis_server import RedisServer
from substrate.errors import SetupError
from substrate.provision.programs import redis_server
from tests.support.processes import alive, survivors

OWNER = """
import pathlib, signal, sys, redis
from substrate.cluster.redis_server import RedisServer
signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
server = RedisServer(pathlib.Path(sys.argv[1]))
server.start()
redis.Redis.from_url(server.url).set("key", "kept")
print(server.pid, flush=True)
sys.stdin.read()
"""


@contextmanager
def running(directory):
    server = RedisServer(directory)
    with ThreadPoolExecutor(1) as thread:  # It must outlive the thread that starts it.
        thread.submit(server.start).result()
    try:
        with redis.Redis.from_url(server.url, decode_responses=True) as client:
            yield server, client
    finally:
        server.stop()


@pytest.mark.parametrize("name", ["r", "a b?#%é'\"", "deep/" * 30])
def test_data_outlasts_a_restart_wherever_it_lives(tmp_path, name, monkeypatch):
    monkeypatch.setenv("LC_ALL", "xx_YY.UTF-8")
    with running(tmp_path / name) as (first, client):
        client.set("key", "kept")
        url, process = first.url, psutil.Process(first.pid)
        family = [process, *process.children()]
    assert survivors(family) == []
    with running(tmp_path / name) as (second, client):
        assert (second.url, client.get("key")) == (url, "kept")


def test_it_is_durable_and_private(tmp_path):
    with running(tmp_path) as (server, client):
        assert client.config_get("appendonly", "appendfsync") == {
            "appendonly": "yes",
            "appendfsync": "always",
        }
        assert psutil.Process(server.pid).net_connections("inet") == []
        assert tmp_path.stat().st_mode & 0o077 == 0


def test_a_second_owner_is_refused_and_harms_nothing(tmp_path):
    with running(tmp_path) as (_, client):
        with pytest.raises(SetupError, match="already uses"):
            RedisServer(tmp_path).start()
        assert client.ping()


def test_it_ignores_ctrl_c_but_ends_with_a_killed_owner(tmp_path):
    command = [sys.executable, "-c", OWNER, tmp_path]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as owner:
        server = psutil.Process(int(owner.stdout.readline()))
        os.killpg(owner.pid, signal.SIGINT)
        assert owner.stdout.readline() == b"interrupted\n"
        assert redis.Redis.from_url(RedisServer(tmp_path).url).ping()
        family = psutil.Process(owner.pid).children(recursive=True)
        assert server in family
        owner.kill()
    assert survivors(family) == []
    with running(tmp_path) as (_, client):
        assert client.get("key") == "kept"


def test_a_leftover_server_is_replaced_not_joined(tmp_path):
    command = [redis_server(), "--port", "0", "--unixsocket", "redis.sock", "--appendonly", "yes"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as leftover:
        try:
            next(line for line in leftover.stdout if b"ready to accept" in line.lower())
            with running(tmp_path) as (server, client):
                assert not alive(psutil.Process(leftover.pid))
                assert client.info()["process_id"] == server.pid
        finally:
            leftover.kill()


def test_damaged_data_is_reported_and_left_alone(tmp_path):
    with running(tmp_path) as (_, client):
        client.set("key", "kept")
    (log,) = tmp_path.glob("appendonlydir/*.incr.aof")
    log.write_bytes(damaged := b"damage" + log.read_bytes())
    with pytest.raises(SetupError, match="append only file"):
        RedisServer(tmp_path).start()
    assert log.read_bytes() == damaged
