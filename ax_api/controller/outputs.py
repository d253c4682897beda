"""Keeps a finished Task's outputs in a checkpoint of its actor, and reads them from there with no wake."""

from __future__ import annotations

import asyncio
import posixpath
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress

from ax_api.resources import status
from ax_api.resources.control import Control, call, ending, if_found
from ax_api.resources.outputs import covers, locate
from ax_api.resources.records import TaskRecord
from substrate import errors
from substrate.model.specs import WORKSPACE
from substrate.proto import control_pb2 as pb

ARCHIVE_FOLDER = "outputs"
# A checkpoint's files can be read only within the kept folders, so other outputs are copied here.
COPIES = f"{WORKSPACE}/.ax-outputs"
_FINAL_ERRORS = (
    *(errors.Missing, errors.InvalidArgument, errors.PermissionDenied, errors.Corrupt),
    *(errors.StartFailed, errors.SuspendFailed, errors.LimitExceeded),
)


async def collect(control: Control, record: TaskRecord, actor: pb.Actor) -> None:
    """Keep what `spec.outputs` names, and say in the status what is missing."""
    task, progress = record.resource, record.progress
    ref = pb.Ref(atespace=actor.atespace, name=actor.name, id=actor.id)
    paths = dict(locate(output, actor.spec.cwd or WORKSPACE) for output in task.spec.outputs)
    problems = dict.fromkeys(paths, "it does not exist")
    checkpoints, found = [progress.checkpoint], {}
    try:
        if paths and actor.tier != "new":
            stored = await _look(control, ref, paths, checkpoints)
            if actor.stopped_by_state_loss:  # It cannot be woken to copy them.
                problems |= dict.fromkeys(stored.elsewhere, "it was lost with the sandbox")
            elif stored.elsewhere:
                for name in stored.elsewhere:
                    try:
                        paths[name] = await _copy_to_kept_folder(control, ref, paths[name])
                    except errors.Missing:
                        pass
                    except _FINAL_ERRORS as error:
                        problems[name] = str(error)
                await call(control.SuspendActor(pb.SuspendRequest(actor=ref, park=True)))
                stored = await _look(control, ref, paths, checkpoints)
            found = {name: paths[name] for name in sorted(stored.found)}
    except _FINAL_ERRORS as error:
        problems = dict.fromkeys(paths, str(error))
    progress.checkpoint = checkpoints[-1] if found else ""
    progress.collected, progress.outputs, task.status.outputs[:] = list(task.spec.outputs), found, list(found)
    missing = "; ".join(f"{name}: {why}" for name, why in problems.items() if name not in found)
    status.set_caveat(task.status, "OutputsKept", "OutputsMissing", missing)
    for unused in set(checkpoints) - {"", progress.checkpoint}:
        with suppress(errors.Error):  # It goes with the actor in any case.
            await if_found(control.DropCheckpoint(pb.CheckpointRef(actor=ref, id=unused)))


def read_archive(control: Control, record: TaskRecord) -> AsyncIterator[bytes]:
    """All the outputs, as a tar archive of one folder."""
    kept = _kept(record)
    outermost = {
        name: path
        for name, path in kept.items()
        if not any(covers(other, name) for other in kept.keys() - {name})
    }
    return _read(control, record, outermost, ARCHIVE_FOLDER)


def read_file(control: Control, record: TaskRecord, name: str) -> AsyncIterator[bytes]:
    """The content of an output, or of a file within one."""
    name = posixpath.normpath(name)
    for output, path in _kept(record).items():
        if covers(output, name) and not covers("..", name):
            inner = posixpath.normpath(posixpath.join(path, posixpath.relpath(name, output)))
            return _read(control, record, {name: inner}, "")
    raise errors.Missing(f'{name[:200]!r} is not among the outputs of task "{record.resource.metadata.name}"')


def _kept(record: TaskRecord) -> dict[str, str]:
    task, named = record.resource, f'task "{record.resource.metadata.name}"'
    if not task.spec.outputs:
        raise errors.InvalidArgument(f"{named} has no `outputs` in its spec")
    if task.status.phase not in status.FINISHED:
        raise errors.InvalidArgument(
            f"{named} is {task.status.phase}: outputs are kept when its command ends"
        )
    if not record.progress.outputs:
        why = status.condition(task.status, "OutputsKept") or status.condition(task.status, "Ready")
        raise errors.Missing(f"{named} left no outputs" + (f" ({why.message})" if why else ""))
    return record.progress.outputs


async def _read(
    control: Control, record: TaskRecord, paths: dict[str, str], folder: str
) -> AsyncIterator[bytes]:
    metadata, progress = record.resource.metadata, record.progress
    ref = pb.Ref(atespace=metadata.atespace, name=metadata.name, id=progress.actor_id)
    request = pb.CheckpointFiles(actor=ref, checkpoint=progress.checkpoint, paths=paths, folder=folder)
    stream = control.ReadCheckpointFiles(request)
    with ending(stream):
        async for chunk in stream:
            yield chunk.data


async def _look(
    control: Control, ref: pb.Ref, paths: dict[str, str], checkpoints: list[str]
) -> pb.StoredPaths:
    """Take a checkpoint, add it to `checkpoints`, and look for the paths in it."""
    checkpoints.append((await call(control.Checkpoint(ref))).id)
    request = pb.CheckpointFiles(actor=ref, checkpoint=checkpoints[-1], paths=paths)
    return await call(control.ListCheckpointFiles(request))


async def _copy_to_kept_folder(control: Control, ref: pb.Ref, path: str) -> str:
    """Copy a file or folder within the sandbox, which wakes it. Returns the copy's path."""
    folder = f"{COPIES}/{secrets.token_hex(4)}"
    reading = control.ReadFile(pb.FileRequest(actor=ref, path=path, archive=True))
    writing = control.WriteFile()
    with ending(writing), ending(reading):
        file = pb.FileRequest(actor=ref, path=folder, archive=True)
        with suppress(asyncio.InvalidStateError):  # The writer has failed, and says why below.
            async for chunk in reading:
                await writing.write(pb.WriteFileRequest(file=file, data=chunk.data))
            await writing.write(pb.WriteFileRequest(file=file, last=True))
        await writing.done_writing()
        await writing
    return f"{folder}/{posixpath.basename(path)}"
