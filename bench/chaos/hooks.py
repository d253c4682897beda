"""Loaded into a cluster's server and workers from outside, through `sitecustomize`.

A tripwire holds a process before or after a method while a socket of its name exists, until that socket
hangs up. A sabotage is a deliberate bug, to show that the checks would notice it.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import os
import pkgutil
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

SERVER, WORKER = "ax_api", "substrate.worker"
TRIPWIRES = {
    SERVER: {
        "save": "substrate.server.fleet:Fleet.save",
        "start": "substrate.server.fleet:Fleet.start",
        "proceed": "substrate.server.fleet:Fleet.proceed",
        "release": "substrate.server.fleet:Fleet.release",
        "terminate": "substrate.server.fleet:Fleet.terminate",
        "insert": "scheduler.leader.directory:Directory.insert",
        "remove": "scheduler.leader.directory:Directory.remove",
        "forget": "snapshot.repository:Repository.forget",
        "erase": "snapshot.stores.s3:S3Store.delete",
    },
    WORKER: {
        "checkpoint": "substrate.sandbox.gvisor.sandbox:GvisorSandbox.save",
        "upload": "snapshot.local.checkout:Checkout.save",
        "put": "snapshot.stores.s3:S3Store.put",
        "checkout": "snapshot.local.snapshots:Snapshots.checkout",
        "close": "snapshot.local.checkout:Checkout.close",
        "restore": "substrate.sandbox.gvisor.sandbox:GvisorSandbox.run",
    },
}


def install(folder: str, sabotage: str) -> None:
    role = next((role for role in TRIPWIRES if role in sys.orig_argv), None)
    if role:
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        if sabotage:
            SABOTAGE[sabotage](role)
        for name, target in TRIPWIRES[role].items():
            _patch(target, functools.partial(_tripped, f"{folder}/before-{name}", f"{folder}/after-{name}"))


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


def no_epoch_check(role: str) -> None:
    """Nobody asks whether a copy of an actor is the current one: not its worker, and not the server."""

    async def renewed_anyway(renew: Any, lease: Any) -> bool:
        await renew(lease)
        return True

    def attach_once(attach: Any, session: Any, *args: Any) -> None:
        if not session.activation:
            attach(session, *args)

    if role == WORKER:
        _patch("scheduler:WorkerLease.renew", lambda renew: lambda lease: renewed_anyway(renew, lease))
        return
    streams = "substrate.server.streams"
    _patch(f"{streams}.links:WorkerLink.close", lambda _: lambda link: None)
    _patch(f"{streams}.sessions:Sessions.check_incarnation", lambda _: lambda *args: None)
    _patch(f"{streams}.session:Session.attach", lambda attach: lambda *args: attach_once(attach, *args))
    _patch(
        f"{streams}.sessions:Sessions.find",
        lambda _: (
            lambda sessions, stay: (found := sessions.by_actor.get(stay.actor)) and found.activation and found
        ),
    )


def pointer_before_data(role: str) -> None:
    """An upload is taken for done as soon as it has been started."""
    from concurrent.futures import ThreadPoolExecutor

    if role == WORKER:
        later = ThreadPoolExecutor()
        _patch("snapshot.stores.s3:S3Store.put", lambda put: lambda *args: later.submit(put, *args))


SABOTAGE = {bug.__name__: bug for bug in (no_epoch_check, pointer_before_data)}
