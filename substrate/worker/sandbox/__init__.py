"""Sandbox classes, and the one interface through which a worker drives them.

To add a class:
1. Make a package beside `gvisor` and `python` that implements `SandboxClass` and `Sandbox`, below. Its guest
   speaks the protocol of `substrate.guest.frames` on `Sandbox.channel`.
2. Add it to the worker's `classes` in `substrate/worker/__main__.py`.
3. Add its name to `SANDBOX_CLASSES` in `substrate/model/specs.py`.
"""

from __future__ import annotations

import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from substrate.errors import SandboxError as SandboxError

if TYPE_CHECKING:  # A Python actor's template imports this package, and must stay small.
    from snapshot import Checkout
    from substrate.proto.control_pb2 import ActorSpec


class Unsaveable(SandboxError):
    """Something that the actor holds keeps its RAM from being saved. It can run on."""


class RetryableSaveError(Unsaveable):
    """The RAM image would not restore, and a later one may."""


class HoldsDeletedFiles(Unsaveable):
    """A save failed over deleted open files. Have the guest run the command `remedy`, then `save_again`."""

    def __init__(self, remedy: list[str], save_again: Callable[[Path], Awaitable[None]]) -> None:
        super().__init__(
            "a process holds a file in a kept folder (such as /workspace) that was deleted or replaced"
        )
        self.remedy, self.save_again = remedy, save_again


class Sandbox(Protocol):
    """The processes of one activation of an actor."""

    channel: socket.socket  # To the guest. Its end means that the sandbox has ended.

    async def prepare_save(self, ram_dir: Path) -> None:
        """Do what will shorten the pause of a `save` to the same folder. It runs on meanwhile."""

    async def save(self, ram_dir: Path) -> None:
        """Stop every process and write the RAM image. Requires a permit. After an error, `proceed` works."""

    async def proceed(self) -> None:
        """Run on after a `save`."""

    def freeze(self) -> None:
        """Take away its CPU until `thaw`. It stays in memory."""

    def thaw(self) -> None: ...

    async def quiesce_files(self) -> None:
        """Finish the changes that the worker is making to its kept folders, and start none until `thaw`."""

    def cpu_seconds(self) -> float:
        """The CPU time of its processes."""

    def runnable(self) -> set[int]:
        """Its processes that are running, or waiting for a core."""

    def has_active_thread(self) -> bool:
        """Whether any thread of its first process wants a core or the disk. Slower than `runnable`."""

    def watch_progress(self) -> Callable[[], bool]:
        """Gives a function that says whether the sandbox has worked since it was last called."""

    def memory(self) -> int:
        """The bytes that count against the actor's limit."""

    def overhead(self) -> int:
        """The bytes that it takes of the node's memory, beside `memory`."""

    def process_count(self) -> int:
        """How many host processes it has. Runs in a thread, even after `destroy`."""

    def deleted_bytes(self) -> int:
        """The disk space of files that are deleted and still open. Runs in a thread, even after `destroy`."""

    def root_bytes(self) -> int:
        """The disk space of its writes outside kept folders, which go into its RAM image. Thread-safe."""

    def error_output(self) -> str:
        """The end of its error output, which may say why it ended."""

    def kill(self) -> None:
        """Kill it at once, whatever is under way. `destroy` must still follow."""

    async def destroy(self) -> None:
        """End it and free its resources. Once this returns, nothing touches the checkout."""


class SandboxClass(Protocol):
    """One way to isolate and save actors. A worker has one instance of each."""

    needs: frozenset[str]  # What a worker must offer to restore this one's RAM images.
    own_cost: int  # What saving an empty sandbox costs, as a size of memory that takes as long.

    async def start(self, spec: ActorSpec, checkout: Checkout) -> Sandbox:
        """Restore the checkout's RAM image if it has one, else boot a new guest on its files."""
