"""The `python` sandbox class: keeps a warm template process for each actor class that was used lately."""

from __future__ import annotations

import asyncio
import os
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from snapshot import Checkout
from substrate.client.pickling import INTERPRETER
from substrate.errors import Incompatible
from substrate.model.specs import WORKSPACE, memory_limit
from substrate.proto.control_pb2 import ActorSpec
from substrate.system import syscalls
from substrate.system.background import Background
from substrate.system.singleflight import SingleFlight
from substrate.worker.sandbox import Sandbox, SandboxError
from substrate.worker.sandbox.admission import Admission, image_bytes
from substrate.worker.sandbox.cgroups import CpuLimits, lower_priority
from substrate.worker.sandbox.process_tree import ProcessTree, machine_is_busy
from substrate.worker.sandbox.python.handshake import Output, handshake, socket_pair
from substrate.worker.sandbox.python.sandbox import PythonSandbox

MAX_TEMPLATES = 16
IDLE_SECONDS = 300
COMMAND = [
    sys.executable,
    "-P",
    "-c",
    "from substrate.worker.sandbox.python.guest.template import main; main()",
]
ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONUNBUFFERED": "1",
    "PYTHONHASHSEED": "0",  # So that a set of strings keeps its order from one template to the next.
    "OMP_NUM_THREADS": "1",  # A pool of threads does not survive a fork.
}
# They say where the interpreter finds its parts, and its user's packages.
INHERITED = ("PYTHONPATH", "LD_LIBRARY_PATH", "HOME")

Key = tuple[bytes, tuple[tuple[str, str], ...]]  # The code, and the variables that its imports may read.


class Template:
    """The worker's handle of a template process. Activations do not depend on it once they are forked."""

    def __init__(self, requests: socket.socket, output: Output, process: ProcessTree) -> None:
        self.used_at = time.monotonic()
        self._requests, self._output, self._process = requests, output, process

    def is_alive(self) -> bool:
        try:
            return self._requests.recv(1, socket.MSG_PEEK) != b""
        except OSError as error:
            return isinstance(error, BlockingIOError)

    async def fork(self, memory: int, descriptors: list[int]) -> None:
        self.used_at = time.monotonic()
        while True:
            try:
                socket.send_fds(self._requests, [b"%d" % memory], descriptors)
                return
            except BlockingIOError:
                await asyncio.sleep(0.01)
            except OSError as error:
                raise SandboxError(
                    f"its template has ended ({error}): {self._output.error_output()}"
                ) from None

    def retire(self) -> None:
        """Let the process end once it has served the requests that it already has."""
        self._requests.close()
        self._process.forget()


class PythonClass:
    needs = frozenset({f"python:{INTERPRETER}"})
    own_cost = 0

    def __init__(
        self, folder: Path, private: Sequence[Path], admission: Admission, cgroups: CpuLimits | None
    ) -> None:
        """Each template mounts its root on `folder`, and hides the `private` ones."""
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._private = folder, private
        self._admission, self._cgroups = admission, cgroups
        self._templates: dict[Key, Template] = {}  # The least recently used comes first.
        self._starting = SingleFlight[None]()
        self._background = Background()
        self._background.keep_running(self._retire_idle)

    async def start(self, spec: ActorSpec, checkout: Checkout) -> Sandbox:
        if spec.python.interpreter != INTERPRETER:
            raise Incompatible(
                f"its code is for {spec.python.interpreter}, and the worker runs {INTERPRETER}"
            )
        key = spec.python.code, tuple(sorted(spec.env.items()))

        async def fork(descriptors: list[int]) -> None:
            await (await self._template(key)).fork(memory_limit(spec), descriptors)

        sandbox = PythonSandbox(checkout, fork)
        await self._template(key)  # Before the permit, or all who wait for one template would hold one.
        async with self._admission.permit(image_bytes(checkout.ram_dir), machine_is_busy):
            await sandbox.run()
        return sandbox

    async def _template(self, key: Key) -> Template:
        while True:
            if template := self._templates.pop(key, None):
                if template.is_alive():
                    self._templates[key] = template
                    return template
                template.retire()
            await self._starting.join(key, lambda: self._start_template(key))

    async def _start_template(self, key: Key) -> None:
        requests, theirs = socket_pair(socket.SOCK_SEQPACKET)
        output = Output()
        try:
            try:
                await asyncio.to_thread(self._launch, key, theirs, output.writing_end)
            finally:
                theirs.close()
                os.close(output.writing_end)
            process = await handshake(requests, output, "load its class")
            await asyncio.to_thread(lower_priority, [process.root], self._cgroups)
            self._templates[key] = Template(requests, output, process)
        except BaseException:
            requests.close()
            raise
        if len(self._templates) > MAX_TEMPLATES:
            self._templates.pop(next(iter(self._templates))).retire()

    def _launch(self, key: Key, requests: socket.socket, output: int) -> None:
        """Start a template as a new program, not as a fork: this process holds the cluster's keys."""
        code, variables = key
        inherited = {name: os.environ[name] for name in INHERITED if name in os.environ}
        environment = {"HOME": WORKSPACE} | dict(variables)
        with open(syscalls.memfd_create("setup"), "w+b") as setup:
            pickle.dump((str(self._folder), list(map(str, self._private)), environment, code), setup)
            setup.seek(0)
            subprocess.run(
                [*COMMAND, str(setup.fileno())],
                stdin=requests.fileno(),
                stdout=output,
                stderr=output,
                pass_fds=[setup.fileno()],
                env=ENVIRONMENT | inherited,
            )

    async def _retire_idle(self) -> None:
        while True:
            await asyncio.sleep(IDLE_SECONDS / 4)
            for key, template in list(self._templates.items()):
                if time.monotonic() - template.used_at > IDLE_SECONDS:
                    self._templates.pop(key).retire()
