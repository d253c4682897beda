"""What a fault has to work with, and what it tells the checks."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import psutil

from bench.chaos.edits import Edits
from bench.chaos.history import Violation
from bench.chaos.rig import BaseRig
from bench.chaos.subject import PATIENCE_SECONDS, Subject
from substrate.proto.control_pb2 import Worker

AnyRig = TypeVar("AnyRig", bound=BaseRig)


@dataclass
class Scene(Generic[AnyRig]):
    rig: AnyRig
    worker: Worker  # The one that the operation concerns.
    subjects: list[Subject]
    operation: Future[Any]
    edits: Edits
    number: int
    struck_at: float = field(default_factory=time.monotonic)
    meanwhile: list[Future[None]] = field(default_factory=list)  # Edits and visits, begun after the strike.
    # The fault fills these in.
    victims: set[psutil.Process] = field(default_factory=set)  # Only their connections may be reset.
    stops_redis: bool = False  # So a new model call may be refused, for want of its Secret.
    loses_writes: bool = False

    def hits_every_process(self) -> None:
        self.victims.update(self.rig.processes())

    def lasts(self, seconds: float) -> None:
        """Until the operation has ended, or for this long."""
        wait([self.operation], seconds)

    def lasts_past_edits(self) -> None:
        """Until they have returned, which takes a while if a process is out of reach, and been tried."""
        if not self.edits.have_returned.wait(PATIENCE_SECONDS):
            raise Violation("a revocation or an edit of rules did not return")
        time.sleep(1)


@dataclass(frozen=True)
class Fault:
    """It strikes on entry, and on exit lasts as long as it should and then heals."""

    strike: Callable[[Scene[Any]], AbstractContextManager[None]]
    weight: int  # Its share of a run. Those that take long to recover from are rarer.
    lossless: bool  # Even unsaved work must survive it.
    needs: tuple[str, ...] = ()  # Of the run: "embedded" or "joined", "sentinel" or "own-redis", "gvisor".
    operations: tuple[str, ...] = ()  # If it cannot meet them all.


@contextmanager
def stalled(process: psutil.Process) -> Iterator[None]:
    process.suspend()
    try:
        yield
    finally:
        process.resume()
