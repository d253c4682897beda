"""Kubernetes Secrets, where AX users keep their keys. No error quotes a value."""

from __future__ import annotations

import base64
import re

from ax_api.resources.manifests.fields import as_mapping, as_text, fault, only_keys
from ax_api.resources.manifests.nodes import Mapping, is_null
from substrate.errors import InvalidArgument
from substrate.model.names import check_name
from substrate.proto.control_pb2 import Secret

MAX_SECRET_BYTES = 1 << 20

_KEYS = ("apiVersion", "kind", "metadata", "type", "data", "stringData")
# These are what kubectl prints. They mean nothing here.
_IGNORED = ("labels", "annotations", "creationTimestamp", "resourceVersion", "uid")


def check_key(key: str) -> str:
    if not re.fullmatch(r"[-\w.]{1,253}", key, re.ASCII):
        raise InvalidArgument("a secret's key must be made of letters, digits, '-', '_' and '.'")
    return key


def decode_secret(document: Mapping) -> Secret:
    only_keys(document, (), _KEYS)
    metadata = _section(document, "metadata")
    only_keys(metadata, ("metadata",), ("name", "atespace", "namespace", *_IGNORED))
    secret = Secret(
        name=_name(metadata, "name"), atespace=_name(metadata, "atespace") or _name(metadata, "namespace")
    )
    if not secret.name:
        raise fault(metadata.line, ("metadata",), "name is required")
    for section in ("data", "stringData"):  # The later one wins, as in Kubernetes.
        for key, (line, value) in _section(document, section).entries.items():
            try:
                check_key(key)
                text = "" if is_null(value) else as_text(value, (section, key))
                secret.data[key] = _from_base64(text) if section == "data" else text.encode()
            except InvalidArgument as error:
                raise fault(line, (section,), str(error)) from None
    if not secret.data:
        raise fault(document.line, (), "a Secret needs at least one key under stringData or data")
    if secret.ByteSize() > MAX_SECRET_BYTES:
        raise fault(document.line, (), "the Secret is too large: the limit is 1 MiB")
    return secret


def _section(document: Mapping, key: str) -> Mapping:
    return as_mapping(document.get(key) or Mapping(document.line, {}), (key,))


def _name(metadata: Mapping, key: str) -> str:
    if not (node := metadata.get(key)):
        return ""
    try:
        return check_name(as_text(node, ("metadata", key)), key)
    except InvalidArgument as error:
        raise fault(node.line, ("metadata", key), str(error)) from None


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise InvalidArgument("the value is not base64: plain text goes under stringData") from None
