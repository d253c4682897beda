"""A Task's status, from what its actor is doing. No I/O."""

from __future__ import annotations

from typing import NamedTuple

from ax_api.proto import ax_pb2 as ax
from ax_api.resources import status
from ax_api.resources.records import TaskRecord
from substrate.model import limits
from substrate.proto import control_pb2 as pb

_INT32_MAX = 2**31 - 1
_KILLED = 137


class Ending(NamedTuple):
    phase: str
    reason: str
    message: str
    exit_code: int | None
    is_platform_fault: bool = False  # The command did nothing wrong, and broke no limit of its own.
    may_have_reached_outside: bool = True  # Anything but a Model.


def is_finished(actor: pb.Actor) -> bool:
    return actor.HasField("exit_code")


def has_woken(actor: pb.Actor) -> bool:
    """Whether the actor is running, or has already run to its end."""
    return actor.state == "Running" or is_finished(actor)


def digest(actor: pb.Actor) -> int:
    """A hash of all that a Task's status can depend on."""
    return hash(
        (
            *(actor.id, actor.state, actor.worker_address, actor.incarnation, actor.rollbacks),
            *(is_finished(actor), actor.exit_code, actor.last_error, actor.usage.SerializeToString()),
            *(actor.explicitly_suspended, actor.stopped_by_state_loss, actor.wake_failed),
        )
    )


def observe_facts(record: TaskRecord, actor: pb.Actor) -> None:
    """Copy the actor's usage, refusals and errors into the Task's status."""
    current, progress = record.resource.status, record.progress
    current.actor, current.worker_ip = actor.name, actor.worker_address
    own = actor.usage.prompt_tokens, actor.usage.completion_tokens
    prompt, completion = map(sum, zip(own, *progress.goal_tokens.values(), strict=True))
    if prompt or completion:
        current.usage.prompt_tokens = min(prompt, _INT32_MAX)
        current.usage.completion_tokens = min(completion, _INT32_MAX)
    del current.refusals[:]
    for destination, count, reason, rule in progress.refusals:
        current.refusals.add(
            destination=destination, count=count, reason=f"while preparing: {reason}", rule=rule
        )
    current.refusals.extend(
        ax.Refusal(destination=each.destination, count=each.count, reason=each.reason, rule=each.rule)
        for each in actor.usage.refusals
    )
    if actor.usage.cut_calls > progress.cut_calls:
        status.add_event(
            current, "ModelCallCut", actor.usage.last_cut or "a model call was cut", warning=True
        )
        progress.cut_run = _run_number(actor)
    progress.cut_calls = actor.usage.cut_calls if actor.HasField("usage") else progress.cut_calls
    if actor.HasField("usage"):
        _observe_model_calls(record, actor.usage)
    if actor.rollbacks > progress.rollbacks:
        message = f"went back to its last snapshot, losing the work since (rollback {actor.rollbacks})"
        message += f": {actor.last_error}" if actor.last_error else ""
        status.set_condition(current, "StateLost", True, "RolledBack", message)
        status.add_event(current, "RolledBack", message, warning=True)
    elif actor.last_error and actor.last_error != progress.last_error:
        status.add_event(current, "SandboxError", actor.last_error, warning=True)
    progress.rollbacks, progress.last_error = actor.rollbacks, actor.last_error


def _observe_model_calls(record: TaskRecord, usage: pb.Usage) -> None:
    """Show why the latest model call failed, if that was in this attempt."""
    if usage.failed_calls > record.progress.failed_calls or not usage.last_failure:
        reason = "BudgetExhausted" if usage.over_budget else "ProviderError"
        status.set_caveat(record.resource.status, "ModelCallsAnswered", reason, usage.last_failure)
    record.progress.failed_calls = usage.failed_calls


def ending_of(record: TaskRecord, actor: pb.Actor) -> Ending | None:
    """How the present attempt ended. None while it goes on."""
    code = actor.exit_code if is_finished(actor) else None
    if record.progress.expired:
        reason = (record.intent.timed_out and record.intent.timed_out_reason) or "DeadlineExceeded"
        return Ending(status.FAILED, reason, record.progress.expired, code)
    limit = limits.job_failure(actor.last_error)
    # A Gateway that allows nothing now may have allowed more earlier in the attempt.
    has_egress = bool(actor.spec.access.egress or record.resource.spec.gateway.name)
    if limit and (code == _KILLED or actor.stopped_by_state_loss):
        is_fault = not limits.is_own(actor.last_error)
        return Ending(status.FAILED, limit, actor.last_error, _KILLED, is_fault, has_egress)
    if code is None:
        lost = Ending(status.FAILED, "StateLost", "unsaved work was lost", None, is_platform_fault=True)
        return lost if actor.stopped_by_state_loss else None
    message = f"the command exited with code {code}"
    if not code:
        return Ending(status.COMPLETED, "CommandSucceeded", message, code)
    if actor.usage.last_cut and record.progress.cut_run == _run_number(actor):
        message = f"{actor.usage.last_cut}, and then {message}"
        return Ending(
            status.FAILED,
            "ModelCallCut",
            message,
            code,
            is_platform_fault=True,
            may_have_reached_outside=has_egress,
        )
    if failed_call := status.condition(record.resource.status, "ModelCallsAnswered"):
        message += f", after {failed_call.message}"
    return Ending(status.FAILED, "CommandFailed", message, code)


def observe_phase(record: TaskRecord, actor: pb.Actor) -> None:
    """Set the Task's phase. Every requested suspend and resume must have been carried out."""
    task, current = record.resource, record.resource.status
    if ending := ending_of(record, actor):
        advice = f"; `ax resume {task.metadata.name}` carries on from the last snapshot"
        message = ending.message + (advice if ending.reason == "StateLost" else "")
        current.platform_faults += ending.is_platform_fault and current.phase != status.FAILED
        status.set_phase(current, ending.phase, ending.reason, message, exit_code=ending.exit_code)
        record.progress.has_ended = is_finished(actor) or bool(record.progress.expired)
        return
    record.progress.has_ended = False
    # A request through the router, or a call to the Control API, also suspends and resumes.
    if task.spec.suspend != actor.explicitly_suspended:
        task.spec.suspend = actor.explicitly_suspended
    workspace = status.condition(current, "WorkspaceReady")
    if actor.explicitly_suspended:
        status.set_phase(current, status.SUSPENDED, "TaskSuspended")
    elif actor.wake_failed:
        status.set_phase(current, status.RUNNING, "WakeFailed", actor.last_error)
    elif workspace and workspace.status != "True":
        status.set_phase(current, status.RUNNING, workspace.reason, workspace.message)
    elif task.spec.runner == "image" and not record.progress.runner_ready:
        status.set_phase(current, status.RUNNING, "WorkspaceInitializing", "the image's runner is not ready")
    else:
        status.set_phase(current, status.RUNNING, "TaskRunning", ready=True)


def _run_number(actor: pb.Actor) -> int:
    """Numbers the actor's runs: a restart changes it, and a loss of state does not."""
    return actor.incarnation - actor.rollbacks
