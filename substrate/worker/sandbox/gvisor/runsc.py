"""One container, driven through runsc's command line."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import select
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from substrate.provision.gvisor import Runsc
from substrate.system import syscalls
from substrate.worker.sandbox import SandboxError
from substrate.worker.sandbox.gvisor.addresses import OUTSIDE_LINK
from substrate.worker.sandbox.gvisor.shown_limits import create_with_limits

log = logging.getLogger(__name__)

FLAGS = ("--network=none", "--ignore-cgroups", "--overlay2=root:memory", "--net-raw")
# The command line tool does little; more threads only make it start slower.
ENVIRONMENT = {"GOMAXPROCS": "2"}
NAME = "sandbox"
COMMAND_SECONDS, TRANSFER_SECONDS = 60, 600
# The first is from 20240729, and the others from current releases.
_DELETED_FILES = ("deleted and invalidated dentries", "prepareSaveDead", "dead dentry is not saved")


class DeletedFilesError(SandboxError):
    """runsc refused a checkpoint because a process holds a deleted file."""


def parse_error(verb: str, message: str) -> SandboxError:
    """The typed error for a failure of runsc. It has no codes, so only this function reads its text."""
    summary = message.split("\ngoroutine ")[0].strip()[:1000]
    kind = DeletedFilesError if any(text in summary for text in _DELETED_FILES) else SandboxError
    return kind(f"runsc {verb} failed: {summary}")


def honours_setuid(version: str) -> bool:
    return version >= "20250820"


def flags_for(version: str) -> list[str]:
    flags = list(FLAGS)
    # An image must still restore after an upgrade of ours has changed the OCI configuration.
    if version >= "20250127":
        flags.append("--restore-spec-validation=ignore")
    elif version >= "20250106":
        flags.append("--unsafe-skip-restore-spec-validation")
    if honours_setuid(version):
        flags.append("--allow-suid")
    if version >= "20260727":
        # A shared namespace would be mounted in the state folder, which could then not be removed.
        flags.append("--gofer-network-namespace=new")
    return flags


class Container:
    """One runsc container. All its state is in `folder`, so removing that replaces `runsc delete`."""

    def __init__(self, build: Runsc, folder: Path, short_folder: Path) -> None:
        self._build, self.folder, self._short_folder = build, folder, short_folder
        self.emulates_setuid = not honours_setuid(build.version)
        self.filestore_folder: Path | None = None  # With none, writes to the root are kept in memory.
        self.ipv6_addresses: list[str] = []  # To make local at the start. The command line cannot.

    async def create(self, channel: socket.socket, errors: int) -> int:
        """Returns the sandbox's process id. The guest gets `channel` as stdin and stdout."""
        pid_file = self.folder / "pid"
        await self._run(
            "create", "--pid-file", pid_file, "--bundle", self.folder, stdio=(channel.fileno(), errors)
        )
        return int(pid_file.read_text())

    def gofer_pid(self) -> int:
        (state,) = self.folder.glob("*.state")
        return int(json.loads(state.read_bytes())["goferPid"])

    async def add_outside_addresses(self) -> None:
        """Add them by an internal call of runsc. If it refuses, only host names reach the outside."""
        try:
            problem = await self._ask("Network.CreateLinksAndRoutes", {"LoopbackLinks": [OUTSIDE_LINK]})
        except (FileNotFoundError, KeyError) as error:
            problem = repr(error)
        except OSError as error:
            raise SandboxError(f"the new sandbox does not answer: {error}") from None
        if problem:
            log.warning("address literals will not work in this sandbox: %s", problem)

    async def start(self) -> None:
        await self._run("start")

    async def restore(self, ram_dir: Path) -> None:
        await self._run("restore", "--detach", "--image-path", ram_dir, "--bundle", self.folder)

    async def pause(self) -> None:
        await self._run("pause")

    async def resume(self) -> None:
        await self._run("resume")

    async def prepare_checkpoint(self, ram_dir: Path, size: int) -> None:
        """Make ready for about `size` bytes of pages. The command line needs an empty folder."""

    async def checkpoint(self, ram_dir: Path) -> None:
        """Write the RAM image. Requires `pause`. Without --leave-running, a failure kills the sandbox."""
        await self._run("checkpoint", "--leave-running", "--compression=none", "--image-path", ram_dir)

    async def call(
        self, method: str, argument: object, files: Sequence[int] = (), deadline: float = COMMAND_SECONDS
    ) -> None:
        """Make a call on the sandbox's control socket."""
        verb = method.rpartition(".")[2].lower()
        try:
            problem = await self._ask(method, argument, files, deadline)
        except TimeoutError:
            raise SandboxError(f"runsc {verb} did not finish within {deadline} s") from None
        except OSError as error:
            raise SandboxError(f"runsc {verb} failed: {error}") from None
        if problem:
            raise parse_error(verb, problem)

    async def _ask(
        self, method: str, argument: object, files: Sequence[int] = (), deadline: float = COMMAND_SECONDS
    ) -> Any:
        """Returns the text of the call's error, if it fails."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as sock:
            sock.connect(str(self._short_folder / f"runsc-{NAME}.sock"))
            socket.send_fds(sock, [json.dumps({"method": method, "arg": argument}).encode()], files)
            received = b""
            async with asyncio.timeout(deadline):
                while data := await asyncio.get_running_loop().sock_recv(sock, 1 << 20):
                    with suppress(ValueError):  # Nothing marks the answer's end.
                        return json.loads(received := received + data)["err"]
        raise ConnectionError("the sandbox ended")

    async def _run(self, verb: str, *arguments: str | Path, stdio: tuple[int, int] | None = None) -> None:
        log_file = self.folder / f"{verb}.log"
        options: list[str | Path] = ["--root", self._short_folder, "--log", log_file, "--log-format=json"]
        options += flags_for(self._build.version)
        if self.filestore_folder:
            options.append(f"--overlay2=root:dir={self.filestore_folder}")
        channel, errors = stdio or (subprocess.DEVNULL, subprocess.DEVNULL)
        deadline = TRANSFER_SECONDS if verb in ("checkpoint", "restore") else COMMAND_SECONDS
        if verb == "create":
            options.append("--ignore-cgroups=false")  # It finds only those of `create_with_limits`.
        call = partial(_call, [self._build.path, *options, verb, *arguments, NAME], channel, errors, deadline)
        try:
            # A thread and `subprocess`, because uvloop's own way forks the whole worker.
            status = await asyncio.to_thread(
                partial(create_with_limits, self.folder, call) if verb == "create" else call
            )
        except TimeoutError:
            raise SandboxError(f"runsc {verb} did not finish within {deadline} s") from None
        if status:
            raise parse_error(verb, _last_error(log_file) or f"exit status {status}")
        log_file.unlink(missing_ok=True)


def _call(command: list[str | Path], channel: int, errors: int, deadline: float) -> int:
    with subprocess.Popen(command, stdin=channel, stdout=channel, stderr=errors, env=ENVIRONMENT) as process:
        # Popen's own time-out polls, which would add up to 50 ms.
        with open(syscalls.pidfd_open(process.pid), "rb", buffering=0) as handle:
            ending = select.poll()
            ending.register(handle, select.POLLIN)
            if not ending.poll(deadline * 1000):
                process.kill()
                raise TimeoutError
        return process.wait()


def _last_error(log_file: Path) -> str:
    with suppress(OSError, ValueError, LookupError):
        return str(json.loads(log_file.read_bytes().splitlines()[-1])["msg"])
    return ""


def find_memory_file(pid: int) -> str | None:
    """The path of gVisor's memory file. Unlike the RSS, its blocks count the heap and /dev/shm."""
    found = []
    for entry in os.scandir(f"/proc/{pid}/fd"):
        with suppress(OSError):
            if os.readlink(entry.path).startswith("/memfd:runsc-memory"):
                found.append((os.stat(entry.path).st_blocks, entry.path))
    return max(found)[1] if found else None  # A restore makes a second one, and the first may linger.
