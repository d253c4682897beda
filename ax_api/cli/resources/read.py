"""`ax get` and `ax describe`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from ax_api.cli.resources import arguments
from ax_api.cli.resources.kinds import ACTOR, ALL_ATESPACES, TASK, Kind, Ref
from ax_api.cli.resources.labels import Selector
from ax_api.cli.resources.tables import phase, resource_rows
from ax_api.cli.session import CALLS_AT_ONCE, Session, pass_session
from ax_api.cli.tasks import listing
from ax_api.cli.text import printable, table
from substrate.errors import NotFound
from substrate.proto import control_pb2 as pb

_all_atespaces = click.option("-A", "--all-atespaces", is_flag=True, help="List every atespace.")


@click.command()
@arguments.words_argument("KIND [NAME]...")
@click.option("-o", "--output", type=click.Choice(["table", "yaml", "json", "name"]), help="The format.")
@arguments.selector_option
@_all_atespaces
@click.option("--show-labels", is_flag=True, help="Add a column of labels.")
@click.option("--no-headers", is_flag=True, help="Leave out the table's first line.")
@click.option(
    "--phase",
    "phases",
    multiple=True,
    type=click.Choice(listing.PHASES, case_sensitive=False),
    metavar="PHASE",
    help="Only the Tasks in this phase, such as Failed. Repeat it for more.",
)
@click.option("-w", "--watch", is_flag=True, help="Then print each Task again when it changes.")
@pass_session
def get(
    session: Session,
    words: Sequence[str],
    output: str | None,
    selectors: Sequence[str],
    all_atespaces: bool,
    show_labels: bool,
    no_headers: bool,
    phases: Sequence[str],
    watch: bool,
) -> None:
    """List resources as a table, or print one as YAML.

    KIND is tasks, approvals, workspaces, gateways, models, secrets, actors, actortemplates, images, quotas
    or workers. A secret's values are never shown.

    \b
    Examples:
      ax get tasks
      ax get task hello
      ax get tasks -l batch=7 --phase Failed
      ax get actors -A -l team=search -o json
    """
    kind, names = arguments.split_with_kind(words)
    if (phases or watch) and kind is not TASK:
        raise click.UsageError("--phase and -w are only for tasks")
    if watch:
        _watch(session, names, selectors, all_atespaces, phases, output or "table", show_labels, no_headers)
    resources = _read(session, kind, names, selectors, all_atespaces)
    resources = [one for one in resources if not phases or phase(one) in phases]
    singular = len(names) == 1 and not words[0].partition("/")[0].lower().endswith("s")
    output = output or ("yaml" if singular and not (show_labels or no_headers) else "table")
    if output == "table":
        lines = table(_rows(kind, resources, show_labels, no_headers))[int(no_headers) :]
    elif output == "name":
        lines = [kind.ref(kind.metadata(resource).name) for resource in resources]
    else:
        from ax_api.resources.render import format_list, format_one  # Late, to start quickly.

        lines = [
            format_one(resources[0], output)
            if len(names) == len(resources) == 1
            else format_list(resources, output)
        ]
    if lines:
        click.echo("\n".join(lines))


def _rows(kind: Kind, resources: Sequence[Any], show_labels: bool, for_scripts: bool) -> list[list[str]]:
    """A table's cells. Children stand below their parent, unless a script is to read the names."""
    if kind is not TASK or for_scripts:
        return resource_rows(kind, resources, show_labels)
    tree = listing.as_tree(resources)
    header, *rows = resource_rows(kind, [task for _, task in tree], show_labels)
    return [header, *([branch + name, *rest] for (branch, _), (name, *rest) in zip(tree, rows, strict=True))]


