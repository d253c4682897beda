"""A Task's status, from what its actor is doing. No I/O."""

from __future__ import annotations

from ax_api.proto import ax_pb2 as ax
from ax_api.resources import status
from ax_api.resources.records import TaskRecord
from substrate.model import limits
from substrate.proto import control_pb2 as pb

_INT32_MAX = 2**31 - 1
_KILLED = 137


def is_finished(actor: pb.Actor) -> bool:
    return actor.HasField("exit_code")


def has_woken(actor: pb.Actor) -> bool:
    """Whether the actor is running, or has already run to its end."""
    return actor.state == "Running" or is_finished(actor)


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
    if actor.rollbacks > progress.rollbacks:
        message = f"went back to its last snapshot, losing the work since (rollback {actor.rollbacks})"
        message += f": {actor.last_error}" if actor.last_error else ""
        status.set_condition(current, "StateLost", True, "RolledBack", message)
        status.add_event(current, "RolledBack", message, warning=True)
    elif actor.last_error and actor.last_error != progress.last_error:
        status.add_event(current, "SandboxError", actor.last_error, warning=True)
    progress.rollbacks, progress.last_error = actor.rollbacks, actor.last_error


def observe_phase(record: TaskRecord, actor: pb.Actor) -> None:
    """Set the Task's phase. Every requested suspend and resume must have been carried out."""
    task, current = record.resource, record.resource.status
    limit = limits.job_failure(actor.last_error)
    if limit and (actor.exit_code == _KILLED or actor.stopped_by_state_loss):
        status.set_phase(current, status.FAILED, limit, actor.last_error, exit_code=_KILLED)
        return
    if is_finished(actor):
        code = actor.exit_code
        phase, reason = (status.FAILED, "CommandFailed") if code else (status.COMPLETED, "CommandSucceeded")
        message = f"the command exited with code {code}"
        if code and actor.usage.last_cut and record.progress.cut_run == _run_number(actor):
            reason, message = "ModelCallCut", f"{actor.usage.last_cut}, and then {message}"
        status.set_phase(current, phase, reason, message, exit_code=code)
        return
    if actor.stopped_by_state_loss:
        advice = f"unsaved work was lost; `ax resume {actor.name}` carries on from the last snapshot"
        status.set_phase(current, status.FAILED, "StateLost", advice)
        return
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
