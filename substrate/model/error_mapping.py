"""Turns the errors of the packages below us into the ones that users see."""

from __future__ import annotations

from redis.exceptions import RedisError

import scheduler
import snapshot
from substrate import errors
from substrate.model import limits

_TRANSLATIONS: tuple[tuple[type[Exception], type[errors.Error]], ...] = (
    (scheduler.Invalid, errors.InvalidArgument),
    (scheduler.NotFound, errors.NotFound),
    (scheduler.AlreadyExists, errors.AlreadyExists),
    (scheduler.QuotaExceeded, errors.QuotaExceeded),
    (scheduler.NoCapacity, errors.NoCapacity),
    (scheduler.Timeout, errors.Timeout),
    (scheduler.NewerRecords, errors.Incompatible),
    (scheduler.SchedulerError, errors.Unavailable),
    (snapshot.Corrupt, errors.Corrupt),
    (snapshot.NewerFormat, errors.Incompatible),
    (snapshot.WrongKey, errors.SetupError),
    (snapshot.WrongCatalog, errors.SetupError),
    (snapshot.TooLarge, errors.InvalidArgument),
    (snapshot.SnapshotError, errors.Unavailable),
    (errors.SandboxError, errors.StartFailed),
)


def as_user_error(error: BaseException) -> errors.Error | None:
    """The error that a user should see. None for an unexpected one, which is a bug of ours."""
    if isinstance(error, errors.Error):
        return error
    if isinstance(error, scheduler.StartFailed):
        return limits.error_for(errors.by_name(error.code, errors.StartFailed), error.reason)(str(error))
    if isinstance(error, scheduler.SuspendFailed):
        return limits.error_for(errors.SuspendFailed, error.reason)(str(error))
    if isinstance(error, RedisError):
        return errors.Unavailable(f"Redis cannot be used: {error}")
    return next((ours(str(error)) for theirs, ours in _TRANSLATIONS if isinstance(error, theirs)), None)
