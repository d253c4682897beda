"""Loaded into a cluster's servers, proxies and workers from outside, through `sitecustomize`.

A tripwire holds a process before or after a method while a socket of its name exists, until that socket
hangs up. A sabotage is a deliberate bug, to show that the checks would notice it. A directory store
is slow, failing or deaf while a link of the name `STORE_MODE` says so. A proxy and the leader hear nothing of
each other while a file `CUT_OFF` with the proxy's process id exists.
"""

from __future__ import annotations

import asyncio
import errno
import functools
import inspect
import os
import pkgutil
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

SERVER, WORKER, PROXY = "ax_api", "substrate.worker", "substrate.cluster.proxy"
CUT_OFF = "cut-off-{}"
STORE_MODE, SLOW_SECONDS = "store-mode", 0.5
DIRECTORY = "snapshot.stores.directory:DirectoryStore"
STORES = ("snapshot.stores.s3:S3Store", DIRECTORY)
SANDBOXES = (
    "substrate.worker.sandbox.gvisor.sandbox:GvisorSandbox",
    "substrate.worker.sandbox.python.sandbox:PythonSandbox",
)
TRIPWIRES: dict[str, dict[str, str | list[str]]] = {
    SERVER: {
        "save": "substrate.control.workers.fleet:Fleet.save",
        "start": "substrate.control.workers.fleet:Fleet.start",
        "proceed": "substrate.control.workers.fleet:Fleet.proceed",
        "release": "substrate.control.workers.fleet:Fleet.release",
        "terminate": "substrate.control.workers.fleet:Fleet.terminate",
        "insert": "scheduler.leader.actor_table:ActorTable.insert",
        "remove": "scheduler.leader.actor_table:ActorTable.remove",
        "forget": "snapshot.repository:Repository.forget",
        "erase": [f"{store}.delete" for store in STORES],
    },
    WORKER: {
        "checkpoint": [f"{sandbox}.save" for sandbox in SANDBOXES],
        "upload": "snapshot.local.checkout:Checkout.save",
        "put": [f"{store}.put" for store in STORES],
        "checkout": "snapshot.local.snapshots:Snapshots.checkout",
        "close": "snapshot.local.checkout:Checkout.close",
        "restore": [f"{sandbox}.run" for sandbox in SANDBOXES],
    },
}


def install(folder: str, sabotage: str) -> None:
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    role = next((role for role in (SERVER, WORKER, PROXY) if role in sys.orig_argv), None)
    if role and sabotage:
        SABOTAGE[sabotage](role)
    if role == PROXY:
        flag = f"{folder}/{CUT_OFF.format(os.getpid())}"
        _patch("substrate.net.rpc:Rpc.__init__", functools.partial(_severable, flag))
    elif role:
        for name in ("put", "get", "delete"):
            _patch(f"{DIRECTORY}.{name}", functools.partial(_spoiled, f"{folder}/{STORE_MODE}"))
        for name, targets in TRIPWIRES[role].items():
            for target in [targets] if isinstance(targets, str) else targets:
                _patch(
                    target, functools.partial(_tripped, f"{folder}/before-{name}", f"{folder}/after-{name}")
                )


def _patch(target: str, wrap: Callable[[Any], Any]) -> None:
    path, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(path)
    setattr(owner, name, wrap(getattr(owner, name)))


def _hold(wire: str) -> None:
    with socket.socket(socket.AF_UNIX) as line, suppress(OSError):
        line.connect(wire)
        line.recv(1)


def _tripped(before: str, after: str, method: Any) -> Any:
    def blocking(*args: Any, **kwargs: Any) -> Any:
        _hold(before)
        result = method(*args, **kwargs)
        _hold(after)
        return result

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        if os.path.exists(before):
            await asyncio.to_thread(_hold, before)
        result = await method(*args, **kwargs)
        if os.path.exists(after):
            await asyncio.to_thread(_hold, after)
        return result

    return awaiting if inspect.iscoroutinefunction(method) else blocking


def _spoiled(link: str, method: Any) -> Any:
    """As a network file system does: "deaf" carries out the request, and then reports an error."""

    def call(store: Any, *args: Any, **kwargs: Any) -> Any:
        mode = ""
        with suppress(FileNotFoundError):
            mode = os.readlink(link)
        result = None if mode == "failing" else method(store, *args, **kwargs)
        if mode == "slow":
            time.sleep(SLOW_SECONDS)
        elif mode:
            with store._explained("use"):
                raise OSError(errno.EIO, os.strerror(errno.EIO))
        return result

    return call


def _severable(flag: str, build: Any) -> Any:
    """The only `Rpc` that a proxy dials is the one to the leader."""

    def call(rpc: Any, *args: Any, dialled: bool) -> None:
        if dialled:
            rpc._on_message = _delayed(flag, rpc._on_message)
        build(rpc, *args, dialled=dialled)
        if dialled:
            rpc.link.send = _delayed(flag, rpc.link.send)

    return call


def _delayed(flag: str, deliver: Callable[[Any], None]) -> Callable[[Any], None]:
    """As across a cut cable, messages wait in order until it is mended."""
    import msgspec

    waiting: list[Any] = []

    def flush() -> None:
        if os.path.exists(flag):
            asyncio.get_running_loop().call_later(0.1, flush)
            return
        while waiting:
            deliver(waiting.pop(0))

    def take(message: Any) -> None:
        # A copy, since its arguments are a view of the link's buffer.
        waiting.append(msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=type(message)))
        if len(waiting) == 1:
            flush()

    return take


def no_epoch_check(role: str) -> None:
    """Nobody asks whether a copy of an actor is the current one: not its worker, and not the server."""

    async def renewed_anyway(renew: Any, lease: Any) -> bool:
        await renew(lease)
        return True

    def attach_once(attach: Any, session: Any, *args: Any) -> None:
        if not session.activation_id:
            attach(session, *args)

    if role == WORKER:
        _patch("scheduler:WorkerLease.renew", lambda renew: lambda lease: renewed_anyway(renew, lease))
        return
    streams = "substrate.control.streams"
    _patch("substrate.control.workers.link:WorkerLink.close", lambda _: lambda link: None)
    _patch(f"{streams}.sessions:Sessions.check_incarnation", lambda _: lambda *args: None)
    _patch("substrate.net.session:Session.attach", lambda attach: lambda *args: attach_once(attach, *args))
    _patch(
        f"{streams}.sessions:Sessions.find",
        lambda _: (
            lambda sessions, activation: (
                (found := sessions.by_actor.get(activation.actor)) and found.activation_id and found
            )
        ),
    )


def pointer_before_data(role: str) -> None:
    """An upload is taken for done as soon as it has been started."""
    from concurrent.futures import ThreadPoolExecutor

    if role == WORKER:
        later = ThreadPoolExecutor()
        for store in STORES:
            _patch(f"{store}.put", lambda put: lambda *args: later.submit(put, *args))


def never_cut_off(role: str) -> None:
    """A proxy that hears nothing from the leader goes on trusting its tokens and rules."""
    if role == PROXY:
        _patch("substrate.control.peers.leader_link:LeaderLink.is_cut_off", lambda _: False)


SABOTAGE = {bug.__name__: bug for bug in (no_epoch_check, pointer_before_data, never_cut_off)}
