"""Real clusters for tests: one for the whole run, and private ones."""

import os
import secrets
import subprocess
import sys
from contextlib import suppress

import pytest

import substrate
from substrate.client.endpoint import Endpoint
from substrate.cluster.launch import ThrowawayCluster
from substrate.provision.cache import remove_tree


class Cluster:
    """`with Cluster(home, **settings)`. Leaving suspends everything, so it can be entered again."""

    def __init__(self, home, **settings):
        self.home = home
        self.settings = {"workers": 2, "slots": 2, "allow_loopback": True} | settings
        # So that a few actors are enough to make the scheduler park some.
        self.settings.setdefault("max_residents", self.settings["slots"] or None)

    def __enter__(self):
        self._running = ThrowawayCluster(home=self.home, **self.settings).__enter__()
        self.process, self.addresses = self._running.process, self._running.addresses
        self.endpoint = Endpoint.of_home(self.home)
        return self

    def __exit__(self, *failure):
        try:
            self._running.__exit__(*failure)
        except substrate.SuspendFailed:
            if not failure[0]:
                raise

    @property
    def environ(self):
        return ax_environ(self.home)

    def connect(self, atespace="default"):
        return substrate.connect(self.endpoint.server, token=self.endpoint.token, atespace=atespace)

    def ax(self, *arguments, **options):
        return ax(self.home, *arguments, **options)


def ax_environ(home):
    inherited = {name: value for name, value in os.environ.items() if name not in ("AX_SERVER", "AX_TOKEN")}
    return inherited | {"AX_HOME": str(home)}


def ax(home, *arguments, input=None, check=True, timeout=120, env=None):
    """Run the command. Its output is text, unless `input` is bytes."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", "ax_api", *map(str, arguments)],
        env=ax_environ(home) | (env or {}),
        input="" if input is None else input,
        text=not isinstance(input, bytes),
        capture_output=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, f"ax {arguments} exited with {done.returncode}: {done.stderr}"
    return done


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    home = tmp_path_factory.mktemp("cluster")
    with Cluster(home) as running:
        yield running
        running.ax("down", "--force")
    for folder in ("cache", "store"):
        remove_tree(home / folder)


@pytest.fixture
def atespace():
    return f"t-{secrets.token_hex(4)}"


@pytest.fixture
def client(cluster, atespace):
    with cluster.connect(atespace) as connected:
        yield connected
        for actor in connected.actors():
            with suppress(substrate.NotFound):
                actor.delete()
