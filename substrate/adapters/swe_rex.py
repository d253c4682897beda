"""A deployment for SWE-ReX. Its runtime is our own shells and file calls, so an image needs only bash.

Both use the blocking client in threads, because SWE-agent runs each call on a new event loop.
"""

from __future__ import annotations

import asyncio
import logging
import secrets
import shlex
from contextlib import ExitStack
from typing import Any

from swerex import exceptions
from swerex.deployment.abstract import AbstractDeployment
from swerex.deployment.hooks.abstract import CombinedDeploymentHook, DeploymentHook
from swerex.runtime import abstract as rex

import substrate
from substrate.adapters.merged_output import merging_stderr

STARTUP_SECONDS = 60  # SWE-ReX's default of 1 s is too short for a script that activates conda.
# Many a .bashrc does nothing without a prompt.
_BASHRC = "PS1=x; [ ! -f ~/.bashrc ] || . ~/.bashrc"


class Deployment(AbstractDeployment):
    """One sandbox, `box`, made by `client.create(**options)`. By default it is on `substrate.connect()`."""

    def __init__(
        self, client: substrate.Client | None = None, *, logger: logging.Logger | None = None, **options: Any
    ) -> None:
        self.logger = logger or logging.getLogger(__name__)
        self._client = client
        self._options: dict[str, Any] = {"ttl": "24h", **options}
        self._hooks = CombinedDeploymentHook()
        self._runtime: Runtime | None = None
        self._opened = ExitStack()

    @property
    def runtime(self) -> Runtime:
        if self._runtime is None:
            raise exceptions.DeploymentNotStartedError
        return self._runtime

    @property
    def box(self) -> substrate.Actor:
        return self.runtime.box

    def add_hook(self, hook: DeploymentHook) -> None:
        self._hooks.add_hook(hook)

    async def is_alive(self, *, timeout: float | None = None) -> rex.IsAliveResponse:
        return await self.runtime.is_alive(timeout=timeout)

    async def start(self) -> None:
        if self._runtime is None:
            self._hooks.on_custom_step("Starting a sandbox")
            await asyncio.to_thread(self._start)

    async def stop(self) -> None:
        if self._runtime:
            self._runtime = None
            await asyncio.to_thread(self._opened.close)

    def __del__(self) -> None:
        self._opened.close()  # The base class needs an event loop for this, and seldom has one.

    def _start(self) -> None:
        with ExitStack() as stack:
            client = self._client or stack.enter_context(substrate.connect())
            box = stack.enter_context(client.create(**self._options))
            box.resume()
            self._runtime, self._opened = Runtime(box, self.logger), stack.pop_all()


