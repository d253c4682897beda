"""The scheduler's limits and periods. Times are in seconds, and `math.inf` means never."""

import msgspec


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    idle_timeout: float = 300.0
    freeze_after: float = 1.0  # The workers apply this and the next.
    checkpoint_every: float = 60.0
    reserve_after: float = 5.0  # An actor that has been idle this long may be evicted to keep memory free.
    slow_after: float = 5.0  # A start or an eviction that takes longer makes way for the next.
    queue_limit: int = 4096  # Actors that callers wait for. Wakes with no caller do not count.

    timer_wake_interval: float = 30.0  # How long a parked actor that may have a timer waits for a wake.
    min_residency: float = 0.5  # An actor woken with no caller stays resident at least this long.
    max_data_residency: float = 5.0  # And at most this long on the strength of data that keeps arriving.

    worker_lease: float = 8.0  # Give it to `WorkerLease`; the leader goes by what each worker registered.
    leader_lease: float = 5.0
    poll_every: float = 0.25  # For workers' leases and for timers.
    audit_every: float = (
        5.0  # For comparing what each worker holds with the records. Longer if it holds many.
    )
    outage_timeout: float = 5.0  # Callers are refused once Redis has been away this long.
    silence_limit: float = 60.0  # A worker that renews its lease but answers no call is given up.

    wake_timeout: float = 120.0  # For callers that name none.
    start_deadline: float = 3600.0
    save_deadline: float = 3600.0  # Time for the largest snapshot on a slow link.
    terminate_deadline: float = 120.0
    call_deadline: float = 30.0  # For every other call to a worker.
    drain_timeout: float = 30.0  # How long a drain waits for open calls to end.

    recent_actors: int = 4096  # Parked actors whose records stay in the leader's memory.


class Quota(msgspec.Struct, frozen=True):
    """An atespace's limits, or its use of them. None is no limit."""

    running: int | None = None  # Resident actors, frozen ones too: only a worker knows which of them run.
    memory: int | None = None  # Theirs.
    actors: int | None = None
    storage: int | None = None  # The sum of the actors' `stored_bytes`.
    other_storage: int = 0  # What the atespace stores besides actors. It counts against `storage`.


def backoff(attempt: int, first: float, most: float) -> float:
    """The pause after `attempt` earlier failures in a row."""
    return min(first * 2.0 ** min(attempt, 32), most)
