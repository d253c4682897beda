"""How a command line names resources: `KIND NAME...`, `KIND/NAME...`, or by label."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import click

from ax_api.cli.resources.kinds import ACTOR, KINDS, TASK, Kind, find_kind, kind_named
from ax_api.cli.resources.labels import Selector
from ax_api.cli.session import Session
from substrate.errors import NotFound

selector_option = click.option(
    "-l", "--selector", "selectors", multiple=True, metavar="LABELS", help="Only these: team=a,stage!=dev."
)
all_option = click.option("--all", "everything", is_flag=True, help="Every one in the atespace.")
recursive_option = click.option(
    "-R", "--recursive", is_flag=True, help="Read the folders within folders too."
)


def split(
    words: Sequence[str], kinds: Sequence[Kind] = KINDS, selecting: bool = False
) -> tuple[Kind | None, list[str]]:
    """The kind that the words name, if any, and the names. A lone word is a name, unless `selecting`."""
    if words and "/" in words[0]:
        prefixes, _, rest = zip(*(word.partition("/") for word in words), strict=True)
        if not all(rest) or len({kind_named(prefix) for prefix in prefixes}) > 1:
            raise click.UsageError("write every one as KIND/NAME, with the same KIND")
        kind, names = kind_named(prefixes[0]), rest
    elif words and (found := find_kind(words[0])) and (words[1:] or selecting):
        kind, names = found, tuple(words[1:])
    else:
        return None, list(words)
    if kind not in kinds:
        raise click.UsageError(f"this works on {' and '.join(f'{k.name}s' for k in kinds)}, not {kind.name}s")
    return kind, list(names)


def split_with_kind(words: Sequence[str]) -> tuple[Kind, list[str]]:
    if not words:
        raise click.UsageError(f"name a kind: {', '.join(f'{kind.name}s' for kind in KINDS)}")
    kind, names = split(words, selecting=True)
    return kind or kind_named(words[0]), names


def chosen_names(
    session: Session, kind: Kind, names: list[str], selectors: Sequence[str], everything: bool
) -> list[str]:
    """The names that a command is to change. It never takes all of them by default."""
    found = selected(session, kind, names, selectors, everything)
    return list(dict.fromkeys(names or [kind.metadata(one).name for one in found]))


def chosen_tasks(session: Session, names: list[str], selectors: Sequence[str], everything: bool) -> list[Any]:
    """`chosen_names` for Tasks, with each Task whole. A name that is missing raises NotFound."""
    chosen, atespace = selected(session, TASK, names, selectors, everything), session.atespace
    found = TASK.find_all(session, [(atespace, name) for name in set(names)])
    return chosen or [
        found.get((atespace, name)) or TASK.get(session, atespace, name) for name in dict.fromkeys(names)
    ]


def selected(
    session: Session, kind: Kind, names: list[str], selectors: Sequence[str], everything: bool
) -> list[Any]:
    """What -l or --all chooses. Nothing if there are names instead."""
    if bool(names) + bool(selectors) + everything != 1:
        raise click.UsageError("give either names, -l or --all")
    found = [] if names else kind.select(session, session.atespace, Selector.parse(*selectors))
    if not (names or found):
        click.echo(f'No {kind.name}s match in atespace "{session.atespace}".', err=True)
    return found


def task_or_actor(session: Session, kind: Kind | None, name: str) -> tuple[Kind, Any]:
    """Whether a name means a Task or an actor. With no kind given, a Task comes first."""
    if kind:
        return kind, kind.get(session, session.atespace, name)
    for kind in (TASK, ACTOR):
        if found := kind.find(session, session.atespace, name):
            return kind, found
    raise NotFound(f'task "{name}" not found in atespace "{session.atespace}", and no actor has that name')


def one_task_or_actor(session: Session, words: Sequence[str]) -> tuple[Kind, Any]:
    kind, names = split(words, (TASK, ACTOR))
    if len(names) != 1:
        raise click.UsageError("name one Task, or `actor NAME`")
    return task_or_actor(session, kind, names[0])


def files_option(help: str, required: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    names, path = ("-f", "--file", "--filename", "files"), click.Path(readable=False)
    return click.option(*names, multiple=True, required=required, type=path, help=help)


def words_argument(metavar: str, kinds: Sequence[Kind] = KINDS) -> Callable[[Any], Any]:
    """The command's positional words, with shell completion of kinds and of the cluster's names."""

    def complete(ctx: click.Context, _: click.Parameter, start: str) -> list[str]:
        words, session = ctx.params.get("words") or (), Session.of(ctx)
        choices = [] if words else [kind.name for kind in kinds]
        if kind := (words and find_kind(words[0])) or (metavar.startswith("[") and TASK):
            try:
                choices += kind.names(session)
            except Exception:  # Whatever went wrong, a half-typed line is no place to say so.
                return []
        return [choice for choice in choices if choice.startswith(start)]

    return click.argument("words", nargs=-1, metavar=metavar, shell_complete=complete)
