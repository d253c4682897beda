"""`ax apply`."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import click

from ax_api.cli.resources import arguments, kinds
from ax_api.cli.resources.delete import wait_until_gone
from ax_api.cli.resources.secrets import put_secret
from ax_api.cli.session import Session, pass_session
from ax_api.cli.text import report
from ax_api.proto import ax_pb2 as ax
from ax_api.resources import manifests
from ax_api.resources.manifests import Document
from substrate.errors import Error, Timeout
from substrate.proto import control_pb2 as pb

# A Task starts with what is stored at that moment, so all that it names goes first.
ORDER = (kinds.SECRET, kinds.MODEL, kinds.GATEWAY, kinds.WORKSPACE, kinds.TASK)
BATCH_BYTES = 4 << 20

Key = tuple[str, str, str]  # Kind, atespace and name.


@click.command()
@arguments.files_option("A YAML or JSON file, a folder of them, or - for stdin.", required=True)
@click.argument("more_files", nargs=-1, metavar="[PATH]...", type=click.Path(readable=False))
@arguments.recursive_option
@click.option(
    "--dry-run",
    type=click.Choice(["client", "server"]),
    is_flag=False,
    flag_value="client",
    help="Only check the files, which needs no cluster. With =server, also say what would change.",
)
@click.option("-o", "--output", type=click.Choice(["yaml", "json"]), help="Print the resources as read.")
@pass_session
def apply(
    session: Session,
    files: tuple[str, ...],
    more_files: tuple[str, ...],
    recursive: bool,
    dry_run: str | None,
    output: str | None,
) -> None:
    """Create or update Tasks, Workspaces, Gateways, Models and Secrets.

    Every file is checked before anything is applied. A resource that is unchanged is left alone.

    \b
    Examples:
      ax apply -f task.yaml
      ax apply -f manifests/ -a staging
      ax apply -f *.yaml --dry-run
    """
    documents = manifests.load(files + more_files, session.chosen_atespace, recursive)
    outcomes: dict[Key, str] = {}
    try:
        for kind in ORDER:
            own = [document for document in documents if document.kind == kind.title]
            if dry_run == "client":
                outcomes |= dict.fromkeys(map(_key, own), "valid")
            elif own:
                outcomes.update(
                    (_key(one), outcome) for one, outcome in _apply(session, kind, own, not dry_run)
                )
    finally:
        suffix = " (dry run)" if dry_run else ""
        done = [key for key in map(_key, documents) if key in outcomes]
        lines = [f"{kinds.kind_named(key[0]).ref(key[2])} {outcomes[key]}{suffix}\n" for key in done]
        click.echo("".join(lines), nl=False, err=bool(output))
    if output:
        _print(documents, output)
    changed = [one.resource for one in documents if outcomes[_key(one)] != "unchanged"]
    _warn_missing_egress(None if dry_run == "client" else session, changed, documents)


def _key(document: Document) -> Key:
    return document.kind, *_ref(document)


def _ref(document: Document) -> kinds.Ref:
    return document.metadata.atespace, document.metadata.name


def _apply(
    session: Session, kind: kinds.Kind, documents: list[Document], write: bool
) -> Iterator[tuple[Document, str]]:
    """Apply documents of one kind, and yield each with its outcome once that is so."""
    for batch in _batches(documents) if kind is kinds.TASK else ([one] for one in documents):
        try:
            yield from zip(batch, _apply_batch(session, kind, batch, write), strict=True)
        except Error as error:
            if error.grpc_status in ("UNAVAILABLE", "UNAUTHENTICATED"):  # Not a document's doing.
                raise
            if len(batch) == 1:
                raise type(error)(f"{batch[0].file}:{batch[0].line}: {error}") from error
            if isinstance(error, Timeout):
                raise
            for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):  # To find the one at fault.
                yield from _apply(session, kind, half, write)


def _batches(documents: list[Document]) -> Iterator[list[Document]]:
    batch: list[Document] = []
    size = 0
    for document in documents:
        if len(batch) == kinds.PAGE_SIZE or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(document)
        size += document.resource.ByteSize()
    yield batch


def _apply_batch(session: Session, kind: kinds.Kind, batch: list[Document], write: bool) -> list[str]:
    """The outcomes of any number of Tasks, or of one resource of another kind."""
    stored = kind.find_all(session, [_ref(document) for document in batch])
    if isinstance(secret := batch[0].resource, pb.Secret):
        old = stored.get(_ref(batch[0]))
        return [put_secret(session, secret, old) if write else "configured" if old else "created"]
    if kind is kinds.TASK:
        ending = [ref for ref, task in stored.items() if task.status.phase == "Terminating"]
        if write:
            wait_until_gone(session, ending)
        for ref in ending:
            del stored[ref]
    outcomes = [_outcome(stored.get(_ref(document)), document.resource) for document in batch]
    changed = [one.resource for one, outcome in zip(batch, outcomes, strict=True) if outcome != "unchanged"]
    if write and changed:
        assert isinstance(kind, kinds.AxKind)
        kind.update(session, changed)
        if kind is kinds.TASK:
            _note_still_suspended(stored, changed)
    return outcomes


def _outcome(stored: Any, new: Any) -> str:
    if stored is None:
        return "created"
    spec = stored.spec
    if isinstance(stored, ax.Task):  # `ax suspend` and `ax resume` are no change to its file.
        spec = copy.deepcopy(spec)
        spec.suspend = stored.status.applied_suspend
    return "unchanged" if (spec, stored.metadata.labels) == (new.spec, new.metadata.labels) else "configured"


def _note_still_suspended(stored: dict[kinds.Ref, ax.Task], changed: Sequence[Any]) -> None:
    from ax_api.resources.edits import applies_suspend  # Late, to start quickly.

    for task in changed:
        old = stored.get((task.metadata.atespace, name := task.metadata.name))
        if old and old.spec.suspend and not (task.spec.suspend or applies_suspend(task.spec, old)):
            report(f'Note: task "{name}" stays suspended until `ax resume {name}`.')


def _print(documents: Sequence[Document], output: str) -> None:
    from ax_api.resources.render import format_list, format_one  # Late, to start quickly.

    resources = [
        pb.SecretInfo(atespace=one.atespace, name=one.name, keys=sorted(one.data))
        if isinstance(one, pb.Secret)
        else one
        for one, _, _ in documents
    ]
    click.echo(format_one(resources[0], output) if len(resources) == 1 else format_list(resources, output))


def _warn_missing_egress(
    session: Session | None, changed: Sequence[object], documents: list[Document]
) -> None:
    """Warn of Tasks that get no egress, since upstream AX would let them reach everything."""
    gateways: dict[tuple[str, str], ax.Gateway | None] = {
        (one.metadata.atespace, one.metadata.name): one
        for one, _, _ in documents
        if isinstance(one, ax.Gateway)
    }
    names_by_cause = defaultdict(list)
    tasks = [resource for resource in changed if isinstance(resource, ax.Task)]
    for task in tasks:
        key = task.metadata.atespace, task.spec.gateway.name
        if session and key[1] and key not in gateways:
            gateways[key] = kinds.GATEWAY.find(session, *key)
        if not key[1]:
            names_by_cause["no Gateway is bound"].append(task.metadata.name)
        elif (gateway := gateways.get(key)) and _is_closed(gateway):
            names_by_cause[f'Gateway "{key[1]}" allows no hosts'].append(task.metadata.name)
    for cause, names in names_by_cause.items():
        rest = f"and {len(names) - 1} more have" if names[1:] else "has"
        report(f'Note: task "{names[0]}" {rest} no egress, since {cause}.')
    bound = {task.spec.gateway.name for task in tasks}
    for one in changed:
        if isinstance(one, ax.Gateway) and _is_closed(one) and one.metadata.name not in bound:
            report(f'Note: Gateway "{one.metadata.name}" allows no hosts, so its Tasks have no egress.')


def _is_closed(gateway: ax.Gateway) -> bool:
    return not any(one.host for one in gateway.spec.egress.allowlist.hosts)
