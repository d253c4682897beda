"""`ax apply`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import click

from ax_api.cli.resources import arguments, kinds
from ax_api.cli.resources.delete import wait_until_gone
from ax_api.cli.resources.secrets import put_secret
from ax_api.cli.session import Session, pass_session
from ax_api.cli.text import report
from ax_api.proto import ax_pb2 as ax
from ax_api.resources import manifests
from ax_api.resources.manifests import Document
from substrate.errors import Error
from substrate.proto import control_pb2 as pb

# A Task starts with what is stored at that moment, so all that it names goes first.
ORDER = ("Secret", "Model", "Gateway", "Workspace", "Task")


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
    outcomes: dict[int, str] = {}
    try:
        for index, document in sorted(enumerate(documents), key=lambda item: ORDER.index(item[1].kind)):
            outcomes[index] = "valid" if dry_run == "client" else _apply(session, document, write=not dry_run)
    finally:
        for index, outcome in sorted(outcomes.items()):
            ref = kinds.kind_named(documents[index].kind).ref(documents[index].metadata.name)
            click.echo(f"{ref} {outcome}{' (dry run)' if dry_run else ''}", err=bool(output))
    if output:
        _print(documents, output)
    changed = [documents[index].resource for index in sorted(outcomes) if outcomes[index] != "unchanged"]
    _warn_missing_egress(None if dry_run == "client" else session, changed, documents)


def _apply(session: Session, document: Document, write: bool) -> str:
    try:
        return _apply_resource(session, document, write)
    except Error as error:
        if error.grpc_status in ("UNAVAILABLE", "UNAUTHENTICATED"):  # Not this document's doing.
            raise
        raise type(error)(f"{document.file}:{document.line}: {error}") from error


def _apply_resource(session: Session, document: Document, write: bool) -> str:
    resource, kind = document.resource, kinds.kind_named(document.kind)
    atespace, name = document.metadata.atespace, document.metadata.name
    stored = kind.find(session, atespace, name)
    if isinstance(resource, pb.Secret):
        return put_secret(session, resource, stored) if write else "configured" if stored else "created"
    if stored and kind is kinds.TASK and stored.status.phase == "Terminating":
        if write:
            wait_until_gone(session, [(atespace, name)])
        stored = None
    if stored and stored.spec == resource.spec and kind.labels(stored) == kind.labels(resource):
        return "unchanged"
    if write:
        assert isinstance(kind, kinds.AxKind)
        kind.update(session, resource)
    return "configured" if stored else "created"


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
