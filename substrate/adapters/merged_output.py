"""Runs a command with both of its output streams on one pipe, which keeps their order."""

from collections.abc import Sequence


def merging_stderr(command: Sequence[str]) -> list[str]:
    return ["sh", "-c", 'exec "$@" 2>&1', "sh", *command]
