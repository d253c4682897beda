"""What the chaos run needs of a cluster, and an embedded one that can be hurt."""

from __future__ import annotations

import os
import re
import shutil
import signal
import socket
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import grpc
import psutil
from google.protobuf.message import Message

import substrate
from bench.chaos import hooks
from bench.chaos.history import Violation
from bench.chaos.namespace import Namespace
from bench.chaos.stores import MountedDirectory, RelayedS3
from bench.chaos.subject import PATIENCE_SECONDS
from bench.seaweed import S3Server, free_ports
from bench.sentinel import Replicated
from substrate.client.endpoint import Endpoint
from substrate.cluster.proxy.child import MODULE as PROXY_MODULE
from substrate.model.egress_rules import HOST_LOOPBACK
from substrate.proto.control_pb2 import Worker
from substrate.proto.control_pb2_grpc import ControlStub
from substrate.system.child_process import ChildProcess
from substrate.system.socket_paths import short_folder
from substrate.worker.sandbox.gvisor.spare import MARK
from substrate.worker.sandbox.python.templates import COMMAND as TEMPLATE_COMMAND

SLOTS = 2
DISK = "768m"
REDIS = "redis-server"
AX_UP = (sys.executable, "-P", "-m", "ax_api", "up")


def await_up(server: ChildProcess) -> None:
    deadline = time.monotonic() + 2 * PATIENCE_SECONDS
    while "The cluster is up" not in server.last_output():
        if not server.running() or time.monotonic() > deadline:
            raise Violation(f"`ax up` did not come up: {server.last_output()}")
        time.sleep(0.05)


def descendants(pid: int, program: str = "") -> list[psutil.Process]:
    """Those that are alive, and whose command line holds `program` as a word."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            words = process.cmdline()
            if words and (not program or program in (*words, Path(words[0]).name, process.name())):
                found.append(process)
    return found


def proxies_of(pid: int) -> list[psutil.Process]:
    """Without the shells that tie each to its parent, whose command lines hold the same words."""
    found = []
    for process in descendants(pid, PROXY_MODULE):
        with suppress(psutil.NoSuchProcess):
            found += [process] * (process.name() != "sh")
    return found


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def sandboxes_of(worker: int) -> list[psutil.Process]:
    """They are orphans, and so children of the shell that the worker runs under."""
    return descendants(psutil.Process(worker).ppid(), "runsc-sandbox")


def spares_of(worker: int) -> dict[Path, psutil.Process]:
    """The sandboxes that a worker has started ahead of time for no actor, by their slots."""
    found = {}
    for sandbox in sandboxes_of(worker):
        with suppress(psutil.Error, IndexError):  # It has just ended.
            slot = Path(re.findall(r"--bundle=([^\0]*)", "\0".join(sandbox.cmdline()))[0])
            if Path(f"/proc/{worker}/root{slot}", MARK).exists():
                found[slot] = sandbox
    return found


def python_processes_of(worker: int) -> list[psutil.Process]:
    """The templates of Python actors, and their activations."""
    return descendants(psutil.Process(worker).ppid(), TEMPLATE_COMMAND[-1])


@dataclass(frozen=True)
class Router:
    name: str
    process: psutil.Process
    dial: Callable[[], socket.socket]


class BaseRig(ABC):
    """`with` starts the cluster, with `hooks` in its processes."""

    workers: int
    store: RelayedS3 | MountedDirectory
    sentinel: Replicated | None = None

    def __init__(self, folder: Path, sabotage: str) -> None:
        self._folder, self._sabotage = folder, sabotage
        self.checkpoint_every = "60s"  # From the next start on.

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self._wires = short_folder(self._folder)
            cleanup.callback(shutil.rmtree, self._wires)
            (self._wires / "sitecustomize.py").write_text(
                f"import runpy\nrunpy.run_path({hooks.__file__!r})['install']"
                f"({str(self._wires)!r}, {self._sabotage!r})\n"
            )
            endpoint = self._set_up(cleanup)
            self.packs_at_start = self.store.packs()
            self.client = cleanup.enter_context(substrate.connect(endpoint.server, token=endpoint.token))
            self.control, self.metadata = (
                ControlStub(cleanup.enter_context(endpoint.channel())),
                endpoint.metadata,
            )
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @abstractmethod
    def _set_up(self, cleanup: ExitStack) -> Endpoint: ...

    @abstractmethod
    def processes(self, program: str = "") -> list[psutil.Process]: ...

    @abstractmethod
    def routers(self) -> list[Router]:
        """Empty unless every server is healthy, and every node has exactly one proxy."""

    @abstractmethod
    def proxy_of(self, worker: Worker) -> psutil.Process: ...

    @abstractmethod
    def offered(self, port: int) -> AbstractContextManager[tuple[str, int]]:
        """Where actors can reach this port of the machine's loopback."""

    def call(self, method: str, request: Message) -> Any:
        """A Control call, with the client's errors. The replies of a stream come as a list."""
        try:
            reply = getattr(self.control, method)(request, metadata=self.metadata, timeout=PATIENCE_SECONDS)
            return reply if isinstance(reply, Message) else list(reply)
        except grpc.RpcError as error:
            raise self.client.endpoint.translate(error) from None

    def redis(self) -> psutil.Process:
        return self.sentinel.process(self.sentinel.primary) if self.sentinel else self.processes(REDIS)[0]

    @contextmanager
    def cut_off(self, proxy: psutil.Process) -> Iterator[None]:
        """From the leader alone: it still reaches Redis, workers and clients."""
        (flag := self._wires / hooks.CUT_OFF.format(proxy.pid)).touch()
        try:
            yield
        finally:
            flag.unlink()

    @contextmanager
    def tripwire(self, name: str) -> Iterator[Callable[[], socket.socket]]:
        """Gives a function that waits for a process to reach it. Closing its result lets that one go on."""
        path = self._wires / name
        with socket.create_server(str(path), family=socket.AF_UNIX) as wire:
            wire.settimeout(PATIENCE_SECONDS / 2)

            def reached() -> socket.socket:
                with wire:
                    try:
                        return wire.accept()[0]
                    except TimeoutError:
                        raise Violation(f"nothing reached the step {name}") from None

            try:
                yield reached
            finally:
                path.unlink()

    def _settings(self) -> dict[str, object]:
        settings: dict[str, object] = {"store": self.store.url, "slots": SLOTS, "max_residents": SLOTS}
        settings |= {"cache_size": "256Mi", "checkpoint_every": self.checkpoint_every}
        return settings | ({"redis": self.sentinel.url} if self.sentinel else {})


