"""Freezes, saves and restores a sandbox that holds TCP connections, to show that a gVisor build works here.

It is a program, run in namespaces of its own so that its mounts and sandboxes end with it. The arguments are
runsc, the default image's tree and an empty folder. A failure's cause goes to stderr.
"""

from __future__ import annotations

import asyncio
import json
import os
import secrets
import shutil
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from substrate.provision.gvisor import Runsc, identify
from substrate.worker.sandbox import SandboxError, mounts
from substrate.worker.sandbox.gvisor.control_socket import container_for
from substrate.worker.sandbox.gvisor.freezer import Freezer
from substrate.worker.sandbox.gvisor.layout import PYTHON, Layout
from substrate.worker.sandbox.gvisor.pages_file import LEAST_PREALLOCATED
from substrate.worker.sandbox.gvisor.runsc import Container
from substrate.worker.sandbox.process_tree import ProcessTree

ANSWER_SECONDS = 30
FREEZES, FREEZE_SECONDS = 10, 0.005
# It answers each word with all that it has heard, passed through each connection. The sandbox has no network:
# the second address is local to it, as are those on which the guest takes connections to the outside.
PROGRAM = """
import os, socket
os.set_blocking(0, True)  # gVisor sometimes hands it over as non-blocking.
try:
    pairs, heard = [], b""
    for address in ("127.0.0.1", "198.51.100.1"):
        listener = socket.create_server((address, 0))
        pairs.append((socket.create_connection(listener.getsockname()), listener.accept()[0]))
    while word := os.read(0, 100):
        heard += word
        for near, far in pairs:
            for sender, receiver in ((near, far), (far, near)):
                sender.sendall(heard)
                if (got := receiver.recv(100)) != heard:
                    raise ConnectionError(f"it gave {got} on {near.getsockname()[0]}")
        os.write(1, heard)
except OSError as error:
    os.write(1, f"a held connection broke: {error}".encode())
"""


async def self_test(build: Runsc, runtime: Path, folder: Path) -> None:
    mounts.mount_shared_tmpfs(folder)
    for name in ("root", "ram", "tools/runtime"):
        (folder / name).mkdir(parents=True)
    mounts.bind(runtime, folder / "tools/runtime")
    word = secrets.token_hex(4).encode()
    async with _sandbox(build, folder, "first") as (container, channel, processes):
        await container.start()
        _expect(channel, word, word, "after the start")
        freezer = Freezer(processes)
        for _ in range(FREEZES):
            freezer.freeze()
            await asyncio.sleep(FREEZE_SECONDS)
            freezer.thaw()
            await asyncio.sleep(FREEZE_SECONDS)
        await container.prepare_checkpoint(folder / "ram", LEAST_PREALLOCATED)  # More than it will write.
        await container.pause()
        await container.checkpoint(folder / "ram")
        await container.resume()
        _expect(channel, b"-on", word + b"-on", "after a freeze and a save")
    async with _sandbox(build, folder, "second") as (container, channel, _):
        await container.restore(folder / "ram")
        _expect(channel, b"-back", word + b"-back", "after a restore")


@asynccontextmanager
async def _sandbox(
    build: Runsc, folder: Path, name: str
) -> AsyncIterator[tuple[Container, socket.socket, ProcessTree]]:
    (slot := folder / name).mkdir()
    configuration = Layout("", "", ()).configuration(slot, folder / "root", folder / "tools")
    configuration["process"]["args"] = [*PYTHON, "-c", PROGRAM]
    (slot / "config.json").write_text(json.dumps(configuration))
    container = container_for(build, slot, Path(f"/proc/{os.getpid()}/fd/{os.open(slot, os.O_PATH)}"))
    channel, guests_end = socket.socketpair()
    channel.settimeout(ANSWER_SECONDS)
    with guests_end:
        processes = ProcessTree(await container.create(guests_end, sys.stderr.fileno()))
    await container.add_outside_addresses()
    yield container, channel, processes
    await processes.kill()
    shutil.rmtree(slot)


def _expect(channel: socket.socket, word: bytes, expected: bytes, when: str) -> None:
    try:
        channel.sendall(word)
        answer = channel.recv(1000)
    except OSError as error:
        raise SandboxError(f"{when}, the sandbox does not answer: {error}") from None
    if answer != expected:
        raise SandboxError(f"{when}, the sandbox {f'answers {answer!r}' if answer else 'ended'}")


if __name__ == "__main__":
    program, runtime, folder = map(Path, sys.argv[1:])
    os.umask(0o022)
    try:
        asyncio.run(self_test(identify(program), runtime, folder))
    except (SandboxError, OSError) as error:
        sys.exit(str(error))
