"""`ax up` and every way to stop it, as a user runs them."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

import substrate
from bench.seaweed import free_ports
from substrate.cluster.launch import ANY_PORTS
from substrate.provision.cache import remove_tree
from tests.support.cluster import ax, ax_environ
from tests.support.programs import Counter, alive, eventually, family

SMALL = {f"AX_{name.upper()}": value for name, value in ANY_PORTS.items()} | {"AX_WORKERS": "1"}


@pytest.fixture
def home(tmp_path):
    home = tmp_path / "a home, with: odd characters"
    yield home
    if (home / "server").exists():
        ax(home, "down", "--force", check=False)
    remove_tree(home)


def in_foreground(home):
    command = [sys.executable, "-P", "-m", "ax_api", "up"]
    server = subprocess.Popen(
        command, env=ax_environ(home) | SMALL, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    assert "The cluster is up" in server.stdout.readline()
    return server


def assert_nothing_is_left(processes, home):
    eventually(lambda: not alive(processes), 30)
    assert home.parent.name not in Path("/proc/self/mountinfo").read_text()


def refusal(home, *arguments, **env):
    done = ax(home, "up", "--detach", *arguments, check=False, env=SMALL | env, timeout=60)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert not (home / "server").exists()
    return done.stderr


def test_state_survives_ax_down_ctrl_c_sigterm_and_a_wrong_key(home, tmp_path):
    ax(home, "up", "--detach", env=SMALL)
    assert home.stat().st_mode & 0o777 == 0o700
    with substrate.connect(home=home) as client:
        running, resting = Counter(client, "running"), Counter(client, "resting")
        running.visit(), resting.visit()
        resting.actor.suspend()
        host = urlsplit(running.actor.url(running.actor.info().spec.port)).netloc
        processes = family(client.cluster().pid)
    listening = [each.laddr.ip for process in alive(processes) for each in listeners(process)]
    assert listening and set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "already runs" in ax(home, "up", "--detach", check=False, env=SMALL).stderr
    ax(home, "down")
    assert_nothing_is_left(processes, home)

    (tmp_path / "other").write_text("k" * 64)
    assert "wrong encryption key" in refusal(home, "--key-file", tmp_path / "other")
    key = (home / "key").read_text()
    (home / "key").unlink()
    assert "needs the encryption key" in refusal(home)
    (home / "key").write_bytes(b"\xef\xbb\xbf" + key.strip().encode() + b"\r\n")  # As Notepad saves it.
    remove_tree(home / "cache")

    for stop in (signal.SIGINT, signal.SIGTERM):
        with in_foreground(home) as server, substrate.connect(home=home) as client:
            running.reconnect(client), resting.reconnect(client)
            eventually(lambda: running.actor.info().state == "Running")
            assert resting.actor.info().state == "Suspended"
            running.visit(), resting.visit()
            resting.actor.suspend()
            assert running.actor.info().rollbacks == 0
            router = f"http://127.0.0.1:{client.cluster().router_port}"
            assert "ate-tier" in httpx.head(router, headers={"host": host}, timeout=120).headers
            processes = family(server.pid)
            os.killpg(server.pid, stop)  # To the whole group, as a terminal does.
            assert server.wait(60) == 0
        assert_nothing_is_left(processes, home)

    with in_foreground(home) as server, substrate.connect(home=home) as client:
        running.reconnect(client)
        running.visit()
        processes = family(server.pid)
        server.kill()
    eventually(lambda: not alive(processes), 30)


def listeners(process):
    try:
        return [each for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
    except psutil.Error:
        return []


def test_a_port_in_use_is_named(home):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"{address}: the port is already in use" in refusal(home, "--router-listen", address)


def test_an_unreachable_store_is_named(home):
    keys = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
    endpoint = f"http://127.0.0.1:{free_ports(1)[0]}"
    assert "s3://nowhere" in refusal(home, "--store", "s3://nowhere/ax", AWS_ENDPOINT_URL=endpoint, **keys)


def test_an_unreachable_redis_is_named_without_its_password(home):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    complaint = refusal(home, "--redis", f"redis://:hunter2@{address}")
    assert address in complaint and "hunter2" not in complaint


def test_a_missing_or_old_runsc_is_named(home, tmp_path):
    runsc = tmp_path / "runsc"
    assert str(runsc) in refusal(home, AX_RUNSC=str(runsc))
    runsc.write_text("#!/bin/sh\necho runsc version 0.0~20221219.0\n")
    runsc.chmod(0o755)
    assert "20221219" in refusal(home, AX_RUNSC=str(runsc))
    examined = ax(home, "doctor", check=False, env={"AX_RUNSC": str(runsc)})
    assert examined.returncode == 1 and "FAIL  runsc" in examined.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--slots", "-1"], "--slots"),
        (["--max-residents", "0"], "--max-residents"),
        (["--memory", "lots"], "'lots' is not a size"),
        (["--listen", "8080"], "HOST:PORT"),
        (["--listen", "0.0.0.0:0"], "--tls-cert"),
        (["--store", "gs://bucket"], "gs://bucket"),
    ],
)
def test_a_bad_setting_is_named(home, arguments, cause):
    assert cause in refusal(home, *arguments)
