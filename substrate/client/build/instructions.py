"""What each instruction means: a step, or a change to the image's settings. No I/O."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable
from urllib.parse import urlsplit

from e2b_dockerfile_utils import DockerfileHeredoc, PatternMatcher, chomp_heredoc_content, parse_heredoc
from e2b_dockerfile_utils import DockerfileInstruction as Instruction

from substrate.client.build import steps
from substrate.client.build.dockerfile import flag, flags, is_true, mounts
from substrate.client.build.variables import Variables
from substrate.guest.build import modes
from substrate.model import specs

DEFAULT_SHELL = ("/bin/sh", "-c")
SCRIPTS = "/.ax-scripts"


class Interpreter:
    """Adds a stage's instructions to it, in order. A fault of one is a ValueError."""

    def __init__(self, stage: steps.Stage, variables: Variables, origin: Callable[[str], int | str]) -> None:
        self.stage, self.variables, self._origin = stage, variables, origin
        self._config = stage.config
        self._config.cwd = self._config.cwd or "/"
        self._has_own_command = False
        self._folders: list[tuple[str, str]] = []  # Left to the next step, which saves a sandbox.
        self._last_workdir: Instruction | None = None

    def add(self, instruction: Instruction) -> None:
        """EXPOSE, VOLUME, HEALTHCHECK, STOPSIGNAL and MAINTAINER mean nothing to a sandbox."""
        config, word, args = self._config, self.variables.word, instruction.args
        match instruction.name:
            case "ARG":
                self.variables.declare(args)
            case "ENV":
                pairs = self._pairs(args)
                specs.check_process([], pairs, "")
                config.env.update(pairs)
                self.variables.values |= pairs
            case "LABEL":
                config.labels.update(self._pairs(args))
            case "USER":
                config.user = word(args[0])
            case "SHELL":
                config.shell[:] = args
            case "WORKDIR":
                config.cwd = self._absolute(word(args[0]))
                self._folders.append((config.cwd, config.user))
                self._last_workdir = instruction
            case "CMD":
                config.cmd[:], self._has_own_command = self._command(instruction), True
            case "ENTRYPOINT":
                config.entrypoint[:] = self._command(instruction)
                if not self._has_own_command:
                    del config.cmd[:]
            case "RUN":
                self._add_step(instruction, self._run(instruction))
            case "COPY" | "ADD":
                self._add_step(instruction, self._copy(instruction))

    def finish(self) -> None:
        if self._folders and self._last_workdir:
            self._add_step(self._last_workdir, None)

    def _add_step(self, instruction: Instruction, action: steps.Run | steps.Copy | None) -> None:
        text = " ".join(instruction.original.split())
        self.stage.steps.append(steps.Step(instruction.start_line, text, action, tuple(self._folders)))
        self._folders.clear()

    def _pairs(self, args: list[str]) -> dict[str, str]:
        word = self.variables.word
        return {word(name): word(value) for name, value in zip(args[::3], args[1::3], strict=True)}

    def _absolute(self, path: str) -> str:
        return posixpath.normpath("/" + posixpath.join(self._config.cwd, path).lstrip("/"))

    def _command(self, instruction: Instruction) -> list[str]:
        is_exact = instruction.json or not instruction.args
        return instruction.args if is_exact else self._in_shell(instruction.args[0])

    def _in_shell(self, script: str) -> list[str]:
        return [*(self._config.shell or DEFAULT_SHELL), script]

    def _run(self, instruction: Instruction) -> steps.Run:
        command, documents = self._command(instruction), instruction.heredocs
        mounted: list[steps.Mount] = []
        if len(documents) == 1 and parse_heredoc(instruction.args[0]):
            script = _content(documents[0])
            if script.startswith("#!"):
                mounted.append(steps.Mount(f"{SCRIPTS}/script", steps.Inline("script", script), mode="755"))
            command = [mounted[0].target] if mounted else self._in_shell(script)
        elif documents:
            bodies = "".join(f"\n{each.content}{each.name}" for each in documents)
            command = self._in_shell(instruction.args[0] + bodies)
        secret_env = {}
        for written in mounts(instruction):
            options = {key: self.variables.word(value) for key, value in written.items()}
            if options["type"] != "secret":
                mounted.append(self._mount(options, written.get("from")))
                continue
            name = options.get("id") or options.get("source") or posixpath.basename(options.get("target", ""))
            if not name:
                raise ValueError("a secret mount needs an id")
            if is_true(options.get("required", "false")):
                self.stage.required_secrets.setdefault(name, instruction.start_line)
            if "env" in options:
                secret_env[options["env"] or name] = name
            if "target" in options or "env" not in options:
                target = self._target(options.get("target") or f"/run/secrets/{name}")
                mounted.append(steps.Mount(target, steps.Secret(name), *_attributes(options, "400")))
        env = dict(self.variables.values)
        specs.check_process(command, env, self._config.cwd)
        mounted.sort(key=lambda mount: mount.target)  # A folder comes before those inside it.
        network = flag(instruction, "network") != "none"
        user, cwd = self._config.user, self._config.cwd
        return steps.Run(tuple(command), env, user, cwd, tuple(mounted), secret_env, network)

    def _mount(self, options: dict[str, str], origin: str | None) -> steps.Mount:
        if not options.get("target"):
            raise ValueError("a mount needs a target")
        target = self._target(options["target"])
        if options["type"] == "tmpfs":
            return steps.Mount(target, None, mode="1777")
        if options["type"] == "cache":
            return steps.Mount(target, steps.Cache(options.get("id") or target), *_attributes(options, "755"))
        source = (options.get("source") or ".",)
        return steps.Mount(target, steps.Files(None if origin is None else self._origin(origin), source))

    def _target(self, path: str) -> str:
        target = self._absolute(path)
        if target == "/" or any(f"{target}/".startswith(f"{each}/") for each in specs.RESERVED_FOLDERS):
            raise ValueError(f"nothing can be mounted at {target}")
        return target

    def _copy(self, instruction: Instruction) -> steps.Copy:
        word, is_add = self.variables.word, instruction.name == "ADD"
        # The parser splits `<< EOF` in two.
        *written, last = _join_markers(instruction.args) if instruction.heredocs else instruction.args
        if parse_heredoc(last) and instruction.heredocs:
            raise ValueError("a heredoc cannot be the destination")
        origin = self._origin(flag(instruction, "from")) if flags(instruction, "from") else None
        excludes = tuple(map(word, flags(instruction, "exclude")))
        PatternMatcher(list(excludes))
        parents, checksum = (
            is_true(flag(instruction, "parents", "false")),
            word(flag(instruction, "checksum")),
        )
        documents, sources = iter(instruction.heredocs), list[steps.Source]()
        for each in written:
            if parse_heredoc(each) and (document := next(documents, None)):
                text = _content(document)
                sources.append(
                    steps.Inline(document.name, self.variables.document(text) if document.expand else text)
                )
            elif re.match(r"[a-z+]+://|git@", path := word(each)):
                sources.append(_download(path, checksum, is_add))
            elif sources and isinstance(previous := sources[-1], steps.Files):
                sources[-1] = steps.Files(origin, (*previous.patterns, path), excludes, parents)
            else:
                sources.append(steps.Files(origin, (path,), excludes, parents))
        if checksum and not (len(sources) == 1 and isinstance(sources[0], steps.Download)):
            raise ValueError("--checksum needs one source, which is a URL")
        if mode := word(flag(instruction, "chmod")):
            modes.apply(mode, 0, is_folder=False)
        path = word(last)
        destination = self._absolute(path)
        if posixpath.basename(path) in ("", ".", ".."):
            destination = posixpath.join(destination, "")
        unpack = is_true(flag(instruction, "unpack")) if flags(instruction, "unpack") else None
        owner = word(flag(instruction, "chown"))
        return steps.Copy(tuple(sources), destination, owner, mode, unpack if is_add else False)


