"""Merges the listings of several file layers into one equivalent layer. No file data moves."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from snapshot.content.changes import OPAQUE
from snapshot.format.records import Node

_OPAQUE = (OPAQUE, b"y")


@dataclass
class _Branch:
    node: Node
    level: int
    children: dict[bytes, "_Branch"] = field(default_factory=dict)


def flatten(stack: Sequence[list[Node]]) -> list[Node]:
    """`stack` is topmost first. Whiteouts stay, since an image's folder may lie below the result."""
    top: dict[bytes, _Branch] = {}
    for level, nodes in enumerate(reversed(stack)):
        path = [top]
        for node in nodes:
            del path[node.depth + 1 :]
            branch = path[-1][node.name] = _cover(path[-1].get(node.name), node, level)
            path.append(branch.children)

    merged = []
    links: dict[tuple[int, int], int] = {}
    pending = [top[name] for name in sorted(top, reverse=True)]
    while pending:
        branch = pending.pop()
        link = branch.node.link and links.setdefault((branch.level, branch.node.link), len(links) + 1)
        merged.append(replace(branch.node, link=link))
        pending.extend(branch.children[name] for name in sorted(branch.children, reverse=True))
    return merged


def _cover(below: _Branch | None, node: Node, level: int) -> _Branch:
    if below is None or not node.is_directory or _OPAQUE in node.attributes.xattrs:
        return _Branch(node, level)
    if not below.node.is_directory or _OPAQUE in below.node.attributes.xattrs:
        xattrs = tuple(sorted({**dict(node.attributes.xattrs), OPAQUE: b"y"}.items()))
        node = replace(node, attributes=replace(node.attributes, xattrs=xattrs))
    return _Branch(node, level, below.children)