def _watch(
    session: Session,
    names: list[str],
    selectors: Sequence[str],
    all_atespaces: bool,
    phases: Sequence[str],
    output: str,
    show_labels: bool,
    no_headers: bool,
) -> None:
    """Print the Tasks, and then each whose row changes, until the user or the server ends that."""
    from ax_api.cli.tasks.status import changes  # Late, to start quickly.
    from ax_api.resources.render import format_one

    if names:
        _read(session, TASK, names, selectors, all_atespaces)  # Refuses those that do not exist.
    selector = Selector.parse(*selectors)
    widths: list[int] = []
    printed: dict[tuple[str, ...], list[str]] = {}

    def is_wanted(task: Any) -> bool:
        return selector.matches(task.metadata.labels) and (not phases or phase(task) in phases)

    stream = changes(session, _scope(session, all_atespaces), selector.equalities, names)
    for is_first, tasks in listing.follow(stream, is_wanted):
        if output == "name":
            lines = [TASK.ref(task.metadata.name) for task in tasks]
        elif output != "table":
            lines = [("---\n" if output == "yaml" else "") + format_one(task, output) for task in tasks]
        else:
            rows = _rows(TASK, tasks, show_labels, no_headers)
            if is_first:
                widths = [
                    max(listing.ROOM.get(each[0], 0), *map(len, each)) + 2 for each in zip(*rows, strict=True)
                ]
            now = {tuple(row[:2]): row[2:] for row in resource_rows(TASK, tasks, show_labels, ["AGE"])[1:]}
            if not is_first and now.items() <= printed.items():
                continue
            printed |= now
            rows = rows[int(no_headers or not is_first) :]
            lines = [printable(" ".join(map(str.ljust, row, widths))).rstrip() for row in rows]
        if lines:
            click.echo("\n".join(lines))


@click.command()
@arguments.words_argument("KIND [NAME]...")
@arguments.selector_option
@_all_atespaces
@pass_session
def describe(session: Session, words: Sequence[str], selectors: Sequence[str], all_atespaces: bool) -> None:
    """Show a resource's state, with the events and refused connections of a Task or actor.

    \b
    Examples:
      ax describe task hello
      ax describe actor c1
      ax describe workers
    """
    from ax_api.cli.resources.descriptions import description  # Late, to start quickly.

    if len(words) == 1 and not arguments.split(words, selecting=True)[0]:
        kind, found = arguments.task_or_actor(session, None, words[0])
        resources = [found]
    else:
        kind, names = arguments.split_with_kind(words)
        resources = _read(session, kind, names, selectors, all_atespaces)
    if not resources:
        click.echo(f"No {kind.name}s found.", err=True)
    if kind is ACTOR:
        details = filter(None, session.map(partial(_actor_in_full, session), resources))
        texts = (description(kind, actor, events) for actor, events in details)
    elif kind is TASK:
        actors = _actors_of(session, resources)
        texts = (
            description(kind, task, actor=actors.get((task.metadata.atespace, task.status.actor)))
            for task in resources
        )
    else:
        texts = (description(kind, resource) for resource in resources)
    for index, lines in enumerate(texts):
        click.echo("\n" * bool(index) + "\n".join(lines))


def _actors_of(session: Session, tasks: Sequence[Any]) -> dict[Ref, pb.Actor]:
    from ax_api.resources.control import ROLE_LABEL  # Late, to start quickly.

    refs = [(task.metadata.atespace, task.status.actor) for task in tasks if task.status.actor]
    if len(refs) <= CALLS_AT_ONCE:
        return ACTOR.find_all(session, refs)
    atespaces, of_tasks = {atespace for atespace, _ in refs}, Selector.parse(f"{ROLE_LABEL}=task")
    scope = atespaces.pop() if len(atespaces) == 1 else ALL_ATESPACES
    return {(actor.atespace, actor.name): actor for actor in ACTOR.select(session, scope, of_tasks)}


def _actor_in_full(session: Session, listed: pb.Actor) -> tuple[pb.Actor, Sequence[pb.Event]] | None:
    """The actor with the spec and usage that lists leave out, and its events. None if it is gone."""
    ref = pb.Ref(atespace=listed.atespace, name=listed.name)
    try:
        return session.control.GetActor(ref), session.control.ListEvents(ref).events
    except NotFound:
        return None


def _read(
    session: Session, kind: Kind, names: list[str], selectors: Sequence[str], all_atespaces: bool
) -> list[Any]:
    if names and (selectors or all_atespaces):
        raise click.UsageError("names cannot be combined with -l or -A")
    if names:
        return [one for name in names for one in kind.get_all(session, session.atespace, name)]
    return kind.select(session, _scope(session, all_atespaces), Selector.parse(*selectors))


def _scope(session: Session, all_atespaces: bool) -> str:
    everywhere = all_atespaces or session.flags.get("atespace") == ALL_ATESPACES
    return ALL_ATESPACES if everywhere else session.atespace
