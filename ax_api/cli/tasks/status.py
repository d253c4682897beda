"""What a Task's status says, and following it as it changes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ax_api.cli.resources.kinds import TASK
from ax_api.cli.resources.tables import phase
from ax_api.cli.session import Session
from ax_api.proto import ax_pb2 as ax
from ax_api.resources.status import condition
from substrate.errors import NotFound, Timeout, Unavailable


def reason(task: ax.Task) -> str:
    """Why the Task is not Ready, if its status says."""
    ready = condition(task.status, "Ready")
    return (ready.message or ready.reason) if ready and ready.status != "True" else ""


def summary(task: ax.Task) -> str:
    return f'task "{task.metadata.name}" is {phase(task)}' + (f": {why}" if (why := reason(task)) else "")


def changes(
    session: Session,
    atespace: str,
    labels: Mapping[str, str],
    names: Sequence[str],
    timeout: float | None = None,
) -> Iterator[ax.WatchTaskResponse]:
    """What WatchTasks sends. Never ends: raises Timeout, or Unavailable."""
    request = ax.WatchTasksRequest(atespace=atespace, labels=labels, names=names)
    stream = session.extensions.WatchTasks(request, timeout=timeout)
    try:
        with session.calls():
            yield from stream
    finally:
        stream.cancel()
    raise Unavailable("the server ended the watch")


def states(session: Session, name: str, timeout: float | None = None) -> Iterator[ax.Task]:
    """The Task now and after each change. Never ends: raises NotFound once it is gone, or Timeout."""
    task = TASK.get(session, session.atespace, name)  # Even with no time left.
    yield task
    request = ax.WatchTaskRequest(atespace=session.atespace, name=name, follow=True)
    stream = session.ax.WatchTask(request, timeout=timeout)
    try:
        with session.calls():
            for message in stream:
                if message.action == "DELETED":
                    raise NotFound(f'task "{name}" was deleted')
                yield (task := message.task)
    except Timeout:
        raise Timeout(f"timed out; {summary(task)}") from None
    finally:
        stream.cancel()
    raise Unavailable(f"the server ended the watch; {summary(task)}")
