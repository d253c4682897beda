"""Decides when a Task's command starts again and when its time is up, and counts its attempts. No I/O.

Every attempt runs in the Task's one actor, so its log, its usage and its token budget carry on.
"""

from __future__ import annotations

from ax_api.controller.observation import Ending
from ax_api.proto import ax_pb2 as ax
from ax_api.resources import edits, status, timers
from ax_api.resources.records import TaskRecord

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 30
LONGEST_FAULT_PAUSE_SECONDS = 300  # Nothing but its deadline bounds the number of a Task's faults.
_STARTS_AGAIN = "it starts again on fresh files"


def follow_requests(record: TaskRecord, boot: str) -> None:
    """After a rerun or a changed spec, give the Task its whole deadline and all its retries again."""
    current, progress, reruns = record.resource.status, record.progress, record.intent.reruns
    if progress.series != (series := edits.series(boot, reruns)):
        progress.series, progress.expired, progress.has_ended = series, "", False
        progress.failures, progress.faults, progress.retry_at = 0, 0, 0
        current.ClearField("started_at")
    if progress.reruns != reruns:
        progress.reruns, progress.files_version = reruns, progress.files_version + 1
        progress.boot, progress.bound, progress.folders, progress.refusals = "", {}, [], []
        for kind in ("StateLost", "WorkspaceComplete", "WorkspaceReady"):
            status.set_caveat(current, kind, "", "")
        begin_attempt(record)


def begin_attempt(record: TaskRecord) -> None:
    """Forget what belonged to the attempt before."""
    progress = record.progress
    progress.obeyed, progress.collected, progress.outputs = -1, [], {}
    progress.is_counted = progress.has_ended = progress.runner_ready = False
    del record.resource.status.outputs[:]
    for kind in ("OutputsKept", "ModelCallsAnswered"):
        status.set_caveat(record.resource.status, kind, "", "")


def count_start(record: TaskRecord) -> None:
    current = record.resource.status
    current.attempts += not record.progress.is_counted
    record.progress.is_counted = True
    if not current.HasField("started_at"):
        current.started_at.GetCurrentTime()


def check_deadline(record: TaskRecord, now: float) -> None:
    task, progress = record.resource, record.progress
    if not progress.expired and task.status.phase not in status.FINISHED:
        progress.expired = record.intent.timed_out
        if now >= (deadline := timers.deadline(record)) and not progress.expired:
            is_own = deadline != record.intent.not_after
            progress.expired = (
                f"its deadline of {task.spec.deadline} passed" if is_own else "its parent's deadline passed"
            )
    if progress.expired:
        progress.failure, progress.retry_at = None, 0


def try_again(record: TaskRecord, ending: Ending, now: float) -> bool:
    """Schedule another attempt if this ending calls for one. A Task that was shown as finished stays so."""
    allowed, current, progress = record.resource.spec.retries, record.resource.status, record.progress
    is_over = progress.expired or progress.has_ended or current.phase in status.FINISHED
    if ending.phase != status.FAILED or is_over:
        return False
    if ending.is_platform_fault and _may_repeat(record.resource.spec, ending):
        pause = _pause(progress.faults, LONGEST_FAULT_PAUSE_SECONDS)
        progress.faults += 1
        cost = "the fault was the platform's, so this uses up no retry"
    elif progress.failures < allowed:
        pause = _pause(progress.failures, LONGEST_PAUSE_SECONDS)
        progress.failures += 1
        cost = f"retry {progress.failures} of {allowed}"
    else:
        return False
    current.platform_faults += ending.is_platform_fault
    progress.retry_at = now + pause
    progress.files_version += 1
    begin_attempt(record)
    status.add_event(current, ending.reason, f"attempt {current.attempts}: {ending.message}", warning=True)
    status.set_phase(current, status.PENDING, "BackOff", f"{_STARTS_AGAIN} ({cost})")
    return True


def _may_repeat(spec: ax.TaskSpec, ending: Ending) -> bool:
    """Whether work may be done again after a platform fault. Without `retries`, `onStateLoss` decides."""
    if spec.retries or spec.on_state_loss == "Resume":
        return True
    return not (spec.on_state_loss or ending.may_have_reached_outside)


def _pause(earlier: int, longest: float) -> float:
    return min(FIRST_PAUSE_SECONDS * (1 << min(earlier, 16)), longest)


def show_back_off(record: TaskRecord) -> None:
    """An edit that crosses `try_again` keeps the earlier phase, in which no timer would start the retry."""
    if record.resource.status.phase != status.PENDING:
        status.set_phase(record.resource.status, status.PENDING, "BackOff", _STARTS_AGAIN)