class Rig(BaseRig):
    """An embedded cluster, with its home on a small disk of its own."""

    workers = 2

    def __init__(self, s3: S3Server | None, folder: Path, sabotage: str = "", sentinel: bool = False) -> None:
        """With no `s3`, the store is a directory."""
        super().__init__(folder, sabotage)
        self._s3, self._has_sentinel = s3, sentinel

    def _set_up(self, cleanup: ExitStack) -> Endpoint:
        self._namespace = cleanup.enter_context(closing(Namespace(network=False)))
        self._home = self._folder / "home"
        self._home.mkdir()
        self._namespace.run("mount", "-t", "tmpfs", "-o", f"size={DISK}", "none", self._home)
        self.disk = self._namespace.path(self._home)
        cleanup.callback(self._keep_logs)
        if self._s3:
            self.store = cleanup.enter_context(closing(RelayedS3(self._s3)))
        else:
            self.store = MountedDirectory(self._namespace, self._folder / "store-disk", self._wires)
        if self._has_sentinel:
            self.sentinel = cleanup.enter_context(Replicated(self._folder))
        self._ports = free_ports(3)
        cleanup.callback(self._stop)
        self.start()
        return Endpoint.of_home(self.disk)

    def start(self) -> None:
        api, router, metrics = (f"127.0.0.1:{port}" for port in self._ports)
        settings = self._settings() | {"home": self._home, "workers": self.workers, "allow_loopback": "true"}
        settings |= {"listen": api, "router_listen": router, "metrics_listen": metrics}
        environ = {f"AX_{name.upper()}": str(value) for name, value in settings.items()}
        self.server = ChildProcess(
            self._namespace.command(*AX_UP),
            log=self._folder / "output.log",
            cwd=self._folder,
            env=os.environ | self.store.environ | environ | {"PYTHONPATH": str(self._wires)},
        )
        await_up(self.server)

    def kill(self) -> None:
        if self.server.running():
            os.kill(self.server.pid, signal.SIGKILL)
        self.server.stop(grace=1)

    def _stop(self) -> None:
        family = self.processes() if self.server.running() else []
        self.kill()
        psutil.wait_procs(family, timeout=10)

    def processes(self, program: str = "") -> list[psutil.Process]:
        return descendants(self.server.pid, program)

    def routers(self) -> list[Router]:
        dial = partial(socket.create_connection, ("127.0.0.1", self._ports[1]))
        proxies = proxies_of(self.server.pid)
        return [Router("the proxy", proxies[0], dial)] if len(proxies) == 1 else []

    def proxy_of(self, worker: Worker) -> psutil.Process:
        return proxies_of(self.server.pid)[0]

    def offered(self, port: int) -> AbstractContextManager[tuple[str, int]]:
        return nullcontext((HOST_LOOPBACK, port))

    def _keep_logs(self) -> None:
        with suppress(OSError):
            shutil.copytree(self.disk / "logs", self._folder / "logs", dirs_exist_ok=True)
