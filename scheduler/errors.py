"""The errors that the scheduler raises to its callers."""


class SchedulerError(Exception):
    pass


class Invalid(SchedulerError):
    """The request can never succeed as written."""


class NotFound(SchedulerError):
    pass


class AlreadyExists(SchedulerError):
    pass


class NoCapacity(SchedulerError):
    """The queue is full, or another stated limit was reached."""


class NoWorkerFits(NoCapacity):
    """No worker could take the actor even if it were empty."""


class QuotaExceeded(NoCapacity):
    """The atespace's quota does not allow it, and waiting would not help."""

    def __init__(self, message: str, quota: str) -> None:
        super().__init__(message)
        self.quota = quota  # A field of `Quota`.


class Timeout(SchedulerError):
    """The caller's time ran out. An operation that had begun goes on."""


class SuspendFailed(SchedulerError):
    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason  # As the worker gave it.


class RamNotSaved(SuspendFailed):
    """The actor's RAM cannot be saved. The cause is in the actor, so a retry fails until it changes."""

    def __init__(self, message: str, has_files: bool) -> None:
        super().__init__(message)
        self.has_files = has_files  # It could start from its files alone.


class StartFailed(SchedulerError):
    def __init__(self, message: str, code: str = "", reason: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason  # As the worker gave it.


class Unavailable(SchedulerError):
    """Redis is down, or this scheduler does not lead, or it is shutting down."""


class Deposed(Unavailable):
    """Another scheduler has taken over."""


class NewerRecords(SchedulerError):
    """A later release wrote the records."""
