"""One node of a `Site`: Ray and a server, in network and mount namespaces of their own."""

from __future__ import annotations

import os
import shutil
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import httpx

import substrate
from bench.chaos.namespace import Namespace
from bench.chaos.rig import AX_UP, await_up, descendants
from bench.chaos.subject import retry
from bench.joined import ray_node
from substrate.client.blocking import Client
from substrate.provision.cache import cache_dir
from substrate.provision.gvisor import files_of
from substrate.provision.programs import runsc
from substrate.system.child_process import ChildProcess, signal_all

if TYPE_CHECKING:
    from bench.joined.site import Site

STOP_SECONDS = 60


def copy_runsc(folder: Path) -> Path:
    """Copies the build in use, and returns the path of the copy's runsc."""
    for name, source in files_of(runsc().path).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, folder / name)
    return folder / "runsc"


class Node:
    """Other nodes reach it at `address`. The machine reaches its server at `outside`, on loopback."""

    def __init__(self, site: Site, number: int, address: str, namespace: Namespace) -> None:
        self.site, self.address, self.namespace = site, address, namespace
        self.outside, self._cable = f"127.0.0.{number + 1}", f"node{number}"
        self.folder = site.folder / address
        self.ray: subprocess.Popen[bytes] | None = None
        self.server: ChildProcess | None = None
        (self.folder / "own" / "cache").mkdir(parents=True)
        (self.folder / "own" / "ray_bootstrap_config.yaml").write_text("{}")
        copy_runsc(self.folder / "own" / "gvisor")
        # All nodes use the same path, and each finds its own folder there.
        namespace.run("mount", "--bind", self.folder / "own", site.own)
        peer = ("peer", "name", "cable", "netns", namespace.pid)
        site.switch.run("ip", "link", "add", self._cable, "up", "master", "switch", "type", "veth", *peer)
        namespace.run("ip", "address", "add", f"{address}/24", "dev", "cable")
        for device in ("lo", "cable"):
            namespace.run("ip", "link", "set", device, "up")

    def set_cable(self, state: Literal["up", "down"]) -> None:
        self.site.switch.run("ip", "link", "set", self._cable, state)

    def start_ray(self) -> None:
        """Its workers see neither another node's files, nor a server's, nor the machine's cache."""
        site, own = self.site, self.site.own
        hide = 'mount -t tmpfs none "$1" && mount -t tmpfs none "$2" && shift 2 && exec "$@"'
        script = (sys.executable, "-P", ray_node.__file__, own, self.address, site.head.address)
        with (self.folder / "ray.log").open("ab") as log:
            self.ray = subprocess.Popen(
                self.namespace.command(
                    "unshare", "--mount", "sh", "-c", hide, "-", site.folder, cache_dir(), *script
                ),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=site.environ | {"AX_CACHE": f"{own}/cache", "AX_RUNSC": f"{own}/gvisor/runsc"},
                start_new_session=True,
            )
        if not (self.ray.stdout and self.ray.stdout.readline()):
            raise RuntimeError(f"Ray did not start: {(self.folder / 'ray.log').read_text()}")
        # A driver looks for its raylet among all the machine's processes.
        # One scan can miss it while its parent exits, and can list its forks after it.
        raylet = retry(partial(descendants, self.ray.pid, "raylet"), "the raylet is found")[0]
        for other in site.nodes:
            if other is not self:
                other.namespace.run("mount", "--bind", os.devnull, f"/proc/{raylet.pid}/cmdline")

    def stop_ray(self) -> None:
        if self.ray:
            self.ray.communicate()
            self.ray = None

    def launch_server(self, **settings: object) -> ChildProcess:
        settings = self.site.settings | {"home": self.folder / "home"} | settings
        settings.setdefault("max_residents", settings["slots"])
        environ = {f"AX_{name.upper()}": str(value) for name, value in settings.items()}
        self.server = ChildProcess(
            self.namespace.command(*AX_UP),
            log=self.folder / "server.log",
            cwd=self.folder,
            env=self.site.environ | self.site.s3_environ | environ,
        )
        return self.server

    def start_server(self, **settings: object) -> None:
        await_up(self.launch_server(**settings))

    def stop_server(self) -> None:
        if self.server:
            self.server.stop(grace=STOP_SECONDS)
            self.server = None

    def kill_server(self) -> None:
        if self.server and self.server.running():
            family = descendants(self.server.pid)
            os.kill(self.server.pid, signal.SIGKILL)
            signal_all(family, signal.SIGKILL)
        self.stop_server()

    def log(self) -> str:
        """What its servers have logged."""
        log = self.folder / "home" / "logs" / "server.log"
        return log.read_text() if log.exists() else ""

    @property
    def api(self) -> str:
        return f"{self.outside}:{self.site.api_port}"

    @property
    def token(self) -> str:
        return (self.folder / "home" / "token").read_text().strip()

    def connect(self) -> Client:
        return substrate.connect(self.api, token=self.token)

    def is_healthy(self) -> bool:
        try:
            return httpx.get(f"http://{self.api}/healthz", trust_env=False).status_code == 200
        except httpx.TransportError:
            return False

    def dial(self, port: int) -> socket.socket:
        """A connection to the node's own loopback."""
        line = self.namespace.socket()
        if line.connect_ex(("127.0.0.1", port)):
            line.close()
            raise ConnectionRefusedError
        return line
