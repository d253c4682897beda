"""Annotations on an actor's record, and the checks that read them. No I/O."""

from __future__ import annotations

from scheduler import Actor, State
from substrate.errors import RolledBack
from substrate.model import limits
from substrate.proto.control_pb2 import ActorSpec

EXIT_CODE = "exit"
KILLED_FOR = "killed"  # Why we ended the command. It counts only beside an exit code.
ENDING = (EXIT_CODE, KILLED_FOR)  # They belong to a snapshot, so a checkpoint keeps them.
SEED = "seed"  # What a Python actor's random generators start from, if it was chosen.
# These two name the actor, because a fork copies annotations.
ACCEPTED = "accepted"  # The loss that a user has chosen to go on after.
REACHED = "reached"  # The unsaved work that has touched the outside world.


def exit_code(actor: Actor) -> int | None:
    """The command's exit code. None if it has not ended, or is to be started again."""
    same_run = actor.files_only or not actor.boot
    return int(actor.annotations[EXIT_CODE]) if EXIT_CODE in actor.annotations and same_run else None


def ending(actor: Actor) -> dict[str, object] | None:
    """How its command ended, for a new guest that must not run it again."""
    code = exit_code(actor)
    return None if code is None else {"code": code, "killed_for": actor.annotations.get(KILLED_FOR, "")}


def seed(actor: Actor) -> int | None:
    return int(actor.annotations[SEED]) if actor.annotations.get(SEED) else None


def last_error(actor: Actor) -> str:
    return (exit_code(actor) is not None and actor.annotations.get(KILLED_FOR)) or actor.last_error


def accepted(actor: Actor) -> dict[str, str]:
    return {ACCEPTED: f"{actor.id}/{actor.rollbacks}"}


def new_run(actor: Actor) -> dict[str, str]:
    """The annotations to set after a restart or a rollback that a user asked for."""
    return accepted(actor) | {EXIT_CODE: ""}


def ending_at(actor: Actor, checkpoint: str) -> dict[str, str]:
    """A checkpoint's exit annotations. Empty if the command had not ended, or will be started again."""
    boots = any(kept.boot for kept in actor.checkpoints if kept.snapshot == checkpoint)
    return {} if boots else actor.checkpoint_annotations.get(checkpoint, {})


def reached(actor: Actor) -> dict[str, str]:
    """An actor runs while a checkpoint is stored, so what it does then may be missing from that one too."""
    checkpointing = actor.state is State.RUNNING and actor.pending is not None
    return {REACHED: f"{actor.id}/{actor.generation + checkpointing}/{actor.rollbacks}"}


def is_stopped_by_loss(actor: Actor, spec: ActorSpec) -> bool:
    """Whether its last loss of state forbids a wake until a user resumes it."""
    if (
        not actor.rollbacks
        or actor.state is State.RUNNING
        or accepted(actor).items() <= actor.annotations.items()
    ):
        return False
    if spec.on_state_loss == "stop" or (spec.job and limits.job_failure(actor.rollback_reason)):
        return True
    return spec.on_state_loss == "stop-if-reached" and _lost_work_that_reached(actor)


def _lost_work_that_reached(actor: Actor) -> bool:
    """Whether any rollback since a user last resumed the actor lost work that had outside effects."""
    work, _, losses_before = actor.annotations.get(REACHED, "").rpartition("/")
    owner, _, losses_accepted = actor.annotations.get(ACCEPTED, "").rpartition("/")
    accepted_since = int(losses_accepted) if owner == actor.id else 0
    # A snapshot without RAM starts the command again, and so repeats the work of every generation.
    reboots = actor.files_only and exit_code(actor) is None and work.startswith(f"{actor.id}/")
    lost = reboots or work in (f"{actor.id}/{actor.generation}", f"{actor.id}/{actor.generation + 1}")
    return lost and accepted_since <= int(losses_before) < actor.rollbacks


def require_seen(actor: Actor, seen_rollbacks: int | None) -> None:
    """Raise RolledBack if the actor has rolled back more often than the caller has seen."""
    if seen_rollbacks is not None and actor.rollbacks > seen_rollbacks:
        message = f"actor {actor} is back at its last snapshot: {actor.rollback_reason}"
        raise limits.error_for(RolledBack, actor.rollback_reason)(message, rollbacks=actor.rollbacks)
