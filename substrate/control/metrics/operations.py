"""Counts and times what happens to actors, and gRPC calls."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import product

from prometheus_client import CollectorRegistry, Counter, Histogram

from scheduler import Busy, Event, Failed, Reason
from substrate import errors
from substrate.model import limits
from substrate.model.specs import PYTHON, SANDBOX_CLASSES
from substrate.protocol.messages import Timing

BUCKETS = (
    *(0.0005, 0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.02, 0.03, 0.05, 0.075),
    *(0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 2, 3, 5, 7.5, 10, 15, 30, 120),
)
RPC_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
CLASSES = (*SANDBOX_CLASSES, PYTHON)
TIERS = ("cached", "stored", "new")
KINDS = (
    *("created", "woke", "wake-failed", "suspended", "suspend-failed"),
    *("checkpointed", "frozen", "rolled-back", "rebooted", "paused", "deleted"),
)
_EVICTIONS = ("evicted", "memory")  # The triggers of the suspends that make room.
# What a worker calls a failure of the store, or of its records in Redis.
_STORE_FAULTS = (errors.Unavailable.__name__, errors.Corrupt.__name__)


class Operations:
    def __init__(self, registry: CollectorRegistry) -> None:
        # Each returns a function from label values to a series. It is cached, since `labels` is slow.
        def counter(name: str, text: str, **labels: tuple[str, ...]) -> Callable[..., Counter]:
            metric = Counter(name, text, labels, registry=registry)
            # Prometheus sees no increase in a series that first appears at 1.
            for values in product(*labels.values()):
                metric.labels(*values)
            return cache(metric.labels)

        def histogram(name: str, text: str, *labels: str) -> Callable[..., Histogram]:
            return cache(Histogram(name, text, labels, registry=registry, buckets=BUCKETS).labels)

        self.registry = registry
        self.calls = Counter("ax_grpc_calls", "Calls that have ended.", ("method", "code"), registry=registry)
        self.call_seconds = Histogram(
            "ax_grpc_seconds",
            "How long unary calls took.",
            ["method"],
            registry=registry,
            buckets=RPC_BUCKETS,
        )
        self._events = counter("ax_actor_events", "What happened to actors.", kind=KINDS)
        self._wakes = counter("ax_wakes", "Wakes, by where from.", sandbox_class=CLASSES, tier=TIERS)
        self._uploaded = counter("ax_uploaded_bytes", "Sent to the store by saves.", sandbox_class=CLASSES)
        self._evictions = counter("ax_evictions", "Actors parked for room.", kind=("clean", "dirty"))
        self._lost_work = counter("ax_lost_work", "Rollbacks, by whose fault.", cause=("limit", "platform"))
        self._failed_evictions = counter(
            "ax_failed_evictions", "Evictions that freed no room.", cause=("busy", "error")
        )
        self._store_errors = counter(
            "ax_store_errors", "Wakes and saves that the store failed.", operation=("wake", "save")
        )
        self._rollbacks = Counter("ax_rollbacks", "Times that an actor lost unsaved work.", registry=registry)
        self._wait = Histogram(
            "ax_queue_wait_seconds",
            "From wanting room on a worker to having it.",
            registry=registry,
            buckets=BUCKETS,
        )
        self._wake = histogram("ax_wake_seconds", "From having room to running.", "sandbox_class", "tier")
        self._save = histogram(
            "ax_suspend_seconds", "From the start of a save to its commit.", "sandbox_class", "kind"
        )
        self._wake_steps = histogram(
            "ax_wake_step_seconds", "A worker's steps in a wake.", "sandbox_class", "tier", "step"
        )
        self._save_steps = histogram(
            "ax_suspend_step_seconds", "A worker's steps in a save.", "sandbox_class", "step"
        )

    def event(self, event: Event) -> None:
        self._events(event.kind).inc()
        if event.kind == "woke":
            labels = event.actor.kind, event.tier
            self._wakes(*labels).inc()
            self._wake(*labels).observe(event.seconds)
            self._wait.observe(event.queued)
        elif event.kind in ("suspended", "checkpointed"):
            sandbox_class = event.actor.kind
            self._save(sandbox_class, event.kind).observe(event.seconds)
            self._uploaded(sandbox_class).inc(event.actor.uploaded_bytes)
            if event.detail in _EVICTIONS:  # A save that finds any change uploads at least a manifest.
                self._evictions("dirty" if event.actor.uploaded_bytes else "clean").inc()
        elif event.lost_work:
            self._rollbacks.inc()
            self._lost_work("limit" if limits.is_own(event.detail) else "platform").inc()

    def timing(self, timing: Timing) -> None:
        for step, seconds in timing.steps.items():
            if timing.operation == "wake":
                self._wake_steps(timing.sandbox_class, timing.tier, step).observe(seconds)
            else:
                self._save_steps(timing.sandbox_class, step).observe(seconds)

    def failure(self, reason: Reason | None, error: BaseException) -> None:
        """Count a failed save that had this reason, or with no reason, a failed wake."""
        if reason is Reason.EVICT:
            self._failed_evictions("busy" if isinstance(error, Busy) else "error").inc()
        if isinstance(error, Failed) and error.code in _STORE_FAULTS:
            self._store_errors("wake" if reason is None else "save").inc()
