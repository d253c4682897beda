"""Reads a Dockerfile into stages, and refuses what cannot be built. No I/O."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from e2b_dockerfile_utils import DockerfileInstruction as Instruction
from e2b_dockerfile_utils import DockerfileSyntaxError, parse_dockerfile_ast

from substrate.errors import InvalidDockerfile

_COPY_FLAGS = {"chown", "chmod", "link", "exclude"}
FLAGS = {
    "FROM": {"platform"},
    "RUN": {"mount", "network", "security"},
    "COPY": {*_COPY_FLAGS, "from", "parents"},
    "ADD": {*_COPY_FLAGS, "checksum", "unpack"},
    "HEALTHCHECK": {"interval", "timeout", "start-period", "start-interval", "retries"},
}
MOUNT_OPTIONS = {
    "bind": {"target", "source", "from", "rw", "ro"},
    "cache": {"target", "id", "sharing", "mode", "uid", "gid", "rw", "ro"},
    "secret": {"target", "id", "source", "env", "required", "mode", "uid", "gid"},
    "tmpfs": {"target", "size"},
}
_SPELLINGS = {"dst": "target", "destination": "target", "src": "source", "readonly": "ro", "readwrite": "rw"}


@dataclass
class StageText:
    start: Instruction  # Its FROM line.
    name: str
    instructions: list[Instruction] = field(default_factory=list)


@dataclass
class Dockerfile:
    name: str
    escape: str = "\\"
    arguments: list[Instruction] = field(default_factory=list)  # The ARG lines before the first FROM.
    stages: list[StageText] = field(default_factory=list)

    @contextmanager
    def at(self, line: int) -> Iterator[None]:
        """Report a ValueError as a fault of this line."""
        try:
            yield
        except InvalidDockerfile:
            raise
        except ValueError as error:
            raise InvalidDockerfile(f"{self.name}:{line}: {error}", line=line, reason=str(error)) from None


def parse(text: str, name: str = "Dockerfile") -> Dockerfile:
    """Bytes that are not UTF-8 must come as surrogates. They are allowed in comments."""
    if "\0" in text:
        raise InvalidDockerfile(f"{name} is not UTF-8 text")
    dockerfile = Dockerfile(name)
    try:
        tree = parse_dockerfile_ast(re.sub("\r\n?", "\n", text))
    except DockerfileSyntaxError as error:
        with dockerfile.at(error.line or 1):
            raise ValueError(str(error).partition(": ")[2]) from None
    dockerfile.escape = tree.escape_token
    for instruction in tree.instructions:
        with dockerfile.at(instruction.start_line):
            _check(instruction)
            if instruction.name == "FROM":
                dockerfile.stages.append(StageText(instruction, _stage_name(instruction, dockerfile.stages)))
            elif dockerfile.stages:
                dockerfile.stages[-1].instructions.append(instruction)
            elif instruction.name == "ARG":
                dockerfile.arguments.append(instruction)
            else:
                raise ValueError(f"{instruction.name} comes before any FROM")
    if not dockerfile.stages:
        raise InvalidDockerfile(f"{name} has no FROM line")
    return dockerfile


def flags(instruction: Instruction, name: str) -> list[str]:
    """Each value of `--name`. A flag with no value is "true"."""
    given = (flag.removeprefix("--").partition("=") for flag in instruction.flags)
    return [value if equals else "true" for key, equals, value in given if key == name]


def flag(instruction: Instruction, name: str, default: str = "") -> str:
    return (flags(instruction, name) or [default])[-1]


def is_true(value: str) -> bool:
    if value.lower() not in ("true", "false", "1", "0"):
        raise ValueError(f"{value!r} is neither true nor false")
    return value.lower() in ("true", "1")


def mounts(instruction: Instruction) -> list[dict[str, str]]:
    """The options of each `--mount`, by their main spelling, and with a `type`."""
    found = []
    for fields in csv.reader(flags(instruction, "mount")):
        options = {"type": "bind"}
        for key, equals, value in (each.partition("=") for each in fields):
            options[_SPELLINGS.get(key.lower(), key.lower())] = value if equals else "true"
        kind = options["type"] = options["type"].lower()
        if kind not in MOUNT_OPTIONS:
            raise ValueError(f"--mount=type={kind} is not supported: use {', '.join(MOUNT_OPTIONS)}")
        if unknown := sorted(options.keys() - MOUNT_OPTIONS[kind] - {"type"}):
            raise ValueError(f"--mount=type={kind} does not support the option {unknown[0]!r}")
        found.append(options)
    return found


def _check(instruction: Instruction) -> None:
    name = instruction.name
    if re.search("[\ud800-\udfff]", "".join([*instruction.args, *(d.content for d in instruction.heredocs)])):
        raise ValueError("this instruction is not UTF-8 text")
    if name == "ONBUILD":
        raise ValueError("ONBUILD is not supported")
    for given in instruction.flags:
        if (key := given.partition("=")[0]).removeprefix("--") not in FLAGS.get(name, ()):
            raise ValueError(f"{name} {key} is not supported")
    if not instruction.args and name not in ("CMD", "ENTRYPOINT"):
        raise ValueError(f"{name} needs an argument")
    if name in ("COPY", "ADD") and len(instruction.args) < 2:
        raise ValueError(f"{name} needs a source and a destination")
    if name == "SHELL" and not instruction.json:
        raise ValueError('SHELL takes a JSON list, such as ["/bin/bash", "-c"]')
    for key, allowed in (("network", ("default", "none")), ("security", ("sandbox",))):
        if (value := flag(instruction, key, allowed[0])) not in allowed:
            raise ValueError(f"RUN --{key}={value} is not supported: every step runs in a sandbox")
    mounts(instruction)


def _stage_name(start: Instruction, earlier: list[StageText]) -> str:
    match start.args:
        case [_]:
            return ""
        case [_, word, name] if word.upper() == "AS" and re.fullmatch(r"[a-z][\w.-]*", name.lower()):
            if any(stage.name == name.lower() for stage in earlier):
                raise ValueError(f"there is already a stage named {name}")
            return name.lower()
    raise ValueError("write FROM IMAGE, or FROM IMAGE AS NAME")
