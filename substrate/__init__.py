"""Many idle, stateful actors on a few warm workers. Start with `connect()` or `local()`.

Names load on first use, so that importing a module of this package costs only that module.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from substrate.errors import (
    AlreadyExists,
    BuildFailed,
    ConnectionLost,
    Corrupt,
    Error,
    ImageError,
    Incompatible,
    InvalidArgument,
    InvalidDockerfile,
    IsAFolder,
    LimitExceeded,
    Missing,
    NoCapacity,
    NotFound,
    PermissionDenied,
    QuotaExceeded,
    RolledBack,
    SetupError,
    StartFailed,
    SuspendFailed,
    Timeout,
    Unauthenticated,
    Unavailable,
    UnknownUser,
)

if TYPE_CHECKING:
    from substrate import aio
    from substrate.client.blocking import Actor, Client, Process, Shell, connect
    from substrate.client.calls import RemoteError
    from substrate.client.results import ActorInfo, Event, ExecResult, FileInfo, Outcome, Output, ShellResult
    from substrate.cluster.local import local

# gRPC's fork handlers can hang a process that only wants to run a program. It reads this when it is imported.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

__all__ = [
    "Actor",
    "ActorInfo",
    "AlreadyExists",
    "BuildFailed",
    "Client",
    "ConnectionLost",
    "Corrupt",
    "Error",
    "Event",
    "ExecResult",
    "FileInfo",
    "ImageError",
    "Incompatible",
    "InvalidArgument",
    "InvalidDockerfile",
    "IsAFolder",
    "LimitExceeded",
    "Missing",
    "NoCapacity",
    "NotFound",
    "Outcome",
    "Output",
    "PermissionDenied",
    "Process",
    "QuotaExceeded",
    "RemoteError",
    "RolledBack",
    "SetupError",
    "Shell",
    "ShellResult",
    "StartFailed",
    "SuspendFailed",
    "Timeout",
    "Unauthenticated",
    "Unavailable",
    "UnknownUser",
    "aio",
    "connect",
    "local",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "aio":
            return import_module("substrate.aio")
        if name not in __all__:
            raise AttributeError(f"module 'substrate' has no attribute {name!r}")
        if name == "local":
            return import_module("substrate.cluster.local").local
        if name == "RemoteError":
            return import_module("substrate.client.calls").RemoteError
        results = import_module("substrate.client.results")
        return getattr(results, name, None) or getattr(import_module("substrate.client.blocking"), name)

    def __dir__() -> list[str]:
        return __all__
