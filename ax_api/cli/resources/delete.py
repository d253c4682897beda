"""`ax delete`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial

import click

from ax_api.cli.resources import arguments, kinds
from ax_api.cli.session import SLOW, Session, pass_session
from ax_api.cli.text import printable
from ax_api.proto import ax_pb2 as ax
from ax_api.resources.control import ROLE_LABEL
from substrate.errors import Error, NotFound, Timeout

NOTICE_AFTER = 1.0
POLLED_AT_ONCE = 100
# AX takes it as success when one of these is already gone.
_FORGIVING = (kinds.GATEWAY, kinds.WORKSPACE, kinds.MODEL)

Target = tuple[kinds.Kind, str, str]


@click.command()
@arguments.words_argument("KIND NAME...")
@arguments.files_option("Delete what this manifest or folder defines.")
@arguments.recursive_option
@arguments.selector_option
@arguments.all_option
@click.option("--ignore-not-found", is_flag=True, help="Succeed if it is already gone.")
@click.option("--no-wait", is_flag=True, help="Return while Tasks are still ending.")
@pass_session
def delete(
    session: Session,
    words: tuple[str, ...],
    files: tuple[str, ...],
    recursive: bool,
    selectors: Sequence[str],
    everything: bool,
    ignore_not_found: bool,
    no_wait: bool,
) -> None:
    """Delete resources. A Task or actor loses its memory, files and logs for good.

    \b
    Examples:
      ax delete task hello
      ax delete -f task.yaml
      ax delete actors -l run=42
    """
    if files and (selectors or everything):
        raise click.UsageError("-f cannot be combined with -l or --all")
    if files:
        targets = _defined_in(session, files + words, recursive)
    else:
        kind, names = arguments.split_with_kind(words)
        chosen = arguments.chosen_names(session, kind, names, selectors, everything)
        if kind is kinds.ACTOR and not names:
            chosen = _without_owned(session, chosen)
        targets = [(kind, session.atespace, name) for name in chosen]
    # Tasks go first, while what they name still exists.
    tasks = [(atespace, name) for kind, atespace, name in targets if kind is kinds.TASK]
    absent = _terminate(session, tasks)
    missing = [
        f'task "{name}" not found in atespace "{atespace}"'
        for atespace, name in tasks
        if (atespace, name) in absent
    ]
    ending = [task for task in tasks if task not in absent]
    if not no_wait:
        wait_until_gone(session, ending)
    for _, name in ending:
        click.echo(f"{kinds.TASK.ref(name)} {'terminating' if no_wait else 'deleted'}")
    failures: list[Error] = []
    others = [target for target in targets if target[0] is not kinds.TASK]
    for (kind, _, name), error in zip(others, session.map(partial(_delete, session), others), strict=True):
        if not error:
            click.echo(f"{kind.ref(name)} deleted")
        elif not isinstance(error, NotFound):
            failures.append(error)
        elif kind in _FORGIVING:
            click.echo(f"Note: {printable(str(error))}.", err=True)
        else:
            missing.append(str(error))
    if failures:
        raise type(failures[0])("\n".join([*map(str, failures), *([] if ignore_not_found else missing)]))
    if missing and not ignore_not_found:
        raise NotFound("\n".join(missing))


def _defined_in(session: Session, files: Sequence[str], recursive: bool) -> list[Target]:
    from ax_api.resources import manifests  # Late, to start quickly.

    documents = manifests.load(files, session.chosen_atespace, recursive)
    return [(kinds.kind_named(one.kind), one.metadata.atespace, one.metadata.name) for one in documents]


def _without_owned(session: Session, actors: list[str]) -> list[str]:
    """Leave out the actors that belong to Tasks and Workspaces."""
    owned = set(kinds.ACTOR.names(session, ROLE_LABEL))
    if kept := owned.intersection(actors):
        click.echo(f"Note: keeping the actors of Tasks and Workspaces ({len(kept)}).", err=True)
    return [name for name in actors if name not in owned]


def _terminate(session: Session, tasks: Sequence[kinds.Ref]) -> set[kinds.Ref]:
    """Begin to delete these Tasks, and return those that do not exist."""
    absent = set()
    for page in kinds.pages(tasks):
        named = [ax.DeleteTaskRequest(atespace=atespace, name=name) for atespace, name in page]
        reply = session.extensions.DeleteTasks(ax.DeleteTasksRequest(tasks=named))
        absent |= {(one.atespace, one.name) for one in reply.not_found}
    return absent


def _delete(session: Session, target: Target) -> Error | None:
    kind, atespace, name = target
    try:
        kind.get(session, atespace, name)
        kind.delete(session, atespace, name)
    except Error as error:
        return error
    return None


def wait_until_gone(session: Session, tasks: Sequence[kinds.Ref]) -> None:
    """Wait until these Tasks are deleted. One made again counts as deleted."""
    started, noticed = time.monotonic(), False
    deadline = started + SLOW
    while left := _terminating(session, tasks):
        name = left[0][1]
        if len(left) < len(tasks):
            tasks, deadline = left, time.monotonic() + SLOW
        elif time.monotonic() > deadline:
            raise Timeout(f'task "{name}" is still terminating; see `ax describe task {name}`')
        if not noticed and time.monotonic() > started + NOTICE_AFTER:
            click.echo(f'Waiting for task "{name}" to end...', err=True)
            noticed = True
        time.sleep(0.2 if noticed else 0.05)


def _terminating(session: Session, tasks: Sequence[kinds.Ref]) -> list[kinds.Ref]:
    """These Tasks, from the first that is still ending. They end in order, so most are not asked about."""
    for start in range(0, len(tasks), POLLED_AT_ONCE):
        found = kinds.TASK.find_all(session, tasks[start : start + POLLED_AT_ONCE])
        if ending := [ref for ref, task in found.items() if task.status.phase == "Terminating"]:
            return [*ending, *tasks[start + POLLED_AT_ONCE :]]
    return []
