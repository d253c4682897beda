"""Writes E2B's build steps as a Dockerfile. No I/O."""

from __future__ import annotations

import json
import posixpath
import re
import secrets
from collections.abc import Mapping
from importlib import resources

import msgspec

from substrate.errors import InvalidArgument

DEFAULT_USER = "user"
BASE_STEP, LAST_STEP = "base", "finalize"
_PREPARE = resources.files(__package__).joinpath("prepare.py").read_text()
_ACCOUNT = r"[A-Za-z0-9_][\w.-]*"
_VARIABLE = re.compile(r"\\\$|\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?:(:?[-+])([^}]*))?\})", re.ASCII)


class Step(msgspec.Struct, rename="camel"):
    type: str
    args: list[str] = []
    files_hash: str | None = None
    force: bool | None = None


class Recipe:
    """As on E2B, variables last only for the build and its start command, so none is written as ENV."""

    def __init__(self, image: str, env: Mapping[str, str]) -> None:
        self.env, self.user, self.cwd = dict(env), DEFAULT_USER, ""
        self.uploads: list[str] = []  # The hashes, which name the context's files.
        self._file_stages: list[tuple[str, str]] = []
        self._lines = [(f"FROM {_word(image)}", BASE_STEP), ("WORKDIR /", BASE_STEP)]
        self._step = BASE_STEP

    def prepare(self, *arguments: str) -> None:
        self._write(
            "USER 0", f"RUN {json.dumps(['/.ax/bin/python3', '-I', '-S', '-c', _PREPARE, *arguments])}"
        )

    def add(self, number: int, step: Step) -> None:
        self._step = str(number)
        if step.force:  # Every later RUN depends on an argument, so none of them is found in the cache.
            self._write(f"ARG E2B_REBUILD={secrets.token_hex(8)}")
        match step.type.upper(), step.args:
            case "RUN", [command, *rest] if len(rest) < 2:
                user = _checked_user(rest[0]) if any(rest) else self.user
                self._write(f"USER {user}", f"RUN {json.dumps(self.command(command))}")
            case "ENV" | "ARG", pairs if len(pairs) % 2 == 0:
                for name, value in zip(pairs[::2], pairs[1::2], strict=True):
                    if not name or "=" in name:
                        raise InvalidArgument(f"{name[:80]!r} cannot name an environment variable")
                    self.env[name] = self._expand(value)
            case "WORKDIR", [path]:
                self.cwd = self._absolute(path)
                self._write(f"USER {self.user}", f"WORKDIR {_word(self.cwd)}")
            case "USER", [user, *_]:
                self.user = _checked_user(self._expand(user))
                if (name := self.user.partition(":")[0]) not in ("root", DEFAULT_USER):
                    self.prepare(name)
            case "COPY", [source, destination, *rest] if step.files_hash:
                self._copy(step.files_hash, source, destination, *[*rest, "", ""][:2])
            case _:
                raise InvalidArgument(
                    f"step {number}: {step.type[:20]} is not supported with these arguments"
                )

    def finish(self, labels: Mapping[str, str]) -> str:
        """The Dockerfile."""
        self._step = LAST_STEP
        self._write(f"USER {self.user}", "ENTRYPOINT []")
        self._write(*(f"LABEL {name}={_word(value)}" for name, value in labels.items()))
        return "".join(f"{line}\n" for line, _ in self._file_stages + self._lines)

    def step_at(self, line: int) -> str:
        """E2B's name for the step that a line of the Dockerfile came from."""
        return (self._file_stages + self._lines)[line - 1][1] if line else BASE_STEP

    def command(self, script: str) -> list[str]:
        """A login shell. The variables are set inside it, since its profile would replace PATH."""
        variables = [f"{name}={value}" for name, value in self.env.items()]
        start = "" if self.cwd else "cd 2>/dev/null; "
        return ["/bin/bash", "-lc", f'{start}exec env -- "$@" /bin/bash -c "$0"', script, *variables]

    def _copy(self, files_hash: str, source: str, destination: str, owner: str, mode: str) -> None:
        """The upload is unpacked in a stage of its own, and so never on the server."""
        if not re.fullmatch("[0-7]{0,5}", mode):
            raise InvalidArgument(f"{mode[:20]!r} is not an octal mode")
        stage = f"upload-{self._step}"
        self.uploads.append(check_hash(files_hash))
        self._file_stages += [
            (f"FROM scratch AS {stage}", self._step),
            (f"ADD {files_hash} /files/", self._step),
        ]
        if wide := re.search(r"[^/]*(\*\*|\{)", source):  # The upload holds only what these matched.
            source = re.split(r"[^/]*[*?\[]", source[: wide.start()])[0]
        is_folder = posixpath.basename(destination) in ("", ".", "..")
        paths = [f"/files/{source}", self._absolute(destination) + "/" * is_folder]
        options = f"--from={stage} --chown={_checked_user(owner or self.user)}"
        options += f" --chmod={mode}" if mode else ""
        self._write(f"COPY {options} {json.dumps([_word(path) for path in paths])}")

    def _absolute(self, path: str) -> str:
        name = self.user.partition(":")[0]
        home = "/root" if name in ("root", "0") else f"/home/{name}"
        expanded = re.sub("^~(?=/|$)", home, self._expand(path))
        return posixpath.normpath(posixpath.join(self.cwd or home, expanded))

    def _expand(self, text: str) -> str:
        def replacement(found: re.Match[str]) -> str:
            name, operator, other = found[1] or found[2], found[3], found[4]
            if not name:
                return "$"
            value = self.env.get(name, self._absolute("~") if name == "HOME" else None)
            is_set = value is not None and bool(value or not (operator or "").startswith(":"))
            if operator and is_set == operator.endswith("+"):
                return self._expand(other)
            return "" if operator and operator.endswith("+") else value or ""

        return _VARIABLE.sub(replacement, text)

    def _write(self, *lines: str) -> None:
        self._lines += [(line, self._step) for line in lines]


def check_hash(files_hash: str) -> str:
    if not re.fullmatch("[0-9a-f]{16,128}", files_hash):
        raise InvalidArgument(f"{files_hash[:80]!r} is not the hash of an upload")
    return files_hash


def _checked_user(user: str) -> str:
    if not re.fullmatch(f"{_ACCOUNT}(:{_ACCOUNT})?", user, re.ASCII):
        raise InvalidArgument(f"{user[:80]!r} is not a user's name")
    return user


def _word(text: str) -> str:
    """`text` as a Dockerfile reads it back."""
    if re.search(r"[\0\r\n]", text):
        raise InvalidArgument(f"{text[:80]!r} cannot hold a line break")
    return '"' + re.sub(r'([\\"$])', r"\\\1", text) + '"'