class Runtime(rex.AbstractRuntime):
    def __init__(self, box: substrate.Actor, logger: logging.Logger) -> None:
        self.box, self.logger = box, logger
        self._sessions: dict[str, substrate.Shell] = {}

    async def is_alive(self, *, timeout: float | None = None) -> rex.IsAliveResponse:
        try:
            await asyncio.wait_for(asyncio.to_thread(self.box.info), timeout)
        except (substrate.Error, TimeoutError) as error:
            return rex.IsAliveResponse(is_alive=False, message=str(error) or "the cluster did not answer")
        return rex.IsAliveResponse(is_alive=True)

    async def create_session(self, request: rex.CreateBashSessionRequest) -> rex.CreateBashSessionResponse:
        if request.session in self._sessions:
            raise exceptions.SessionExistsError(f"session {request.session!r} already exists")
        self._sessions[request.session] = self.box.shell(f"rex-{secrets.token_hex(6)}")
        script = "\n".join([_BASHRC, *(f". {_with_home(path)}" for path in request.startup_source)])
        output, _ = await self._run(request.session, script, max(request.startup_timeout, STARTUP_SECONDS))
        return rex.CreateBashSessionResponse(output=output)

    async def run_in_session(self, action: rex.BashAction | rex.BashInterruptAction) -> rex.BashObservation:
        self._shell(action.session)
        if isinstance(action, rex.BashInterruptAction):  # A command that timed out has been killed already.
            return rex.BashObservation(exit_code=0)
        if action.is_interactive_command or action.is_interactive_quit or action.expect:
            raise exceptions.SwerexException("interactive commands and `expect` are not supported here")
        await self._check_syntax(action.command)
        output, code = await self._run(action.session, action.command, action.timeout)
        if action.check == "raise" and code:
            raise _failure(action, code, output)
        return rex.BashObservation(output=output, exit_code=None if action.check == "ignore" else code)

    async def close_session(self, request: rex.CloseBashSessionRequest) -> rex.CloseBashSessionResponse:
        shell = self._shell(request.session)
        del self._sessions[request.session]
        await asyncio.to_thread(shell.close)
        return rex.CloseBashSessionResponse()

    async def execute(self, command: rex.Command) -> rex.CommandResponse:
        words = [command.command] if isinstance(command.command, str) else command.command
        words = ["sh", "-c", *words] if command.shell else words
        words = merging_stderr(words) if command.merge_output_streams else words
        result = await asyncio.to_thread(
            self.box.exec, words, cwd=command.cwd, env=command.env, timeout=command.timeout
        )
        _require_whole(result, command.command, command.timeout)
        stdout, stderr = _text(result.stdout), _text(result.stderr)
        if command.check and result.exit_code:
            raise _failure(command, result.exit_code, stdout + stderr)
        return rex.CommandResponse(stdout=stdout, stderr=stderr, exit_code=result.exit_code)

    async def read_file(self, request: rex.ReadFileRequest) -> rex.ReadFileResponse:
        try:
            data = await asyncio.to_thread(self.box.read_file, request.path)
        except substrate.Missing as error:
            raise FileNotFoundError(str(error)) from None
        except substrate.IsAFolder as error:
            raise IsADirectoryError(str(error)) from None
        text = data.decode(request.encoding or "utf-8", request.errors or "strict")
        return rex.ReadFileResponse(content=text.replace("\r\n", "\n").replace("\r", "\n"))  # As `open` does.

    async def write_file(self, request: rex.WriteFileRequest) -> rex.WriteFileResponse:
        await asyncio.to_thread(self.box.write_file, request.path, request.content)
        return rex.WriteFileResponse()

    async def upload(self, request: rex.UploadRequest) -> rex.UploadResponse:
        await asyncio.to_thread(self.box.upload, request.source_path, request.target_path)
        return rex.UploadResponse()

    async def close(self) -> rex.CloseResponse:
        for name in list(self._sessions):
            await self.close_session(rex.CloseBashSessionRequest(session=name))
        return rex.CloseResponse()

    def _shell(self, session: str) -> substrate.Shell:
        if session not in self._sessions:
            raise exceptions.SessionDoesNotExistError(f"session {session!r} does not exist, or has exited")
        return self._sessions[session]

    async def _run(self, session: str, command: str, timeout: float | None) -> tuple[str, int]:
        result = await asyncio.to_thread(self._shell(session).run, f"exec 2>&1\n{command}", timeout)
        if result.shell_exited:  # The next command would get a new shell, without this one's state.
            self._sessions.pop(session, None)
        _require_whole(result, command, timeout)
        return _text(result.stdout + result.stderr), result.exit_code

    async def _check_syntax(self, command: str) -> None:
        result = await asyncio.to_thread(self.box.exec, ["bash", "-n"], stdin=command)
        if result.exit_code:
            details = {"bash_stdout": _text(result.stdout), "bash_stderr": _text(result.stderr)}
            message = f"bash cannot read {command!r}: {details['bash_stderr']}"
            raise exceptions.BashIncorrectSyntaxError(message, extra_info=details)


def _require_whole(result: substrate.ExecResult, command: object, timeout: float | None) -> None:
    if result.timed_out:
        raise exceptions.CommandTimeoutError(f"{command!r} did not end within {timeout} seconds")
    if result.truncated:
        raise exceptions.SwerexException(f"the output of {command!r} is too long: send it to a file")


def _failure(asked: rex.BashAction | rex.Command, code: int, output: str) -> Exception:
    prefix = f"{asked.error_msg}: " if asked.error_msg else ""
    error: Exception = exceptions.NonZeroExitCodeError(
        f"{prefix}{asked.command!r} exited with code {code}, and printed:\n{output}"
    )
    return error


def _with_home(path: str) -> str:
    return f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
