"""The template process: loads an actor's code once, then forks an activation for each request on stdin."""

from __future__ import annotations

import faulthandler
import gc
import importlib
import json
import os
import pickle
import random
import resource
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from substrate.client import pickling
from substrate.guest import frames
from substrate.system import syscalls
from substrate.worker.sandbox.python import kernel
from substrate.worker.sandbox.python.guest import jail, state
from substrate.worker.sandbox.python.guest.actor import Actor
from substrate.worker.sandbox.python.guest.channel import Channel

# A process sends HERE, which shows the worker its id, and then one of the others.
HERE, READY, NEWER, UNLOADABLE = b"h", b"r", b"n", b"u"
WARM_UP_CALLS = 10
MAX_HINT = 128 << 10


def main() -> None:
    requests = socket.socket(fileno=0)
    with open(int(sys.argv[1]), "rb") as file:
        root, private, environment, code = pickle.load(file)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    jail.enter_template(root, private)
    requests.send(HERE)
    faulthandler.enable()
    os.environ.pop("PYTHONPATH", None)
    os.environ.update(environment)
    sys.argv[:] = [""]
    requests, stdin = requests.dup(), requests.detach()
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), stdin)
    template = Template(state.Code(*pickling.load_code(code)), requests)
    requests.send(READY)
    template.run()


class _DummyActor:
    def __init__(self) -> None:
        self.lines = [b"", 0.0]


def _warm_caches() -> None:
    """Run dummy calls to fill the interpreter's caches. In a fork, each first use would copy a page."""
    code, environment = state.Code(_DummyActor, [_DummyActor]), dict(os.environ)
    request = {"op": "call", "actor": {"id": "-"}, "seed": None, "timeout": 0, "limit": 1 << 20}
    with open(syscalls.memfd_create("state")) as file:
        for method in ("", *["__sizeof__"] * WARM_UP_CALLS):
            actor = Actor(code)
            if os.fstat(file.fileno()).st_size:
                actor.restore(state.read(file.fileno()))
            script = (
                (frames.ATTACH, b""),
                (frames.OPEN, json.dumps(request | {"method": method}).encode()),
                (frames.DATA, pickle.dumps(((), {}))),
                (frames.END, b""),
            )
            host, guest = socket.socketpair()
            with host, guest:
                host.sendall(b"".join(frames.encode(kind, 0, payload) for kind, payload in script))
                random.random()  # Or there would be nothing to save.
                host.sendall(frames.encode(frames.BARRIER))
                host.shutdown(socket.SHUT_WR)
                Channel(guest.fileno(), actor, file.fileno(), lambda: None).run()
    os.environ.clear()
    os.environ.update(environment)


class Template:
    def __init__(self, code: state.Code, requests: socket.socket) -> None:
        self._code, self._requests = code, requests
        self._hints, self._hinting = socket.socketpair(type=socket.SOCK_DGRAM)
        self._own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
        self._tried: set[str] = set()
        self._prepare_to_fork()

    def run(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            if self._hints in select.select([self._requests, self._hints], [], [])[0]:
                self._import(json.loads(self._hints.recv(MAX_HINT)))
                continue
            request, descriptors, _, _ = socket.recv_fds(self._requests, 64, 5)
            if not request:
                os._exit(0)
            kernel.unshare(kernel.NEW_PIDS)
            if not os.fork():
                self._activate(int(request), *descriptors)
            kernel.enter(self._own_pids)
            for descriptor in descriptors:
                os.close(descriptor)

    def _import(self, names: list[str]) -> None:
        """Import what an activation had to import for itself, so that later forks find it loaded."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for name in names:
            if name not in self._tried:
                self._tried.add(name)
                with suppress(BaseException):
                    importlib.import_module(name)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        self._prepare_to_fork()

    def _prepare_to_fork(self) -> None:
        _warm_caches()
        self._module_count = len(sys.modules)
        gc.freeze()  # A collection in a fork would copy every page that it looks at.

    def _hint(self) -> None:
        if len(sys.modules) > self._module_count:
            names = [name for name in list(sys.modules)[self._module_count :] if name not in self._tried]
            self._module_count = len(sys.modules)
            if names and len(hint := json.dumps(names).encode()) <= MAX_HINT:
                with suppress(OSError):
                    self._hinting.send(hint, socket.MSG_DONTWAIT)

    def _activate(
        self,
        memory: int,
        channel: int,
        output: int,
        workspace: int,
        new_state: int,
        old_state: int | None = None,
    ) -> NoReturn:
        try:
            os.dup2(output, 1)
            os.dup2(output, 2)
            for descriptor in (output, self._own_pids, self._requests.detach(), self._hints.detach()):
                os.close(descriptor)
            for descriptor in (channel, new_state):
                os.set_inheritable(descriptor, False)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.write(channel, HERE)
            jail.enter_activation(workspace, memory)
            actor = Actor(self._code)
            if old_state is not None:
                parts = state.read(old_state)
                os.close(old_state)  # Before any of the actor's code runs: other forks share that file.
                actor.restore(parts)
                del parts
            os.write(channel, READY)
            Channel(channel, actor, new_state, self._hint).run()
        except state.NewerState as error:
            os.write(2, str(error).encode())
            os.write(channel, NEWER)
        except state.Unloadable as error:
            os.write(2, f"\n{error}".encode(errors="replace"))
            os.write(channel, UNLOADABLE)
        except BaseException:
            os.write(2, traceback.format_exc().encode(errors="replace"))
        finally:
            os._exit(1)
