"""Reads and sets a Task's phase, conditions and events."""

from __future__ import annotations

from ax_api.proto import ax_pb2 as ax

PENDING, RUNNING, SUSPENDED = "Pending", "Running", "Suspended"
COMPLETED, FAILED, TERMINATING = "Completed", "Failed", "Terminating"
FINISHED = (COMPLETED, FAILED)

RULES_PENDING, TTL_EXPIRED = "PoliciesPending", "TTLExpired"

MAX_EVENTS = 20
MAX_MESSAGE = 2000


def condition(status: ax.TaskStatus, kind: str) -> ax.Condition | None:
    return next((found for found in status.conditions if found.type == kind), None)


def reason(status: ax.TaskStatus) -> str:
    """The one word for why the Task is in its phase."""
    return ready.reason if (ready := condition(status, "Ready")) else ""


def set_condition(status: ax.TaskStatus, kind: str, holds: bool, reason: str, message: str = "") -> bool:
    """Set a condition, and return whether it changed. Its transition time follows `holds` alone."""
    entry = condition(status, kind) or status.conditions.add(type=kind)
    before = (entry.status, entry.reason, entry.message)
    if entry.status != str(holds):
        entry.last_transition_time.GetCurrentTime()
    entry.status, entry.reason, entry.message = str(holds), reason, _bounded(message)
    return before != (entry.status, entry.reason, entry.message)


def set_caveat(status: ax.TaskStatus, kind: str, reason: str, message: str) -> None:
    """Set a condition to False with this message, or remove it if the message is empty."""
    if message:
        if set_condition(status, kind, False, reason, message):
            add_event(status, reason, message, warning=True)
    elif entry := condition(status, kind):
        status.conditions.remove(entry)


def await_rules(status: ax.TaskStatus) -> None:
    if condition(status, "GatewayReady"):
        set_condition(status, "GatewayReady", False, RULES_PENDING, "the changed rules are not in force yet")


def add_event(status: ax.TaskStatus, reason: str, message: str, *, warning: bool = False) -> None:
    message = _bounded(message)
    if status.events and (status.events[-1].reason, status.events[-1].message) == (reason, message):
        return
    event = status.events.add(type="Warning" if warning else "Normal", reason=reason, message=message)
    event.time.GetCurrentTime()
    del status.events[:-MAX_EVENTS]


def set_phase(
    status: ax.TaskStatus,
    phase: str,
    reason: str,
    message: str = "",
    *,
    ready: bool = False,
    exit_code: int | None = None,
) -> None:
    """Set the phase, the Ready condition, the exit code and the finishing time. A change adds an event."""
    if set_condition(status, "Ready", ready, reason, message) or status.phase != phase:
        add_event(status, reason, message, warning=phase == FAILED)
    status.phase = phase
    if phase not in FINISHED:
        status.ClearField("finished_at")
    elif not status.HasField("finished_at"):
        status.finished_at.GetCurrentTime()
    if exit_code is None:
        status.ClearField("exit_code")
    else:
        status.exit_code = exit_code


def _bounded(message: str) -> str:
    if len(message) <= MAX_MESSAGE:
        return message
    return f"{message[: MAX_MESSAGE // 2]} ... {message[-MAX_MESSAGE // 2 :]}"
