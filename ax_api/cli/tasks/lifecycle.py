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
from ax_api.cli.text import printable
from ax_api.proto import ax_pb2 as ax
from substrate.errors import Error, InvalidArgument
from substrate.proto import control_pb2 as pb

_words = arguments.words_argument("[task|actor] NAME...", (TASK, ACTOR))
_no_wait = click.option("--no-wait", is_flag=True, help="For a Task, return once the request is recorded.")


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

    def act(kind: Kind, name: str) -> None:
        store = pb.SuspendRequest(actor=_ref(session, name))
        if kind is ACTOR:
            session.control.SuspendActor(store, timeout=SLOW)
            return
        task = session.ax.SuspendTask(ax.SuspendTaskRequest(atespace=session.atespace, name=name))
        if not no_wait and phase(task) == "Running":
            # The controller asks for the same, but answers a failure by trying again. This call reports it.
            session.control.SuspendActor(store, timeout=SLOW)
            _wait_to_leave_phase(session, task, "Running")

    _for_each(session, act, "suspended", **chosen)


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

    def act(kind: Kind, name: str) -> None:
        if boot and (actor := ACTOR.find(session, session.atespace, name)) and actor.state == "Running":
            raise InvalidArgument("it is running, and --boot only applies to a wake: suspend it first")
        if kind is ACTOR or worker:
            wake = pb.ResumeRequest(actor=_ref(session, name), worker=worker, boot=boot)
            session.control.ResumeActor(wake, timeout=SLOW)
        if kind is TASK:
            request = ax.ResumeTaskRequest(atespace=session.atespace, name=name, boot=boot and not worker)
            task = session.ax.ResumeTask(request)
            if task.status.HasField("exit_code"):
                click.echo(f"Note: {printable(status.summary(task))}. It does not run again.", err=True)
            elif not no_wait:
                _wait_to_leave_phase(session, task, "Suspended")

    _for_each(session, act, "resumed", **chosen)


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
    act: Callable[[Kind, str], None],
    outcome: str,
    words: Sequence[str],
    selectors: Sequence[str],
    everything: bool,
) -> None:
    """Look up every name, then act on each. One that fails then does not stop the others."""
    said, names = arguments.split(words, (TASK, ACTOR), selecting=bool(selectors) or everything)
    if names and not (selectors or everything):
        targets = [(arguments.task_or_actor(session, said, name)[0], name) for name in names]
    else:
        names = arguments.chosen_names(session, said or TASK, names, selectors, everything)
        targets = [(said or TASK, name) for name in names]

    def attempt(target: tuple[Kind, str]) -> Error | None:
        try:
            act(*target)
        except Error as error:
            return error
        return None

    failures = []
    for (kind, name), error in zip(targets, session.map(attempt, targets), strict=True):
        if error:
            failures.append(f"{kind.ref(name)}: {error}")
        else:
            click.echo(f"{kind.ref(name)} {outcome}")
    if failures:
        raise Error("\n".join(failures))


def _wait_to_leave_phase(session: Session, before: ax.Task, old_phase: str) -> None:
    """Wait for the controller to act on a request, or for a later one to overrule it."""
    for task in status.states(session, before.metadata.name, SLOW):
        if phase(task) == "Failed" and phase(before) != "Failed" and not task.status.HasField("exit_code"):
            raise Error(status.summary(task))
        if phase(task) != old_phase or task.spec.suspend != before.spec.suspend:
            return
