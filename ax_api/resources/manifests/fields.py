"""Fills a protobuf message from nodes. The schema decides what a scalar means, so text stays as typed."""

from __future__ import annotations

import difflib
import functools
import math
import re
from collections.abc import Collection, Iterator
from datetime import datetime
from decimal import Decimal
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from ax_api.resources.manifests.nodes import Fault, Mapping, Node, Scalar, Sequence, is_null
from ax_api.resources.validation import Path, Problem

_BOOLEANS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_WHOLE_NUMBER = re.compile(r"[-+]?\d[\d_]{0,30}(\.\d{0,30})?([eE]\+?\d{1,2})?", re.ASCII)
# What Kubernetes, Docker or another AX version calls a key.
_SYNONYMS = {
    "namespace": "atespace",
    "args": "command",
    "entrypoint": "command",
    "url": "repo",
    "ref": "branch",
    "tag": "branch",
    "commit": "branch",
    "mountPath": "path",
}


def fault(line: int, path: Path, message: str) -> Fault:
    return Fault(line, str(Problem(path, message)))


def unknown_key(line: int, path: Path, key: str, valid: Collection[str], elsewhere: str = "") -> Fault:
    by_lower_case = {name.lower(): name for name in valid}
    [nearest] = difflib.get_close_matches(key[:80].lower(), by_lower_case, n=1, cutoff=0)
    if _SYNONYMS.get(key) in valid:
        advice = f"did you mean {_SYNONYMS[key]!r}?"
    elif elsewhere:
        advice = f"it belongs under {elsewhere}"
    elif difflib.SequenceMatcher(None, key[:80].lower(), nearest).ratio() >= 0.6:
        advice = f"did you mean {by_lower_case[nearest]!r}?"
    else:
        advice = f"the nearest valid key is {by_lower_case[nearest]!r}, out of {', '.join(valid)}"
    return fault(line, path, f"unknown key {key[:80]!r}; {advice}")


def only_keys(mapping: Mapping, path: Path, valid: Collection[str]) -> None:
    for key, (line, _) in mapping.entries.items():
        if key not in valid:
            raise unknown_key(line, path, key, valid)


def as_text(node: Node, path: Path) -> str:
    if not isinstance(node, Scalar):
        raise fault(node.line, path, "must be text; put quotes around text that has ': ', '[' or '{' in it")
    return node.text


def as_mapping(node: Node, path: Path, example: str = "key") -> Mapping:
    if not isinstance(node, Mapping):
        found = "a list" if isinstance(node, Sequence) else "text"
        raise fault(node.line, path, f"must be a mapping, such as `{example}: ...`, not {found}")
    return node


