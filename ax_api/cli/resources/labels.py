"""Label selectors, as kubectl has them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from substrate.errors import InvalidArgument

_WORD = r"[-\w./]"


class Requirement(NamedTuple):
    key: str
    values: tuple[str, ...] | None  # None: any value.
    negated: bool

    def holds(self, labels: Mapping[str, str]) -> bool:
        return self.negated != (
            self.key in labels and (self.values is None or labels[self.key] in self.values)
        )


class Selector(NamedTuple):
    requirements: tuple[Requirement, ...] = ()

    @classmethod
    def parse(cls, *texts: str) -> Selector:
        return cls(
            tuple(_requirement(term.strip()) for text in texts for term in re.split(r",(?![^(]*\))", text))
        )

    @property
    def equalities(self) -> dict[str, str]:
        """The part that a server can filter by."""
        return {
            key: values[0]
            for key, values, negated in self.requirements
            if values and not values[1:] and not negated
        }

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(requirement.holds(labels) for requirement in self.requirements)


def _requirement(term: str) -> Requirement:
    if match := re.fullmatch(rf"(!?)\s*({_WORD}+)", term):
        return Requirement(match[2], None, bool(match[1]))
    if match := re.fullmatch(rf"({_WORD}+)\s*(==?|!=)\s*({_WORD}*)", term):
        return Requirement(match[1], (match[3],), match[2] == "!=")
    if match := re.fullmatch(rf"({_WORD}+)\s+(in|notin)\s*\(([-\w./,\s]+)\)", term):
        return Requirement(match[1], tuple(map(str.strip, match[3].split(","))), match[2] == "notin")
    raise InvalidArgument(
        f"{term[:80]!r} is not a label selector: write KEY=VALUE, KEY!=VALUE, KEY, !KEY or 'KEY in (A,B)'"
    )


def format_labels(labels: Mapping[str, str]) -> str:
    return ",".join(f"{key}={labels[key]}" for key in sorted(labels))
