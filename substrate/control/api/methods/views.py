"""Records as the API shows them."""

from __future__ import annotations

from scheduler import Actor, Scheduler, State, Usage, WorkerView
from scheduler.views import ResidentView
from substrate.model import actor_status
from substrate.model import annotations as user_annotations
from substrate.proto import control_pb2 as pb


def show_actor(
    actor: Actor, scheduler: Scheduler, *, with_spec: bool = False, usage: pb.Usage | None = None
) -> pb.Actor:
    worker = scheduler.worker_info(actor.worker) if actor.worker else None
    used = scheduler.usage(actor.id) if actor.worker else None
    spec = pb.ActorSpec.FromString(actor.spec) if with_spec or actor.rollbacks else None
    if spec is not None and spec.HasField("python"):
        spec.python.ClearField("code")
    stopped = spec is not None and actor_status.is_stopped_by_loss(actor, spec)
    return pb.Actor(
        id=actor.id,
        atespace=actor.atespace,
        name=actor.name,
        state=actor.state.value,
        worker=worker.name if worker else "",
        worker_address=worker.address if worker else "",
        generation=actor.generation,
        rollbacks=actor.rollbacks,
        incarnation=actor.incarnation,
        explicitly_suspended=actor.explicitly_suspended,
        labels=actor.labels,
        annotations=user_annotations.shown(actor.annotations),
        suspend_at_expiry=actor.suspend_at_expiry,
        spec=spec if with_spec else None,
        created_at=actor.created_at,
        expires_at=actor.expires_at or 0,
        held_bytes=actor.held_bytes,
        uploaded_bytes=actor.uploaded_bytes,
        exit_code=actor_status.exit_code(actor),
        last_error=actor.rollback_reason if stopped else actor_status.last_error(actor),
        sandbox_class=actor.kind,
        usage=usage,
        stopped_by_state_loss=stopped,
        wake_failed=actor.state is State.SUSPENDED and actor.wake_failed,
        unsaveable=actor.unsaveable if actor.state in (State.RUNNING, State.SUSPENDING) else "",
        tier=_tier(actor, used),
        resident_memory=used.memory if used else 0,
        cpu=used.cpu if used else 0,
        cpu_seconds=used.cpu_seconds if used else 0,
        unsaved=actor.state in (State.RUNNING, State.SUSPENDING) and not (used and used.clean),
        priority=actor.priority,
    )


def why_stalled(actor: Actor, scheduler: Scheduler) -> str:
    """Why a resident with a call open does not run, as far as its worker's last report shows."""
    worker = next((view for view in scheduler.workers(residents=False) if view.info.id == actor.worker), None)
    if worker is None:
        return ""
    if (used := scheduler.usage(actor.id)) and used.clean and worker.waiting_for_save:
        return f"it waits for worker {worker.info.name} to save other unsaved work"
    if actor.pending:
        return f"it is being saved on worker {worker.info.name}"
    return f"it waits for a slot on worker {worker.info.name}"


def _tier(actor: Actor, used: Usage | None) -> str:
    if actor.worker:
        return "frozen" if used and used.frozen else "running"
    return "stored" if actor.snapshot else "new"


def show_worker(view: WorkerView, atespace: str | None) -> pb.Worker:
    """With an `atespace`, it tells nothing of the node, or of the actors of any other."""
    info, residents = view.info, [each for each in view.residents if atespace in (None, each.atespace)]
    frozen = sum(each.frozen for each in residents)
    worker = pb.Worker(
        name=info.name,
        slots=info.slots,
        max_residents=info.resident_limit,
        memory=info.memory,
        memory_capacity=info.memory,
        draining=view.draining,
        residents=map(_show_resident, residents),
        running=len(residents) - frozen,
        frozen=frozen,
        memory_used=sum(each.memory for each in residents),
    )
    if atespace is None:
        worker.node, worker.pid, worker.address = info.node, info.pid, info.address
        worker.memory_capacity, worker.oldest_unsaved = view.memory, view.oldest_unsaved
        worker.waiting_for_slot, worker.waiting_for_save = view.waiting_for_slot, view.waiting_for_save
    return worker


def _show_resident(resident: ResidentView) -> pb.Resident:
    return pb.Resident(
        atespace=resident.atespace,
        name=resident.name,
        state=resident.state.value,
        frozen=resident.frozen,
        resident_memory=resident.memory,
        cpu=resident.cpu,
        cpu_seconds=resident.cpu_seconds,
        unsaved=not resident.clean,
        priority=resident.priority,
    )
