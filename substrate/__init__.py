"""Many idle, stateful actors on a few warm workers. Start with `connect()` or `local()`.

Names load on first use, so that importing a module of this package costs only that module.
"""

from substrate.errors import (
    AlreadyExists,
    ConnectionLost,
    Corrupt,
    Error,
    ImageError,
    Incompatible,
    InvalidArgument,
    NoCapacity,
    NotFound,
    PermissionDenied,
    RolledBack,
    SetupError,
    StartFailed,
    SuspendFailed,
    Timeout,
    Unauthenticated,
    Unavailable,
)

__all__ = [
    "AlreadyExists",
    "ConnectionLost",
    "Corrupt",
    "Error",
    "ImageError",
    "Incompatible",
    "InvalidArgument",
    "NoCapacity",
    "NotFound",
    "PermissionDenied",
    "RolledBack",
    "SetupError",
    "StartFailed",
    "SuspendFailed",
    "Timeout",
    "Unauthenticated",
    "Unavailable",
]
