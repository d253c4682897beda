"""Resources as manifests: keys in schema order, zero values left out."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import yaml
from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message

# Strings that YAML 1.2 readers, though not PyYAML, would take for a number or a boolean.
_AMBIGUOUS = re.compile(r"[-+]?(\.\d+|\d+\.?\d*)([eE][-+]?\d+)?|0o[0-7]+|[yYnN]")


class _Time(str):
    """An RFC 3339 time, written without quotes."""


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = "|" if "\n" in text else None
        if _AMBIGUOUS.fullmatch(text) or self.resolve(yaml.ScalarNode, text, (True, False)) != _STR:  # type: ignore[no-untyped-call]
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
    return yaml.dump(to_dict(message), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)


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
    if output == "json":
        return json.dumps(
            {"apiVersion": "v1", "kind": "List", "items": list(map(to_dict, resources))}, indent=2
        )
    # "..." ends a document whose last text keeps its trailing blank lines.
    texts = (to_yaml(resource).replace("\n...\n", "\n") for resource in resources)
    items = "".join("- " + textwrap.indent(text, "  ", lambda line: line != "\n")[2:] for text in texts)
    return "apiVersion: v1\nkind: List\nitems:" + ("\n" + items.removesuffix("\n") if items else " []")
