"""What the users' actors run, and what each must answer. No I/O."""

from __future__ import annotations

import os
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

# Run in a Task's shell, whose variables are in RAM.
SHELL_VISIT = """
secret=${secret:-$RANDOM$RANDOM$RANDOM}; count=$((count + 1)); printf %s WORD >> journal
printf '{"secret": "%s", "count": %d, "journal": "%s"}' $secret $count "$(cat journal)"
"""


class WrongState(Exception):
    """Its message names only the fields, so that locust groups such failures."""


@dataclass
class Expected:
    """An actor keeps the secret that it first told, and counts every visit."""

    secret: str = ""
    count: int = 0
    journal: str = ""

    def check(self, answer: dict[str, Any], word: str = "") -> None:
        self.count, self.journal = self.count + 1, self.journal + word
        self.compare(answer, word)

    def compare(self, answer: dict[str, Any], word: str = "") -> None:
        self.secret = self.secret or answer.get("secret", "")
        wanted = {"secret": self.secret or None, "count": self.count}
        wanted |= {"journal": self.journal} if word else {"intact": True}
        if wrong := [field for field, value in wanted.items() if answer.get(field) != value]:
            raise WrongState(f"the actor came back with the wrong {' and '.join(wrong)}")


class Tally:
    """The `python` class's actor."""

    def __init__(self) -> None:
        self.secret, self.count, self.journal = os.urandom(16).hex(), 0, ""

    def visit(self, word: str) -> dict[str, Any]:
        self.count, self.journal = self.count + 1, self.journal + word
        return dict(vars(self))


def heap_command(heap_mib: int, churn_mib: int) -> list[str]:
    source = files("bench").joinpath("heap_server.py").read_text()
    return ["python3", "-c", f"HEAP_MIB, CHURN_MIB = {heap_mib}, {churn_mib}\n{source}"]
