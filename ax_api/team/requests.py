"""What asking for approval, and deciding, do to a Task's record. No I/O."""

from __future__ import annotations

import secrets
import time
from collections.abc import Collection

from ax_api.proto import ax_pb2 as ax
from ax_api.resources import edits, status
from ax_api.resources.records import Approval, TaskRecord
from substrate.errors import AlreadyExists, InvalidArgument, NoCapacityByLimit, NotFound

PENDING, APPROVED, DENIED = "Pending", "Approved", "Denied"

MAX_TEXT = 4000
MAX_PENDING, MAX_USED, MAX_DECIDED = 32, 16, 256


def of_this_run(record: TaskRecord) -> list[Approval]:
    """A rerun or a new spec is other work than what a person decided about, so it asks again."""
    run = _run(record) if record.intent.approvals else ""
    return [each for each in record.intent.approvals if each.run == run]


def pending(record: TaskRecord) -> list[Approval]:
    """The requests that await a decision, oldest first."""
    if _is_over(record):
        return []
    attempt = record.progress.files_version
    return [each for each in of_this_run(record) if each.state == PENDING and each.attempt == attempt]


def find(record: TaskRecord, action: str, host: str, taken: Collection[str]) -> Approval | None:
    """The request that asking again for this means. `taken` are decisions that are on their way."""
    same = (each for each in of_this_run(record) if (each.action, each.host) == (action, host))
    return next((each for each in same if not each.is_used and each.id not in taken), None)


def ask(record: TaskRecord, action: str, host: str, taken: Collection[str]) -> tuple[Approval, bool]:
    """The request for this action, and whether it is a new one."""
    found, name = find(record, action, host, taken), record.resource.metadata.name
    if found and found.state != PENDING:
        return found, False
    if _is_over(record):
        raise InvalidArgument(
            f'task "{name}" is {record.resource.status.phase}, so it cannot ask for approval'
        )
    approval = found or Approval(secrets.token_hex(4), action, host, _run(record), time.time())
    if not found:
        if len(waiting := pending(record)) >= MAX_PENDING:
            raise NoCapacityByLimit(f'task "{name}" already has {MAX_PENDING} requests that await a decision')
        decided = [each for each in of_this_run(record) if each.state != PENDING]
        used = [each for each in decided if each.is_used][-MAX_USED:]
        unused = [each for each in decided if not each.is_used][-MAX_DECIDED:]
        record.intent.approvals = sorted([*used, *unused, *waiting], key=lambda each: each.requested_at)
        record.intent.approvals.append(approval)
    approval.attempt = record.progress.files_version
    show_in_status(record)
    return approval, not found


def decide(record: TaskRecord, id: str, state: str, reason: str, by: str) -> Approval:
    """Decide the request with this id. A decision is final."""
    name = record.resource.metadata.name
    if not id:
        raise InvalidArgument(
            "name the request by its id, so that the decision is about the one that you saw"
        )
    if len(reason) > MAX_TEXT:
        raise InvalidArgument(f"the reason has {len(reason)} characters: the limit is {MAX_TEXT}")
    found = next((each for each in of_this_run(record) if each.id == id), None)
    if found and found.state != PENDING:
        raise AlreadyExists(f'request {id} of task "{name}" was {found.state.lower()} by {found.decided_by}')
    if not found or found not in pending(record):
        raise NotFound(f'task "{name}" is not waiting for a decision on {id[:80]!r}')
    found.state, found.reason, found.decided_by, found.decided_at = state, reason, by, time.time()
    show_in_status(record)
    return found


def mark_used(record: TaskRecord, id: str) -> TaskRecord:
    for each in record.intent.approvals:
        each.is_used |= each.id == id
    return record


def show_in_status(record: TaskRecord) -> None:
    record.resource.status.ClearField("pending_approval")
    for oldest in pending(record)[:1]:
        shown = record.resource.status.pending_approval
        shown.id, shown.action = oldest.id, oldest.action
        shown.requested_at.FromMilliseconds(int(oldest.requested_at * 1000))


def to_proto(record: TaskRecord, approval: Approval) -> ax.Approval:
    metadata = record.resource.metadata
    shown = ax.Approval(
        atespace=metadata.atespace,
        name=metadata.name,
        id=approval.id,
        action=approval.action,
        host=approval.host,
        state=approval.state,
        decided_by=approval.decided_by,
        reason=approval.reason,
    )
    shown.requested_at.FromMilliseconds(int(approval.requested_at * 1000))
    if approval.decided_at:
        shown.decided_at.FromMilliseconds(int(approval.decided_at * 1000))
    return shown


def check_action(action: str) -> str:
    if not action.strip():
        raise InvalidArgument("the action is empty: say what a person is to approve")
    if len(action) > MAX_TEXT:
        raise InvalidArgument(f"the action has {len(action)} characters: the limit is {MAX_TEXT}")
    return action


def _run(record: TaskRecord) -> str:
    return edits.series(edits.boot_fingerprint(record.resource.spec), record.intent.reruns)


def _is_over(record: TaskRecord) -> bool:
    return record.resource.status.phase in (*status.FINISHED, status.TERMINATING)