def _content(document: DockerfileHeredoc) -> str:
    return chomp_heredoc_content(document.content) if document.chomp else document.content


def _join_markers(words: list[str]) -> list[str]:
    joined: list[str] = []
    for word in words:
        if joined and joined[-1] in ("<<", "<<-"):
            joined[-1] += word
        else:
            joined.append(word)
    return joined


def _attributes(options: dict[str, str], mode: str) -> tuple[str, str]:
    owner, mode = f"{options.get('uid', 0)}:{options.get('gid', 0)}", options.get("mode", mode)
    if not (re.fullmatch("[0-9]+:[0-9]+", owner) and re.fullmatch("0*[0-7]{1,4}", mode)):
        raise ValueError("a mount's uid and gid are numbers, and its mode is octal")
    return owner, mode


def _download(url: str, checksum: str, is_add: bool) -> steps.Download:
    if not is_add:
        raise ValueError("COPY cannot download: use ADD")
    if not url.startswith(("http://", "https://")) or urlsplit(url).path.endswith(".git"):
        raise ValueError(
            "ADD supports only files at http and https URLs. For a repository, use RUN git clone"
        )
    if checksum and not re.fullmatch("sha256:[0-9a-f]{64}", checksum):
        raise ValueError("write --checksum as sha256: and 64 hexadecimal digits")
    return steps.Download(url, checksum.removeprefix("sha256:"))
