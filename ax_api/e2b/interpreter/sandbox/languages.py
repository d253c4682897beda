"""How each language's kernel starts, and how it is given variables for one cell. No I/O."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Language(NamedTuple):
    name: str
    command: list[str]
    variables: Callable[[dict[str, str]], tuple[str, str]]  # The code that sets them, and that undoes it.


def _python_variables(variables: dict[str, str]) -> tuple[str, str]:
    os = "__import__('os')"  # The state is kept there, out of the user's namespace.
    return (
        f"{os}._before_cell = {{name: {os}.getenv(name) for name in {list(variables)!r}}}\n"
        f"{os}.environ.update({variables!r})",
        f"[{os}.environ.pop(name, None) if value is None else {os}.environ.update({{name: value}})"
        f" for name, value in {os}._before_cell.items()]",
    )


def _bash_variables(variables: dict[str, str]) -> tuple[str, str]:
    names, pairs = shlex.join(variables), shlex.join(f"{name}={value}" for name, value in variables.items())
    return (
        f"__ax_before=$(declare -p {names} 2>/dev/null); export {pairs}",
        f'unset {names}; eval "$__ax_before"',
    )


PYTHON = Language(
    "python", [sys.executable, "-P", str(Path(__file__).with_name("python_kernel.py"))], _python_variables
)
BASH = Language("bash", [sys.executable, "-P", "-m", "bash_kernel"], _bash_variables)
BY_NAME = {"": PYTHON, "python": PYTHON, "bash": BASH}
