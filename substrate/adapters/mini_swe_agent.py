"""An environment for mini-swe-agent: `environment_class: substrate.adapters.mini_swe_agent.Environment`.

As a program this is `mini-extra`, with that class in Docker's place: only that one is told each task's image.
"""

from __future__ import annotations

import os
import weakref
from contextlib import ExitStack, suppress
from typing import Any

import msgspec
from minisweagent.exceptions import Submitted

import substrate
from substrate.adapters.merged_output import merging_stderr
from substrate.model.names import DEFAULT_ATESPACE

CLASS_PATH = "substrate.adapters.mini_swe_agent.Environment"
SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_UNAME = {"system": "-s", "node": "-n", "release": "-r", "version": "-v", "machine": "-m"}


class Config(msgspec.Struct, forbid_unknown_fields=True):
    """The settings of mini-swe-agent's Docker environment that apply here, and then ours."""

    image: str | None = None
    cwd: str = ""
    env: dict[str, str | int | float] = {}
    forward_env: list[str] = []
    timeout: float = 30
    interpreter: list[str] = msgspec.field(default_factory=lambda: ["bash", "-lc"])
    container_timeout: str | float = "2h"

    template: str | None = None
    user: str | None = None
    memory: str | int | None = None
    cpu: str | float | None = None
    egress: list[str] | None = None
    labels: dict[str, str] = {}
    atespace: str = DEFAULT_ATESPACE


class Environment:
    """One sandbox, `box`, on the cluster that `substrate.connect()` finds. It is deleted with this object."""

    def __init__(self, **settings: Any) -> None:
        try:
            config = self.config = msgspec.convert(settings, Config)
        except msgspec.ValidationError as error:
            raise substrate.InvalidArgument(f"the environment's settings are not valid: {error}") from None
        with ExitStack() as stack:
            client = stack.enter_context(substrate.connect(atespace=config.atespace))
            names = ("image", "template", "user", "memory", "cpu", "egress", "labels")
            options = {name: getattr(config, name) for name in names}
            self.box = stack.enter_context(client.create(ttl=config.container_timeout, **options))
            if config.cwd:
                self.box.make_folder(config.cwd)
            script = "; ".join(f"uname {flag}" for flag in _UNAME.values())
            lines = self.box.exec(["sh", "-c", script]).stdout.decode(errors="replace").splitlines()
            self._uname = dict.fromkeys(_UNAME, "") | dict(zip(_UNAME, lines, strict=False))
            self.cleanup = weakref.finalize(self, _close, stack.pop_all())

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        """Run a command. A fault of the platform is raised, so that it never passes for the agent's own."""
        config, seconds = self.config, timeout or self.config.timeout
        env = {name: os.environ[name] for name in config.forward_env if name in os.environ}
        env |= {name: str(value) for name, value in config.env.items()}
        command = merging_stderr([*config.interpreter, action.get("command", "")])
        try:
            result = self.box.exec(command, cwd=cwd or config.cwd, env=env, timeout=seconds)
        except substrate.InvalidArgument as error:
            return _failure("", type(error).__name__, str(error))
        output = (result.stdout + result.stderr).decode(errors="replace")
        if result.timed_out:
            return _failure(output, "TimeoutExpired", f"the command timed out after {seconds:g} seconds")
        if result.truncated:
            return _failure(output, "OutputTooLong", "the command's output is too long, and was cut short")
        first, _, rest = output.lstrip().partition("\n")
        if result.exit_code == 0 and first.strip() == SUBMIT:
            extra = {"exit_status": "Submitted", "submission": rest}
            raise Submitted({"role": "exit", "content": rest, "extra": extra})
        return {"output": output, "returncode": result.exit_code, "exception_info": ""}

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        return msgspec.structs.asdict(self.config) | self._uname | more

    def serialize(self) -> dict[str, Any]:
        config = {"environment": msgspec.to_builtins(self.config), "environment_type": CLASS_PATH}
        return {"info": {"config": config}}


def _failure(output: str, kind: str, message: str) -> dict[str, Any]:
    extra = {"exception_type": kind, "exception": message}
    return {"output": output, "returncode": -1, "exception_info": message, "extra": extra}


def _close(stack: ExitStack) -> None:
    with suppress(substrate.Unavailable):  # Its time to live removes it.
        stack.close()


if __name__ == "__main__":
    from minisweagent import environments
    from minisweagent.run.utilities.mini_extra import main

    environments._ENVIRONMENT_MAPPING["docker"] = CLASS_PATH
    main()
