"""Forks a Task."""

from __future__ import annotations

import secrets
import uuid
from functools import partial

from ax_api.proto import ax_pb2 as ax
from ax_api.resources import edits, status
from ax_api.resources.control import UID_LABEL, Control, call
from ax_api.resources.records import Records, TaskRecord
from substrate.errors import AlreadyExists, Error, InvalidArgument
from substrate.proto import control_pb2 as pb


async def fork(records: Records, control: Control, parent: TaskRecord, count: int) -> list[ax.Task]:
    """Create the copies: records first, so that a crash leaves no actor without an owner."""
    atespace, name = parent.resource.metadata.atespace, parent.resource.metadata.name
    phase = parent.resource.status.phase
    started = parent.progress.boot == edits.boot_fingerprint(parent.resource.spec)
    if not (started and parent.progress.actor_id) or phase == status.TERMINATING:
        raise InvalidArgument(f'task "{name}" is {phase}, with no sandbox to fork')
    uid = uuid.uuid4().hex
    children: dict[str, ax.Task] = {}
    try:
        for _ in range(count):
            child = f"{name[:52]}-{secrets.token_hex(5)}"
            record = edits.fork(parent, child, uid)
            await records.edit(ax.Task, atespace, child, partial(_create, record))
            children[child] = record.resource
        source = pb.Ref(atespace=atespace, name=name, id=parent.progress.actor_id)
        await call(control.Fork(pb.ForkRequest(actor=source, names=list(children), labels={UID_LABEL: uid})))
    except Error:
        for child in children:
            await records.edit(ax.Task, atespace, child, lambda old: old and edits.terminate(old))
        raise
    for child in children:
        await records.edit(ax.Task, atespace, child, lambda old: old and edits.touch(old))
    return list(children.values())


def _create(new: TaskRecord, old: TaskRecord | None) -> TaskRecord:
    if old:
        raise AlreadyExists(f'task "{new.resource.metadata.name}" already exists')
    return new
