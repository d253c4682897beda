"""Decodes one manifest file into resources, or reports all of its mistakes."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from typing import NamedTuple

from ax_api.proto import ax_pb2 as ax
from ax_api.resources import validation
from ax_api.resources.manifests import alternative_forms, nodes
from ax_api.resources.manifests.fields import Filler, as_mapping, as_text, only_keys, unknown_key
from ax_api.resources.manifests.nodes import Fault, Mapping, Node, Scalar, Sequence
from ax_api.resources.manifests.secrets import decode_secret
from substrate.errors import InvalidArgument
from substrate.model.names import DEFAULT_ATESPACE
from substrate.proto.control_pb2 import Secret

MAX_ERRORS = 20

_TYPES: dict[str, type[validation.Resource]] = {
    kind.__name__: kind for kind in (ax.Task, ax.Workspace, ax.Gateway, ax.Model)
}
_KINDS = {kind.lower(): kind for kind in (*_TYPES, "Secret")}


class ManifestError(InvalidArgument):
    """Holds one `file:line: message` for each mistake."""

    def __init__(self, errors: list[str]) -> None:
        super().__init__("\n".join(errors[:MAX_ERRORS] + ["and more"] * (len(errors) > MAX_ERRORS)))
        self.errors = errors


class Document(NamedTuple):
    resource: validation.Resource | Secret
    file: str
    line: int

    @property
    def kind(self) -> str:
        return type(self.resource).__name__

    @property
    def metadata(self) -> ax.ObjectMeta | Secret:
        """The message that holds the `name` and the `atespace`."""
        return self.resource if isinstance(self.resource, Secret) else self.resource.metadata


def decode(data: bytes, file: str, atespace: str = "") -> list[Document]:
    """The file's documents. With `atespace`, they go there, and one that names another is refused."""
    documents: list[Document] = []
    faults: list[Fault] = []
    try:
        for node in _flatten(nodes.parse(data)):
            try:
                documents.append(_place(Document(_resource(node), file, node.line), atespace))
            except* Fault as group:
                faults += [error for error in group.exceptions if isinstance(error, Fault)]
            if len(faults) > MAX_ERRORS:
                break
    except Fault as error:
        faults.append(error)
    if faults:
        raise ManifestError(
            [f"{file}:{error.line}: {error}" for error in sorted(faults, key=lambda f: f.line)]
        )
    return documents


def _flatten(documents: list[Node]) -> Iterator[Node]:
    """Opens JSON arrays, and the `kind: List` that `ax get -o` prints."""
    for node in documents:
        if isinstance(node, Sequence):
            yield from _flatten(node.items)
        elif (
            isinstance(node, Mapping) and isinstance(kind := node.get("kind"), Scalar) and kind.text == "List"
        ):
            only_keys(node, (), ("apiVersion", "kind", "metadata", "items"))
            yield from _flatten([node.get("items") or Sequence(node.line, [])])
        else:
            yield node


def _kind(document: Mapping) -> str:
    if not (node := document.get("kind")):
        for key in difflib.get_close_matches("kind", document.entries.keys() - {"kind"}, n=1, cutoff=0.7):
            raise unknown_key(document.entries[key].line, (), key, ["kind"])
        raise Fault(document.line, "kind is missing: write Task, Workspace, Gateway, Model or Secret")
    text = as_text(node, ("kind",))[:80].strip()
    if text.lower() in _KINDS:
        return _KINDS[text.lower()]
    for close in difflib.get_close_matches(text.lower(), _KINDS, n=1):
        raise Fault(node.line, f"unknown kind {text!r}; did you mean {_KINDS[close]!r}?")
    raise Fault(node.line, f"unknown kind {text!r}: write Task, Workspace, Gateway, Model or Secret")


def _resource(node: Node) -> validation.Resource | Secret:
    document = as_mapping(node, (), "kind")
    kind = _kind(document)
    if kind == "Secret":
        return decode_secret(document)
    resource, filler = _TYPES[kind](), Filler()
    filler.fill(resource, alternative_forms.normalize(kind, document))
    if isinstance(resource, ax.Task):
        resource.ClearField("status")  # Only the server writes it, but `ax get -o yaml` prints it.
    faults = filler.faults or [
        Fault(filler.line_of(problem.path), str(problem)) for problem in validation.problems(resource)
    ]
    if faults:
        raise ExceptionGroup(kind, faults)
    resource.kind, resource.api_version = kind, resource.api_version or validation.API_VERSION
    return resource


def _place(document: Document, atespace: str) -> Document:
    own = document.metadata.atespace
    if own and atespace and own != atespace:
        raise Fault(document.line, f"the document's atespace is {own!r}, but {atespace!r} was asked for")
    document.metadata.atespace = own or atespace or DEFAULT_ATESPACE
    return document
