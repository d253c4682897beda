"""Two Ray nodes, each in network and mount namespaces of its own, with one cable and no default route.

The machine gets no address on that network. Relays carry sockets in and out: clients reach each node's
server, and the nodes reach Redis and S3 at the first node's address.
"""

import os
import secrets
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx
import psutil

import substrate
from bench.chaos.namespace import Namespace
from bench.chaos.relay import Relay
from bench.chaos.rig import AX_UP, await_up, descendants
from bench.seaweed import free_ports
from substrate.cluster.ray_runtime import DRIVER_SETTINGS, PRIVATE_SETTINGS
from substrate.cluster.redis_server import RedisServer
from substrate.provision.cache import cache_dir, remove_tree
from substrate.provision.programs import runsc
from substrate.system.child_process import ChildProcess
from substrate.system.socket_paths import short_folder
from tests.faults.ray_node import PORT as RAY_PORT
from tests.support.programs import alive
from tests.support.runsc import copy_build

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
REDIS_PORT, S3_PORT, PROXY_PORT = 6379, 9000, 8003


class Node:
    def __init__(self, site, address, outside, namespace):
        self.site, self.address, self.outside, self.namespace = site, address, outside, namespace
        self.folder = site.folder / address
        self.ray = self.server = None
        (self.folder / "own" / "cache").mkdir(parents=True)
        (self.folder / "own" / "ray_bootstrap_config.yaml").write_text("{}")
        copy_build(runsc(), self.folder / "own" / "gvisor")
        # Both nodes use the same path, and each finds its own folder there.
        namespace.run("mount", "--bind", self.folder / "own", site.own)
        namespace.run("ip", "link", "set", "lo", "up")

    def start_ray(self):
        """Its workers see neither the other node's files, nor a server's, nor the machine's cache."""
        own = self.site.own
        hide = 'mount -t tmpfs none "$1" && mount -t tmpfs none "$2" && shift 2 && exec "$@"'
        script = (sys.executable, "-P", Path(__file__).with_name("ray_node.py"), own, self.address, HEAD)
        with (self.folder / "ray.log").open("ab") as log:
            self.ray = subprocess.Popen(
                self.namespace.command(
                    "unshare", "--mount", "sh", "-c", hide, "-", self.site.folder, cache_dir(), *script
                ),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=self.site.environ | {"AX_CACHE": f"{own}/cache", "AX_RUNSC": f"{own}/gvisor/runsc"},
                start_new_session=True,
            )
        assert self.ray.stdout.readline(), (self.folder / "ray.log").read_text()

    def stop_ray(self):
        if self.ray:
            self.ray.communicate()
            self.ray = None

    def launch_server(self, **settings):
        site = self.site
        settings = {
            "home": self.folder / "home",
            "cache": cache_dir(),
            "ray": f"{HEAD}:{RAY_PORT}",
            "redis": f"redis://{HEAD}:{REDIS_PORT}",
            "store": site.store,
            "key_file": site.folder / "key",
            "secrets_dir": site.folder / "secrets",
            "workers": 1,
            "slots": 2,
            "python_actors": "on",
            "listen": f"127.0.0.1:{site.api_port}",
            "router_listen": f"127.0.0.1:{site.router_port}",
            "proxy_listen": f"127.0.0.1:{PROXY_PORT}",
        } | settings
        settings.setdefault("max_residents", settings["slots"])
        environ = {f"AX_{name.upper()}": str(value) for name, value in settings.items()}
        if (
            self is site.other
        ):  # A driver looks for a raylet among the machine's processes, and prefers a head.
            (heads,) = descendants(site.head.ray.pid, "raylet")
            self.namespace.run("mount", "--bind", os.devnull, f"/proc/{heads.pid}/cmdline")
        self.server = ChildProcess(
            self.namespace.command(*AX_UP),
            log=self.folder / "server.log",
            cwd=self.folder,
            env=site.environ | site.s3_environ | environ,
        )

    def start_server(self, **settings):
        self.launch_server(**settings)
        await_up(self.server)

    def stop_server(self):
        self.server.stop(grace=60)
        self.server = None

    def kill_server(self):
        if self.server:
            family = descendants(self.server.pid) if self.server.running() else []
            if family:
                os.kill(self.server.pid, signal.SIGKILL)
            self.stop_server()
            for driver in alive(family):
                with suppress(psutil.NoSuchProcess):
                    driver.kill()

    def connect(self):
        token = (self.folder / "home" / "token").read_text().strip()
        return substrate.connect(f"{self.outside}:{self.site.api_port}", token=token)

    @property
    def from_outside(self):
        return {"AX_SERVER": f"{self.outside}:{self.site.api_port}"}

    def is_healthy(self):
        try:
            url = f"http://{self.outside}:{self.site.api_port}/healthz"
            return httpx.get(url, trust_env=False).status_code == 200
        except httpx.TransportError:
            return False

    def dial(self, port):
        line = self.namespace.socket()
        if line.connect_ex(("127.0.0.1", port)):
            line.close()
            raise ConnectionRefusedError
        return line


