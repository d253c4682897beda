"""A joined cluster under Ray's own autoscaler, whose fake provider starts nodes on this machine."""

import os
import secrets
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import unquote

import pytest

from bench.chaos.relay import Relay
from bench.chaos.rig import descendants
from substrate.cluster.ray_runtime import DRIVER_SETTINGS, PRIVATE_SETTINGS
from substrate.provision.cache import remove_tree
from substrate.provision.programs import runsc
from substrate.system.socket_paths import short_folder
from tests.faults.autoscaled_ray import ENVIRON
from tests.support.cluster import Cluster
from tests.support.programs import eventually


@pytest.fixture
def ray(tmp_path, monkeypatch):
    """The head's process, and its address."""
    settings = DRIVER_SETTINGS | PRIVATE_SETTINGS | ENVIRON | {"RAY_AUTH_TOKEN": secrets.token_hex(16)}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    folder = short_folder(tmp_path)
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    own = {"HOME": str(folder), "AX_CACHE": str(tmp_path / "cache"), "AX_RUNSC": str(runsc().path)}
    command = [sys.executable, "-P", Path(__file__).with_name("autoscaled_ray.py"), folder]
    with ExitStack() as cleanup:
        for made in (folder, tmp_path / "cache"):
            cleanup.callback(remove_tree, made)
        log = cleanup.enter_context((tmp_path / "ray.log").open("wb"))
        head = cleanup.enter_context(
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | own,
                start_new_session=True,
            )
        )
        eventually((folder / "address").exists, 120)
        yield head, (folder / "address").read_text()


def test_a_node_comes_for_a_queue_and_goes_when_idle_with_nothing_lost(ray, s3, redis_url, tmp_path):
    head, address = ray

    def dial_redis():
        line = socket.socket(socket.AF_UNIX)
        line.connect(unquote(redis_url.removeprefix("unix://")))
        return line

    door = socket.create_server(("127.0.0.1", 0))
    backends = {"ray": address, "redis": f"redis://127.0.0.1:{door.getsockname()[1]}", "store": s3.url()}
    (key := tmp_path / "key").write_text(secrets.token_hex(32))
    with (
        closing(Relay(door, dial_redis)),
        Cluster(
            tmp_path / "home", workers=1, slots=2, idle_node_timeout=2, key_file=key, **backends
        ) as cluster,
        cluster.connect() as client,
    ):

        def nodes():
            return len([each for each in descendants(head.pid, "raylet") if each.status() != "zombie"])

        (first,) = client.workers()
        *busy, late = [client.create(f"actor-{number}") for number in range(3)]
        with ThreadPoolExecutor() as threads:
            for actor in busy:
                threads.submit(actor.exec, ["sleep", "999"])
                eventually(
                    lambda actor=actor: b"sleep" in actor.exec(["sh", "-c", "cat /proc/*/comm"]).stdout
                )
            try:
                late.write_file("/tmp/in-memory", b"unsaved")
                assert nodes() == 2 and late.info().worker != first.name
            finally:
                for actor in busy:
                    actor.delete()

        eventually(lambda: nodes() == 1, 120)
        assert late.read_file("/tmp/in-memory") == b"unsaved"
        assert (late.info().worker, late.info().rollbacks) == (first.name, 0)
        late.delete()
