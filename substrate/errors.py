"""Every error that a user can meet, and how each crosses gRPC and HTTP."""

from __future__ import annotations

from typing import ClassVar

# Trailing gRPC metadata, and an HTTP header on the router's own replies: the name of the error's class.
ERROR_KEY = "ate-error"
ROLLBACKS_KEY = "ate-rollbacks"


class Error(Exception):
    """A fault of the platform or of the request. A command's non-zero exit is never one."""

    grpc_status: ClassVar[str] = "INTERNAL"
    http_status: ClassVar[int] = 500


class InvalidArgument(Error, ValueError):
    grpc_status, http_status = "INVALID_ARGUMENT", 400


class IsAFolder(InvalidArgument):
    """The call needs a file, and its path is that of a folder."""


class UnknownUser(InvalidArgument):
    """The sandbox has no user or group of that name."""


class Unauthenticated(Error):
    grpc_status, http_status = "UNAUTHENTICATED", 401


class PermissionDenied(Error):
    grpc_status, http_status = "PERMISSION_DENIED", 403


class NotFound(Error):
    grpc_status, http_status = "NOT_FOUND", 404


class Missing(NotFound):
    """The actor is there, but has no such file, folder or process."""


class AlreadyExists(Error):
    grpc_status, http_status = "ALREADY_EXISTS", 409


class NoCapacity(Error):
    """The queue is full, or no worker can ever hold the actor."""

    grpc_status, http_status = "RESOURCE_EXHAUSTED", 503


class QuotaExceeded(NoCapacity):
    """The atespace is at one of its quotas. The message gives the quota and its use."""

    http_status = 429


class Timeout(Error, TimeoutError):
    grpc_status, http_status = "DEADLINE_EXCEEDED", 504


class Unavailable(Error):
    """The cluster, its records or its store cannot be reached."""

    grpc_status, http_status = "UNAVAILABLE", 503


class StartFailed(Error):
    """The actor could not be started or restored. What it had stored is untouched."""

    grpc_status, http_status = "FAILED_PRECONDITION", 502


class Incompatible(StartFailed):
    """Stored state needs another release, runsc build or CPU."""


class Suspended(Error):
    """The actor was suspended on request, and this call was told not to wake it."""

    grpc_status, http_status = "FAILED_PRECONDITION", 409


class SuspendFailed(Error):
    """No snapshot was taken, and the actor is still running with its state."""

    grpc_status, http_status = "ABORTED", 500


class RolledBack(Error):
    """The actor lost unsaved work and is back at its last snapshot."""

    grpc_status, http_status = "ABORTED", 409

    def __init__(self, *args: object, rollbacks: int | None = None, reason: str = "") -> None:
        super().__init__(*args)
        self.reason = reason  # Why its sandbox was lost. Known only inside the server.
        self.rollbacks = rollbacks  # How often that has happened to the actor, if it is known.


class LimitExceeded(Error):
    """The actor broke one of its own limits, so the same work would fail again.

    Each subclass is also the error that says what became of the actor.
    """


class RolledBackByLimit(RolledBack, LimitExceeded):
    pass


class StartFailedByLimit(StartFailed, LimitExceeded):
    pass


class SuspendFailedByLimit(SuspendFailed, LimitExceeded):
    pass


class NoCapacityByLimit(NoCapacity, LimitExceeded):
    """The actor is at its limit of processes or streams. It keeps running."""


class Corrupt(Error):
    """The store holds damaged data."""

    grpc_status, http_status = "DATA_LOSS", 500


class ConnectionLost(Error, ConnectionError):
    """A stream to or from an actor was refused or reset. Nothing is sent again."""

    grpc_status, http_status = "ABORTED", 502


class ImageError(Error):
    grpc_status, http_status = "FAILED_PRECONDITION", 502


class BuildFailed(Error):
    """A step of a Dockerfile failed. `line` is where it starts, or 0, and `reason` is the cause alone."""

    grpc_status, http_status = "FAILED_PRECONDITION", 400

    def __init__(self, *args: object, line: int = 0, reason: str = "") -> None:
        super().__init__(*args)
        self.line, self.reason = line, reason or str(self)


class InvalidDockerfile(BuildFailed, InvalidArgument):
    """A Dockerfile was refused before any step ran."""


class SetupError(Error):
    """The machine or the cluster's settings need a fix, which the message names."""

    grpc_status, http_status = "FAILED_PRECONDITION", 500


class SandboxError(Exception):
    """A sandbox's runtime failed. It is internal: users see it as `StartFailed`."""


def by_name(name: str, default: type[Error] = Error) -> type[Error]:
    found = globals().get(name)
    return found if isinstance(found, type) and issubclass(found, Error) else default
