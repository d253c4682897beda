"""Resources as manifests: keys in schema order, zero values left out."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import yaml
from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message

# Strings that YAML 1.2 readers, though not PyYAML, would take for a number or a boolean.
_AMBIGUOUS = re.compile(r"[-+]?(\.\d+|\d+\.?\d*)([eE][-+]?\d+)?|0o[0-7]+|[yYnN]")
# Short text with none of YAML's own marks where they count.
_SIMPLE = re.compile(r"[\w/](?:[-\w./ ,;=()]{0,100}[-\w./)])?", re.ASCII)
_RESOLVER = yaml.resolver.Resolver()


class _Time(str):
    """An RFC 3339 time, written without quotes."""


def _looks_typed(text: str) -> bool:
    """Whether, without quotes, a reader would take it for a number, a time, a boolean or null."""
    return bool(_AMBIGUOUS.fullmatch(text)) or _RESOLVER.resolve(yaml.ScalarNode, text, (True, False)) != _STR  # type: ignore[no-untyped-call]


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = "|" if "\n" in text else None
        if _looks_typed(text):
            style = '"'
        if re.search("[\x85\u2028\u2029]", text):  # Only escapes carry these line breaks unchanged.
            style = '"'
        return self.represent_scalar(_STR, text, style)


_STR = "tag:yaml.org,2002:str"
_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(
    _Time, lambda dumper, time: dumper.represent_scalar("tag:yaml.org,2002:timestamp", time)
)


def to_dict(message: Message) -> dict[str, Any]:
    """The message as plain data, fit for JSON."""
    result: dict[str, Any] = _tidy(json_format.MessageToDict(message), message.DESCRIPTOR)  # type: ignore[arg-type]
    return result


def to_yaml(message: Message) -> str:
    return "\n".join(_lines(to_dict(message))) + "\n"


def dump(data: object) -> str:
    text: str = yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)
    return text


def _lines(node: dict[str, Any] | list[Any]) -> list[str]:
    """What `dump` writes. PyYAML takes milliseconds for a Task, so it gets only the text that needs it."""
    if not node:
        return [json.dumps(node)]
    lines = []
    for key, value in node.items() if isinstance(node, dict) else ((None, item) for item in node):
        lead = "-" if key is None else f"{key}:"
        if key is not None and not _is_plain(key):
            lines += _dumped_lines({key: value})
        elif isinstance(value, dict | list) and value:
            first, *rest = inner = [line and f"  {line}" for line in _lines(value)]
            lines += [f"-{first[1:]}", *rest] if key is None else [lead, *inner]
        elif isinstance(value, _Time) or (isinstance(value, str) and _is_plain(value)):
            lines.append(f"{lead} {value}")
        elif isinstance(value, str):
            first, *rest = _text_lines(value)
            lines += [lead + first, *rest]
        elif isinstance(value, float):
            lines.append(lead + _dumped_lines([value])[0][1:])
        else:
            lines.append(f"{lead} {json.dumps(value)}")
    return lines


@functools.lru_cache(4096)
def _is_plain(text: str) -> bool:
    return bool(_SIMPLE.fullmatch(text)) and not _looks_typed(text)


@functools.lru_cache(4096)
def _text_lines(text: str) -> list[str]:
    """What follows a key's ":" or an item's "-", and the lines below it."""
    first, *rest = _dumped_lines([text])
    return [first[1:], *rest]


def _dumped_lines(data: object) -> list[str]:
    # "..." ends a document whose last text keeps its trailing blank lines.
    return dump(data).removesuffix("\n").removesuffix("\n...").split("\n")


def _tidy(value: Any, schema: Descriptor | None) -> Any:
    if isinstance(value, list):
        return [_tidy(item, schema) for item in value]
    if schema is None:
        return value
    if schema.full_name == "google.protobuf.Timestamp":
        return _Time(value)
    if schema.full_name == "google.protobuf.Struct" or schema.GetOptions().map_entry:
        return _free_form(value)
    return {
        # Protobuf's JSON writes 64-bit integers as strings.
        field.json_name: int(item) if field.type == field.TYPE_INT64 else _tidy(item, field.message_type)
        for field in schema.fields
        if (item := value.get(field.json_name)) is not None
    }


def _free_form(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _free_form(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_free_form(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def format_one(resource: Message, output: str) -> str:
    """For `-o yaml` and `-o json`. Both escape control codes, and read back as the same resource."""
    return (
        json.dumps(to_dict(resource), indent=2) if output == "json" else to_yaml(resource).removesuffix("\n")
    )


def format_list(resources: Sequence[Message], output: str) -> str:
    listing = {"apiVersion": "v1", "kind": "List", "items": list(map(to_dict, resources))}
    return json.dumps(listing, indent=2) if output == "json" else "\n".join(_lines(listing))
