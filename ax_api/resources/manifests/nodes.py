"""YAML or JSON as a tree of bounded size, whose nodes keep their line and their text as typed."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import yaml

MAX_BYTES = 4 << 20
MAX_VALUES = 200_000
MAX_DEPTH = 32

_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_COMMENT_CURE = "a comment starts with '#'"
# What a line that does not parse, or the one before it, may look like.
_CURES = (
    (rb"^ *\t", "indent with spaces, not tabs"),
    (rb"^```", "remove the Markdown fence"),
    ("\N{NO-BREAK SPACE}".encode(), "replace the no-break space here with a plain one"),
    (rb"(^|\s)(//|/\*)", _COMMENT_CURE),
    (rb"[-:] +\*", "put quotes around a value that starts with '*'"),
    (rb"\w: +[^'\"\s].*: ", "put quotes around a value that has ': ' in it"),
)
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_JSON_SPACE = re.compile(r"[ \t\r\n]*")


class Fault(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class Scalar:
    line: int
    text: str
    plain: bool = False  # Not quoted, so it may stand for a number, a boolean or null.


@dataclass(frozen=True)
class Sequence:
    line: int
    items: list[Node]


class Entry(NamedTuple):
    line: int  # The key's.
    value: Node


@dataclass(frozen=True)
class Mapping:
    line: int
    entries: dict[str, Entry]

    def get(self, key: str) -> Node | None:
        """The key's value, unless that is missing or null."""
        entry = self.entries.get(key)
        return None if entry is None or is_null(entry.value) else entry.value


Node = Scalar | Sequence | Mapping


def is_null(node: Node) -> bool:
    return isinstance(node, Scalar) and node.plain and node.text in ("", "~", "null", "Null", "NULL")


def parse(data: bytes) -> list[Node]:
    """The documents that are not empty, with aliases and merge keys resolved."""
    if len(data) > MAX_BYTES:
        raise Fault(1, f"the file is too large: the limit is {MAX_BYTES >> 20} MiB")
    composer = _Composer()
    streams = _json_as_yaml(data) or [(1, data)]
    return [
        node for line, stream in streams for node in composer.documents(stream, line) if not is_null(node)
    ]


def _json_as_yaml(data: bytes) -> list[tuple[int, bytes]] | None:
    """If the data is one or more JSON values: the first line of each, and the same lines as YAML.

    YAML is nearly a superset. It takes neither a series of values nor JSON's surrogate pairs.
    """
    values, decoder = [], json.JSONDecoder()
    try:
        text = data.decode(json.detect_encoding(data))
        line, counted, end = 1, 0, 0
        while (space := _JSON_SPACE.match(text, end)) and (start := space.end()) < len(text):
            if text[start] not in "{[":
                return None
            _, end = decoder.raw_decode(text, start)
            line, counted = line + text.count("\n", counted, start), start
            values.append((line, _JSON_STRING.sub(_yaml_string, text[start:end]).encode()))
    except (ValueError, RecursionError):
        return None
    return values


def _yaml_string(json_string: re.Match[str]) -> str:
    escaped: str = json.loads(json_string[0]).encode("unicode_escape").decode()
    return '"' + escaped.replace('"', r"\"") + '"'


class _Composer:
    """Builds nodes from libyaml's events, charging each alias for all that it stands for."""

    def __init__(self) -> None:
        self._anchors: dict[str, tuple[Node, int, int]] = {}  # With its values and characters.
        self._values = self._characters = 0

    def documents(self, data: bytes, first_line: int) -> Iterator[Node]:
        self._events, self._first_line = yaml.parse(data, yaml.CSafeLoader), first_line
        try:
            for event in self._events:
                if isinstance(event, yaml.NodeEvent):
                    yield self._node(event, 0)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_fault(error, data) from None
        except yaml.reader.ReaderError as error:
            line = first_line + data.count(b"\n", 0, error.position)
            raise Fault(line, f"{error.reason}: save the file as UTF-8 text") from None

    def _syntax_fault(self, error: yaml.MarkedYAMLError, data: bytes) -> Fault:
        # The line itself is not quoted, since it may hold a secret.
        index = error.problem_mark.line if error.problem_mark else 0
        message = f"not valid YAML: {error.problem}"
        if error.context_mark and error.context_mark.line != index:
            message += f" ({error.context} from line {self._first_line + error.context_mark.line})"
        nearby = b"\n".join(data.splitlines()[max(0, index - 1) : index + 1])
        message += next((f"; {cure}" for sign, cure in _CURES if re.search(sign, nearby, re.MULTILINE)), "")
        return Fault(self._first_line + index, message)

    def _node(self, event: yaml.NodeEvent, depth: int) -> Node:
        line = self._first_line + (event.start_mark.line if event.start_mark else 0)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), line, depth)
        _check_depth(depth, line)
        if (tag := getattr(event, "tag", None)) and tag not in _CORE_TAGS:
            raise Fault(line, "tags are not supported: put quotes around a value that starts with '!'")
        values, characters = self._values, self._characters
        self._charge(line, 1, len(getattr(event, "value", "")))
        node: Node
        if isinstance(event, yaml.ScalarEvent):
            node = Scalar(line, event.value, plain=not tag.endswith(":str") if tag else not event.style)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Sequence(line, list(self._children(depth)))
            for item in node.items if event.flow_style else ():
                # YAML would take a JavaScript comment, and the item after it, for one piece of text.
                if isinstance(item, Scalar) and item.plain and re.match(r"(//|/\*).*\s", item.text):
                    raise Fault(item.line, f"not valid JSON: {_COMMENT_CURE}")
        else:
            node = _mapping(line, self._children(depth))
        if event.anchor:
            self._anchors[event.anchor] = node, self._values - values, self._characters - characters
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield self._node(event, depth + 1)

    def _alias(self, name: str, line: int, depth: int) -> Node:
        if name not in self._anchors:
            raise Fault(line, f"the alias *{name[:80]} has no complete anchor before it")
        node, values, characters = self._anchors[name]
        self._charge(line, values, characters)
        _check_depth(depth + _height(node), line)
        return node

    def _charge(self, line: int, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            raise Fault(
                line,
                f"the file is too large: the limit is {MAX_VALUES:,} values and {MAX_BYTES >> 20} MiB, "
                "with aliases expanded",
            )


def _check_depth(depth: int, line: int) -> None:
    if depth > MAX_DEPTH:
        raise Fault(line, f"nested too deeply: the limit is {MAX_DEPTH} levels")


def _height(node: Node) -> int:
    if isinstance(node, Scalar):
        return 0
    children = node.items if isinstance(node, Sequence) else [value for _, value in node.entries.values()]
    return 1 + max(map(_height, children), default=0)


def _mapping(line: int, children: Iterator[Node]) -> Mapping:
    own: dict[str, Entry] = {}
    merged: dict[str, Entry] = {}
    for key in children:
        value = next(children)
        if not isinstance(key, Scalar):
            raise Fault(key.line, "a key must be text; put quotes around a value that starts with '{'")
        if key.plain and key.text == "<<":
            for source in value.items if isinstance(value, Sequence) else [value]:
                if not isinstance(source, Mapping):
                    raise Fault(key.line, "'<<' merges a mapping, or a list of them")
                merged = source.entries | merged
        elif key.text in own:
            raise Fault(key.line, f"key {key.text[:80]!r} is repeated: see line {own[key.text].line}")
        else:
            own[key.text] = Entry(key.line, value)
    return Mapping(line, merged | own)
