"""What each request does to a record. No I/O."""

from __future__ import annotations

import copy
import hashlib
import time
import uuid

from google.protobuf.message import Message

from ax_api.proto import ax_pb2 as ax
from ax_api.resources import status
from ax_api.resources.records import Intent, R, Record, TaskRecord
from ax_api.resources.validation import API_VERSION
from substrate.errors import AlreadyExists, InvalidArgument
from substrate.model.names import DEFAULT_ATESPACE

FORK_SECONDS = 300


def fingerprint(message: Message) -> str:
    return hashlib.sha256(message.SerializeToString(deterministic=True)).hexdigest()[:32]


def boot_fingerprint(spec: ax.TaskSpec) -> str:
    """A digest of the fields that only a restart can change."""
    fixed = ax.TaskSpec(
        image=spec.image,
        command=spec.command,
        env=spec.env,
        resources=spec.resources,
        workspaces=spec.workspaces,
        models=spec.models,
        runner=spec.runner,
        on_state_loss=spec.on_state_loss,
    )
    return fingerprint(fixed)


def series(boot: str, reruns: int) -> str:
    """Names the attempts that share one spec and one rerun, and so their retries and approvals."""
    return f"{boot}/{reruns}"


def replace(old: Record[R] | None, sent: R) -> Record[R]:
    """The record for an applied resource. Its spec gets no defaults, or each apply would change it."""
    new = copy.deepcopy(sent)
    new.api_version = new.api_version or API_VERSION
    new.kind = new.kind or type(new).__name__
    new.metadata.atespace = new.metadata.atespace or DEFAULT_ATESPACE
    if not new.metadata.HasField("creation_timestamp"):
        if old:
            new.metadata.creation_timestamp.CopyFrom(old.resource.metadata.creation_timestamp)
        else:
            new.metadata.creation_timestamp.GetCurrentTime()
    return Record(new)


def replace_task(old: TaskRecord | None, sent: ax.Task, *, apply: bool = False) -> TaskRecord:
    """With `apply`, only a changed `suspend`, or a restart, undoes a suspend or resume since the last one."""
    task = replace(old, sent).resource
    if old is None:
        task.status.CopyFrom(ax.TaskStatus(id=f"task-{task.metadata.name}-{int(time.time())}"))
        status.set_phase(task.status, status.PENDING, "Accepted")
        task.status.applied_suspend = task.spec.suspend
        uid = uuid.uuid4().hex
        return Record(task, Intent(uid=uid, token_account=uid))
    if old.resource.status.phase == status.TERMINATING:
        raise AlreadyExists(f'task "{task.metadata.name}" is being deleted: apply it again once it is gone')
    before, old.resource = old.resource, task
    task.status.CopyFrom(before.status)
    if applies_suspend(task.spec, before) if apply else task.spec.suspend != before.spec.suspend:
        task.status.applied_suspend = task.spec.suspend
    elif task.spec.suspend != before.spec.suspend:
        task.spec.suspend = before.spec.suspend
    if task == before:
        return old
    touch(old)
    if task.spec.suspend != before.spec.suspend:
        old.intent.requested_at, old.intent.from_files = old.intent.generation, False
    if task.spec.gateway.name != before.spec.gateway.name:
        status.await_rules(task.status)
    if boot_fingerprint(task.spec) != boot_fingerprint(before.spec):
        old.intent.from_files, old.intent.timed_out = False, ""
        # At once, so that nobody who now waits for the Task takes the last run's result for this one's.
        status.set_phase(task.status, status.PENDING, "SpecChanged")
    return old


def applies_suspend(sent: ax.TaskSpec, stored: ax.Task) -> bool:
    """Whether `ax apply` of this spec also sets its `suspend`."""
    restarts = boot_fingerprint(sent) != boot_fingerprint(stored.spec)
    return restarts or sent.suspend != stored.status.applied_suspend


def touch(record: TaskRecord) -> TaskRecord:
    """Have the controller look at everything again, which also retries a Task that could not start."""
    record.intent.generation += 1
    if record.progress.failure and record.resource.status.phase == status.FAILED:
        status.set_phase(record.resource.status, status.PENDING, "Retrying")
    return record


def touch_rules(record: TaskRecord) -> TaskRecord:
    status.await_rules(record.resource.status)
    return touch(record)


def suspend(record: TaskRecord) -> TaskRecord:
    record.resource.spec.suspend = True
    return _request(record, from_files=False)


def resume(record: TaskRecord, from_files: bool) -> TaskRecord:
    task = record.resource
    task.spec.suspend = False
    # Release 0.1.0 did not store `has_ended`.
    has_ended = record.progress.has_ended or status.reason(task.status) in ("CommandFailed", "ModelCallCut")
    if task.status.phase == status.FAILED and not has_ended:
        status.set_phase(task.status, status.PENDING, "Retrying")
    return _request(record, from_files)


def rerun(record: TaskRecord) -> TaskRecord:
    task = record.resource
    if task.status.phase not in status.FINISHED:
        raise InvalidArgument(
            f'task "{task.metadata.name}" is {task.status.phase}: only a finished Task can be rerun'
        )
    record.intent.reruns += 1
    record.intent.timed_out, task.spec.suspend = "", False
    status.set_phase(task.status, status.PENDING, "Rerun", "it starts again on fresh files")
    return _request(record, from_files=False)


def time_out(record: TaskRecord, why: str, reason: str = "") -> TaskRecord:
    """Fail an unfinished Task as if its own deadline had passed."""
    if record.intent.timed_out or record.resource.status.phase in (*status.FINISHED, status.TERMINATING):
        return record
    record.intent.timed_out, record.intent.timed_out_reason = why, reason
    return touch(record)


def terminate(record: TaskRecord, reason: str = "Deleting") -> TaskRecord:
    status.set_phase(record.resource.status, status.TERMINATING, reason)
    return touch(record)


def fork(parent: TaskRecord, name: str, uid: str) -> TaskRecord:
    """The record of a forked Task, which is written before its actor is forked."""
    source = parent.resource
    metadata = ax.ObjectMeta(name=name, atespace=source.metadata.atespace, labels=source.metadata.labels)
    metadata.labels["ax.io/forked-from"] = source.metadata.name
    child = replace_task(None, ax.Task(metadata=metadata, spec=source.spec))
    child.resource.spec.suspend = False
    child.resource.status.image = source.status.image
    child.resource.status.conditions.extend(
        entry
        for entry in source.status.conditions
        if entry.type not in ("Ready", "GatewayReady", "StateLost", "OutputsKept", "ModelCallsAnswered")
    )
    status.add_event(child.resource.status, "Forked", f'from task "{source.metadata.name}"')
    child.intent = Intent(uid, parent.intent.token_account, fork_deadline=time.time() + FORK_SECONDS)
    child.progress.boot, child.progress.files_version = parent.progress.boot, parent.progress.files_version
    # A copy of a Task that has failed for good is for looking at, and a retry would drop its files.
    child.progress.series = series(parent.progress.boot, 0)
    child.progress.has_ended = parent.progress.has_ended
    child.progress.bound = dict(parent.progress.bound)
    child.progress.folders = list(parent.progress.folders)
    child.progress.mcp_rules = list(parent.progress.mcp_rules)
    return child


def _request(record: TaskRecord, from_files: bool) -> TaskRecord:
    touch(record)
    record.intent.requested_at, record.intent.from_files = record.intent.generation, from_files
    return record
