"""`ax suspend`, `ax resume` and `ax fork`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import click

from ax_api.cli.resources import arguments
from ax_api.cli.resources.kinds import ACTOR, TASK, Kind
from ax_api.cli.resources.tables import phase
from ax_api.cli.session import SLOW, Session, pass_session
from ax_api.cli.tasks import status
from ax_api.cli.text import printable, report
from ax_api.proto import ax_pb2 as ax
from ax_api.resources.status import reason
from substrate.errors import Error, InvalidArgument
from substrate.proto import control_pb2 as pb

_words = arguments.words_argument("[task|actor] NAME...", (TASK, ACTOR))
_no_wait = click.option("--no-wait", is_flag=True, help="For a Task, return once the request is recorded.")
_OVER = ("Completed", "Failed", "Terminating")
_WAKING = ("Retrying", "Starting")


class _Over(Error):
    """The Task has ended. That is no error for one that a selector chose."""


@click.command()
@_words
@arguments.selector_option
@arguments.all_option
@_no_wait
@pass_session
def suspend(session: Session, /, no_wait: bool, **chosen: Any) -> None:
    """Store a Task's or actor's processes and files, and free its memory.

    It stays suspended until it is resumed or a request reaches it. If the suspend fails, it keeps running.

    \b
    Examples:
      ax suspend task hello
      ax suspend actors --all
    """

    def act(kind: Kind, found: Any) -> str:
        name = kind.metadata(found).name
        store = pb.SuspendRequest(actor=_ref(session, name))
        if kind is ACTOR:
            session.control.SuspendActor(store, timeout=SLOW)
            return "already suspended" if found.explicitly_suspended and not found.worker else "suspended"
        if phase(found) in _OVER and not found.status.worker_ip:
            raise _Over(f"there is nothing to suspend, since {status.summary(found)}")
        if phase(found) in _OVER:  # Someone has woken its sandbox since.
            session.control.SuspendActor(store, timeout=SLOW)
            return "suspended"
        task = session.ax.SuspendTask(ax.SuspendTaskRequest(atespace=session.atespace, name=name))
        if phase(task) == "Suspended" and found.spec.suspend:
            return "already suspended"
        if not no_wait and phase(task) == "Running":
            # The controller asks for the same, but answers a failure by trying again. This call reports it.
            session.control.SuspendActor(store, timeout=SLOW)
            task = _once_acted_on(session, task, lambda task: phase(task) != "Running")
            if phase(task) == "Running":
                raise Error("it was stored, but a request or a resume has woken it again")
        if phase(task) in _OVER:
            raise _Over(f"it was not suspended, since {status.summary(task)}")
        return "suspended" if phase(task) == "Suspended" and found.status.phase == "Running" else "suspending"

    _for_each(session, act, **chosen)


@click.command()
@_words
@click.option("--boot", is_flag=True, help="Start afresh on its kept files, giving up the processes' memory.")
@click.option("--worker", default="", metavar="NAME", help="Wake it on this worker.")
@arguments.selector_option
@arguments.all_option
@_no_wait
@pass_session
def resume(session: Session, /, boot: bool, worker: str, no_wait: bool, **chosen: Any) -> None:
    """Wake a Task or actor, with its processes and files as they were.

    \b
    Examples:
      ax resume task hello
      ax resume actor c1 --worker WORKER
    """

    def act(kind: Kind, found: Any) -> str:
        name = kind.metadata(found).name
        if boot and (actor := ACTOR.find(session, session.atespace, name)) and actor.state == "Running":
            raise InvalidArgument("it is running, and --boot only applies to a wake: suspend it first")
        wake = pb.ResumeRequest(actor=_ref(session, name), worker=worker, boot=boot)
        if kind is ACTOR:
            reply = session.control.ResumeActor(wake, timeout=SLOW)
            return (
                "already running"
                if reply.tier == "running" and reply.actor.worker == found.worker
                else "resumed"
            )
        if worker and not found.status.HasField("exit_code"):
            session.control.ResumeActor(wake, timeout=SLOW)
        request = ax.ResumeTaskRequest(atespace=session.atespace, name=name, boot=boot and not worker)
        task = session.ax.ResumeTask(request)
        if phase(task) in _OVER:
            advice = "" if phase(task) == "Terminating" else f"; `ax rerun {name}` starts it again"
            raise _Over(f"{status.summary(task)}{advice}")
        if phase(found) == "Running" and found.status.worker_ip and not (worker or found.spec.suspend):
            return "already running"
        if no_wait:
            return "resuming"
        if phase(task) == "Running" and not (
            worker or boot
        ):  # It is parked. This call reports a failed wake.
            session.control.ResumeActor(wake, timeout=SLOW)
        task = _once_acted_on(
            session, task, lambda task: phase(task) != "Suspended" and reason(task.status) not in _WAKING
        )
        if phase(task) == "Suspended" or (phase(task) == "Failed" and reason(task.status) != "CommandFailed"):
            raise Error(status.summary(task))
        if phase(task) == "Pending":
            report(f"Note: {printable(status.summary(task))}.")
        return "resuming" if phase(task) == "Pending" else "resumed"

    _for_each(session, act, **chosen)


@click.command()
@arguments.words_argument("[task|actor] NAME", (TASK, ACTOR))
@click.option(
    "--count", type=click.IntRange(1, 2**31 - 1), default=1, metavar="N", help="How many.  [default: 1]"
)
@pass_session
def fork(session: Session, words: Sequence[str], count: int) -> None:
    """Copy a Task or actor, with its running processes and files. Prints the copies' names.

    \b
    Examples:
      ax fork task hello --count 8
    """
    kind, parent = arguments.one_task_or_actor(session, words)
    name = kind.metadata(parent).name
    if kind is TASK:
        request = ax.ForkTaskRequest(atespace=session.atespace, name=name, count=count)
        names = [task.metadata.name for task in session.extensions.ForkTask(request, timeout=SLOW).tasks]
    else:
        children = session.control.Fork(pb.ForkRequest(actor=_ref(session, name), count=count), timeout=SLOW)
        names = [actor.name for actor in children.actors]
    for child in names:
        click.echo(f"{kind.ref(child)} created")


def _ref(session: Session, name: str) -> pb.Ref:
    return pb.Ref(atespace=session.atespace, name=name)


def _for_each(
    session: Session,
    act: Callable[[Kind, Any], str],
    words: Sequence[str],
    selectors: Sequence[str],
    everything: bool,
) -> None:
    """Look up each, then act on each and print what `act` says. One that fails does not stop the others."""
    said, names = arguments.split(words, (TASK, ACTOR), selecting=bool(selectors) or everything)
    if names and not (selectors or everything):
        targets = [arguments.task_or_actor(session, said, name) for name in names]
    else:
        targets = [
            (said or TASK, one)
            for one in arguments.selected(session, said or TASK, names, selectors, everything)
        ]

    def attempt(target: tuple[Kind, Any]) -> str | Error:
        try:
            return act(*target)
        except Error as error:
            return error

    failures, over = [], 0
    for (kind, found), result in zip(targets, session.map(attempt, targets), strict=True):
        ref = kind.ref(kind.metadata(found).name)
        if isinstance(result, _Over) and not names:
            over += 1
        elif isinstance(result, Error):
            failures.append(f"{ref}: {printable(str(result))}")
        else:
            click.echo(f"{ref} {result}")
    if over:
        report(f"Note: leaving the Tasks that have ended ({over}).")
    if failures:
        raise Error("\n".join(failures))


def _once_acted_on(session: Session, before: ax.Task, is_done: Callable[[ax.Task], bool]) -> ax.Task:
    """The Task once the controller has acted on a request, or a later one has overruled it."""
    states = status.states(session, before.metadata.name, SLOW)
    return next(task for task in states if is_done(task) or task.spec.suspend != before.spec.suspend)
