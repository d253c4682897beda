"""Forks a Task."""

from __future__ import annotations

import secrets
import uuid

from ax_api.proto import ax_pb2 as ax
from ax_api.resources import edits, status
from ax_api.resources.control import UID_LABEL, Control, call
from ax_api.resources.records import Key, Records, TaskRecord, if_present
from ax_api.team.tree import Tree
from substrate.errors import Error, InvalidArgument
from substrate.proto import control_pb2 as pb


async def fork(
    records: Records, control: Control, tree: Tree, parent: TaskRecord, count: int
) -> list[ax.Task]:
    """Create the copies: records first, so that a crash leaves no actor without an owner."""
    atespace, name = parent.resource.metadata.atespace, parent.resource.metadata.name
    phase = parent.resource.status.phase
    started = parent.progress.boot == edits.boot_fingerprint(parent.resource.spec)
    if not (started and parent.progress.actor_id) or phase == status.TERMINATING:
        raise InvalidArgument(f'task "{name}" is {phase}, with no sandbox to fork')
    uid = uuid.uuid4().hex
    names = [f"{name[:52]}-{secrets.token_hex(5)}" for _ in range(count)]
    children = {Key.of(ax.Task, atespace, child): edits.fork(parent, child, uid) for child in names}
    await tree.add_forks(parent, children)
    source = pb.Ref(atespace=atespace, name=name, id=parent.progress.actor_id)
    try:
        await call(control.Fork(pb.ForkRequest(actor=source, names=names, labels={UID_LABEL: uid})))
    except Error:
        await records.edit_all(ax.Task, dict.fromkeys(children, if_present(edits.terminate)))
        raise
    await records.edit_all(ax.Task, dict.fromkeys(children, if_present(edits.touch)))
    return [child.resource for child in children.values()]
