"""Builds the read-only views of workers and their residents."""

from __future__ import annotations

from scheduler.leader.state import Activation, Worker
from scheduler.views import ResidentView, WorkerView


def worker(worker: Worker, *, with_residents: bool) -> WorkerView:
    """Requires a refreshed `Occupancy`."""
    load, report = worker.room.load, worker.report
    return WorkerView(
        worker.info,
        residents(worker) if with_residents else [],
        worker.draining,
        memory_used=load.memory,
        answering=worker.silent_since is None,
        memory=worker.room.capacity,
        resident_count=load.residents,
        frozen=load.frozen,
        clean=load.clean,
        oldest_unsaved=report.oldest_unsaved,
        waiting_for_slot=report.waiting_for_slot,
        waiting_for_save=report.waiting_for_save,
    )


def residents(worker: Worker) -> list[ResidentView]:
    return [_resident(activation) for activation in worker.activations if activation.epoch]


def _resident(activation: Activation) -> ResidentView:
    actor, usage = activation.entry.actor, activation.usage
    return ResidentView(
        actor.id,
        actor.atespace,
        actor.name,
        actor.state,
        activation.frozen,
        activation.memory,
        cpu=usage.cpu if usage else 0.0,
        cpu_seconds=usage.cpu_seconds if usage else 0.0,
        clean=activation.clean,
        priority=actor.priority,
    )