class Filler:
    def __init__(self) -> None:
        self.faults: list[Fault] = []
        self._lines: dict[Path, int] = {}

    def line_of(self, path: Path) -> int:
        """The line of the field at this path, or else of its nearest parent."""
        return self._lines[path] if path in self._lines else self.line_of(path[:-1])

    def fill(self, message: Any, node: Node, path: Path = ()) -> None:
        schema = message.DESCRIPTOR
        self._lines.setdefault(path, node.line)
        message.SetInParent()
        if schema.full_name == "google.protobuf.Timestamp":
            message.FromDatetime(_time(node, path))
        elif schema.full_name == "google.protobuf.Struct":
            message.update(_free_form(as_mapping(node, path), path))
        else:
            self._fill_fields(message, as_mapping(node, path, schema.fields[0].json_name), path)

    def _fill_fields(self, message: Any, node: Mapping, path: Path) -> None:
        schema, seen = message.DESCRIPTOR, set()
        for key, (line, value) in node.entries.items():
            try:
                if not (field := _spellings(schema).get(key)):
                    valid = [field.json_name for field in schema.fields]
                    raise unknown_key(line, path, key, valid, next(_possible_parents(schema, key), ""))
                if field.name in seen:
                    raise fault(line, path, f"key {field.json_name!r} is repeated, as {key!r}")
                seen.add(field.name)
                self._lines[*path, field.json_name] = line
                if not is_null(value):
                    self._set(message, field, value, (*path, field.json_name))
            except Fault as error:
                self.faults.append(error)
                if len(self.faults) > 100:  # Each suggestion takes time, and nobody reads this many.
                    return

    def _set(self, message: Any, field: FieldDescriptor, node: Node, path: Path) -> None:
        target = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            for key, (_, value) in as_mapping(node, path).entries.items():
                target[key] = "" if is_null(value) else as_text(value, (*path, key))
        elif field.is_repeated:
            if not isinstance(node, Sequence):
                example = (
                    ', such as [sh, -c, "..."]' if field.name == "command" else ": start each item with '- '"
                )
                raise fault(node.line, path, f"must be a list{example}")
            for index, item in enumerate(node.items):
                self._lines[*path, index] = item.line
                if isinstance(item, Scalar) and item.plain and not item.text:
                    raise fault(item.line, (*path, index), 'is empty: remove it, or write "" for empty text')
                if field.message_type:
                    self.fill(target.add(), item, (*path, index))
                else:
                    target.append(_scalar(field, item, (*path, index)))
        elif field.message_type:
            self.fill(target, node, path)
        else:
            setattr(message, field.name, _scalar(field, node, path))


@functools.cache
def _spellings(schema: Descriptor) -> dict[str, FieldDescriptor]:
    return {
        key: field
        for field in schema.fields
        for key in (field.name, _camel_case(field.name), field.json_name)
    }


def _camel_case(name: str) -> str:
    return re.sub("_(.)", lambda match: match[1].upper(), name)


def _possible_parents(schema: Descriptor, key: str) -> Iterator[str]:
    """The fields under which `key` would be valid, for the hint that it lacks its indentation."""
    for field in schema.fields:
        if field.message_type and not field.is_repeated and key in _spellings(field.message_type):
            yield field.json_name


def _scalar(field: FieldDescriptor, node: Node, path: Path) -> str | bool | int:
    if field.type == field.TYPE_STRING:
        return as_text(node, path)
    text = node.text.strip() if isinstance(node, Scalar) else ""
    if field.type == field.TYPE_BOOL:
        if text.lower() not in _BOOLEANS:
            raise fault(node.line, path, "must be true or false")
        return _BOOLEANS[text.lower()]
    if not _WHOLE_NUMBER.fullmatch(text) or (number := Decimal(text.replace("_", ""))) != int(number):
        raise fault(node.line, path, "must be a whole number, such as 1000")
    if abs(number) >= 2 ** (63 if field.type == field.TYPE_INT64 else 31):
        raise fault(node.line, path, f"{text} is too large")
    return int(number)


def _time(node: Node, path: Path) -> datetime:
    try:
        time = datetime.fromisoformat(as_text(node, path))
        time.utctimetuple()
    except (ValueError, OverflowError):
        raise fault(node.line, path, "must be a time, such as 2026-01-31T12:00:00Z") from None
    return time


def _free_form(node: Node, path: Path) -> Any:
    """With no schema to go by, scalars mean what they do in YAML 1.2: `no` and `007` are text."""
    if isinstance(node, Mapping):
        return {key: _free_form(value, (*path, key)) for key, (_, value) in node.entries.items()}
    if isinstance(node, Sequence):
        return [_free_form(item, (*path, index)) for index, item in enumerate(node.items)]
    if is_null(node):
        return None
    if node.plain and node.text.lower() in ("true", "false"):
        return _BOOLEANS[node.text.lower()]
    if node.plain and _NUMBER.fullmatch(node.text):
        number = float(node.text)
        if math.isinf(number) or (node.text.lstrip("+-").isdigit() and Decimal(node.text) != number):
            raise fault(node.line, path, "this number is too large to keep exactly: put quotes around it")
        return number
    return node.text
