"""Finds what a `templateID` names: a snapshot, a template or an image."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Source:
    id: str
    alias: str
    options: dict[str, Any]  # For `client.create`.
    user: str = ""  # Empty: the actor's own.
    cwd: str = ""  # Empty: the home of each command's user.
    env: dict[str, str] = field(default_factory=dict)  # For each command.
