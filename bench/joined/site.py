"""Ray nodes in network namespaces, on one switch, with no default route.

The machine gets no address on that network. Relays carry sockets in and out: clients reach each node's
server, and the nodes reach Redis and S3 at the switch's address.
"""

from __future__ import annotations

import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ax_api.demo.fake_provider import Answer, Call, FakeProvider
from bench.chaos.namespace import Namespace
from bench.chaos.relay import Relay
from bench.chaos.rig import await_up
from bench.chaos.subject import retry
from bench.joined.node import Node
from bench.joined.ray_node import PORT as RAY_PORT
from bench.seaweed import S3Server, free_ports
from substrate.cluster.ray_runtime import DRIVER_SETTINGS, PRIVATE_SETTINGS
from substrate.cluster.redis_server import RedisServer
from substrate.provision.cache import cache_dir, remove_tree
from substrate.provision.programs import runsc
from substrate.system.socket_paths import short_folder

NETWORK = "10.77.0"
SERVICES, ELSEWHERE = f"{NETWORK}.100", f"{NETWORK}.200"  # Both are the switch's.
REDIS_PORT, S3_PORT, PROXY_PORT = 6379, 9000, 8003


def address_of(number: int) -> str:
    """Nodes count from 1."""
    return f"{NETWORK}.{number}"


class Site:
    """`with Site(...)` makes the network, and runs nothing on the nodes. `environ` is for Ray and servers."""

    def __init__(self, s3: S3Server, folder: Path, nodes: int = 2, environ: Mapping[str, str] = {}) -> None:
        self.folder, self._s3, self._count, self._environ = folder, s3, nodes, dict(environ)
        self.s3_environ = s3.environ | {"AWS_ENDPOINT_URL": f"http://{SERVICES}:{S3_PORT}"}
        self.api_port, self.router_port = free_ports(2)
        self.nodes: list[Node] = []
        self.relays: dict[str, Relay] = {}  # To "redis" and "s3".
        self.settings: dict[str, object] = {  # Of every server, unless its start says otherwise.
            "cache": cache_dir(),
            "ray": f"{address_of(1)}:{RAY_PORT}",
            "redis": f"redis://{SERVICES}:{REDIS_PORT}",
            "store": s3.url(),
            "key_file": folder / "key",
            "secrets_dir": folder / "secrets",
            "workers": 1,
            "slots": 2,
            "python_actors": "on",
            "listen": f"127.0.0.1:{self.api_port}",
            "router_listen": f"127.0.0.1:{self.router_port}",
            "proxy_listen": f"127.0.0.1:{PROXY_PORT}",
        }

    @property
    def head(self) -> Node:
        return self.nodes[0]

    def __enter__(self) -> Site:
        with ExitStack() as cleanup:
            self.own = short_folder(self.folder)
            cleanup.callback(self.own.rmdir)
            (self.folder / "key").write_text(secrets.token_hex(32))
            (self.folder / "secrets").mkdir()
            own = {"PATH": os.environ["PATH"] + ":/usr/sbin", "AX_RUNSC": str(runsc().path)}
            self.environ = _ray_settings() | own | {"HOME": str(self.own)} | self._environ
            self.switch = cleanup.enter_context(closing(Namespace(network=True)))
            self.switch.run("ip", "link", "add", "name", "switch", "up", "type", "bridge")
            self.switch.run("ip", "link", "set", "lo", "up")
            for address in (SERVICES, ELSEWHERE):
                self.switch.run("ip", "address", "add", f"{address}/24", "dev", "switch")
            for number in range(1, self._count + 1):
                self._add_node(number, cleanup)
            self._offer_services(cleanup)
            for node in self.nodes:
                cleanup.callback(node.stop_ray)
            for node in self.nodes:
                cleanup.callback(node.kill_server)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start(self, **settings: object) -> None:
        """Start Ray and a server on every node. The head's server leads."""
        self.settings |= settings
        head, *others = self.nodes
        head.start_ray()
        first = head.launch_server()
        for node in others:
            node.start_ray()
        retry(lambda: "leads the cluster" in head.log() or not first.running(), "the first server leads")
        for server in [first, *(node.launch_server() for node in others)]:
            await_up(server)

    @contextmanager
    def offered(self, server: tuple[str, int]) -> Iterator[tuple[str, int]]:
        """Where actors can reach a server of the machine's: not on a node, whose ports no rule opens."""
        with closing(self._relay(ELSEWHERE, 0, partial(socket.create_connection, server))) as relay:
            yield ELSEWHERE, relay.port

    @contextmanager
    def provider(self, script: Callable[[Call], Answer], key: str) -> Iterator[FakeProvider]:
        with (
            FakeProvider(script, key) as server,
            self.offered(("127.0.0.1", server.server_port)) as (address, port),
        ):
            server.url = f"http://{address}:{port}"
            yield server

    def ask_ray(self, expression: str) -> str:
        """What a Python expression gives, with `gcs` as a client of Ray's head."""
        client = f"ray._raylet.GcsClient(address='{self.settings['ray']}')"
        program = f"import ray; gcs = {client}; print({expression})"
        command = self.head.namespace.command(sys.executable, "-P", "-c", program)
        return subprocess.run(command, env=self.environ, check=True, stdout=subprocess.PIPE, text=True).stdout

    def _add_node(self, number: int, cleanup: ExitStack) -> None:
        namespace = cleanup.enter_context(closing(Namespace(network=True, beside=self.switch)))
        self.nodes.append(node := Node(self, number, address_of(number), namespace))
        for folder in ("cache", "gvisor"):
            cleanup.callback(remove_tree, node.folder / "own" / folder)
        for port in (self.api_port, self.router_port):
            door = socket.create_server((node.outside, port))
            cleanup.callback(Relay(door, partial(node.dial, port)).close)

    def _offer_services(self, cleanup: ExitStack) -> None:
        redis = RedisServer(self.folder / "redis")
        redis.start()
        cleanup.callback(redis.stop)

        def dial_redis() -> socket.socket:
            line = socket.socket(socket.AF_UNIX)
            line.connect(unquote(redis.url.removeprefix("unix://")))
            return line

        s3 = urlsplit(self._s3.endpoint)
        dial_s3 = partial(socket.create_connection, (s3.hostname, s3.port or 0))
        for name, port, dial in (("redis", REDIS_PORT, dial_redis), ("s3", S3_PORT, dial_s3)):
            self.relays[name] = cleanup.enter_context(closing(self._relay(SERVICES, port, dial)))

    def _relay(self, address: str, port: int, dial: Callable[[], socket.socket]) -> Relay:
        door = self.switch.socket()
        door.bind((address, port))
        door.listen(128)
        return Relay(door, dial)


def _ray_settings() -> dict[str, str]:
    settings = DRIVER_SETTINGS | PRIVATE_SETTINGS | {"RAY_AUTH_TOKEN": secrets.token_hex(16)}
    del settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
    # Ray ends a node that it has declared dead, and ours must come back after a cut.
    return settings | {"RAY_health_check_failure_threshold": "100", "AWS_EC2_METADATA_DISABLED": "true"}