class Site:
    def __init__(self, s3, folder):
        self.folder, self.store, self._s3 = folder, s3.url(), s3
        self.s3_environ = s3.environ | {"AWS_ENDPOINT_URL": f"http://{HEAD}:{S3_PORT}"}
        self.api_port, self.router_port = free_ports(2)

    def __enter__(self):
        with ExitStack() as cleanup:
            self.own = short_folder(self.folder)
            cleanup.callback(self.own.rmdir)
            (self.folder / "key").write_text(secrets.token_hex(32))
            (self.folder / "secrets").mkdir()
            self.environ = self._ray_settings() | {
                "PATH": os.environ["PATH"] + ":/usr/sbin",
                "AX_RUNSC": os.environ["AX_RUNSC"],
                "HOME": str(self.own),
            }
            first = Namespace(network=True)
            cleanup.callback(first.close)
            second = Namespace(network=True, beside=first)
            cleanup.callback(second.close)
            first.run(
                "ip", "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", second.pid
            )
            self.head, self.other = (
                Node(self, HEAD, "127.0.0.2", first),
                Node(self, OTHER, "127.0.0.3", second),
            )
            for node in (self.head, self.other):
                for folder in ("cache", "gvisor"):
                    cleanup.callback(remove_tree, node.folder / "own" / folder)
                node.namespace.run("ip", "address", "add", f"{node.address}/24", "dev", "cable")
                node.namespace.run("ip", "link", "set", "cable", "up")
                assert "default" not in node.namespace.run("ip", "route")
                for port in (self.api_port, self.router_port):
                    door = socket.create_server((node.outside, port))
                    cleanup.callback(Relay(door, lambda node=node, port=port: node.dial(port)).close)
            self._offer_services(cleanup)
            for node in (self.head, self.other):
                cleanup.callback(node.stop_ray)
            for node in (self.head, self.other):
                cleanup.callback(node.kill_server)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def set_cable(self, state):
        self.head.namespace.run("ip", "link", "set", "cable", state)

    def ask_ray(self, expression):
        """What a Python expression gives, with `gcs` as a client of Ray's head."""
        program = f"import ray; gcs = ray._raylet.GcsClient(address='{HEAD}:{RAY_PORT}'); print({expression})"
        command = self.head.namespace.command(sys.executable, "-P", "-c", program)
        return subprocess.run(command, env=self.environ, check=True, stdout=subprocess.PIPE, text=True).stdout

    def _ray_settings(self):
        settings = DRIVER_SETTINGS | PRIVATE_SETTINGS | {"RAY_AUTH_TOKEN": secrets.token_hex(16)}
        del settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
        # Ray ends a node that it has declared dead, and ours must come back after a cut.
        return settings | {"RAY_health_check_failure_threshold": "100", "AWS_EC2_METADATA_DISABLED": "true"}

    def _offer_services(self, cleanup):
        redis = RedisServer(self.folder / "redis")
        redis.start()
        cleanup.callback(redis.stop)

        def dial_redis():
            line = socket.socket(socket.AF_UNIX)
            line.connect(unquote(redis.url.removeprefix("unix://")))
            return line

        s3 = urlsplit(self._s3.endpoint)
        services = {REDIS_PORT: dial_redis, S3_PORT: lambda: socket.create_connection((s3.hostname, s3.port))}
        for port, dial in services.items():
            door = self.head.namespace.socket()
            door.bind((HEAD, port))
            door.listen(128)
            cleanup.callback(Relay(door, dial).close)
