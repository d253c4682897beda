"""Checks one sandbox against its limits on memory and processes."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from substrate.errors import SuspendFailed
from substrate.model.limits import Limit
from substrate.model.specs import memory_limit, memory_request
from substrate.proto.control_pb2 import ActorSpec
from substrate.worker.memory_limit import MemoryLimit, Verdict
from substrate.worker.node_memory import MemoryUse
from substrate.worker.sandbox import Sandbox, SandboxError

REPORT_MEMORY_CHANGE = 16 << 20
# gVisor's own limit holds for each user, and not in a user namespace. It needs two for a process that execs.
MAX_HOST_PROCESSES, COUNT_SECONDS = 2100, 2


class LimitChecks:
    def __init__(
        self,
        spec: ActorSpec,
        sandbox: Sandbox,
        kill_processes: Callable[[str], None],
        kill: Callable[[str], None],
        report_memory: Callable[[int], None],
    ) -> None:
        self._spec, self._sandbox, self._kill_processes = spec, sandbox, kill_processes
        self._kill, self._report_memory = kill, report_memory
        self._limit = MemoryLimit(memory_limit(spec), job=spec.job)
        self._counted_at = time.monotonic()
        self.memory = self._reported = sandbox.memory()  # A figure over the limit is never recorded.
        self._overhead = sandbox.overhead()
        self.checked_cpu = 0.0  # Its CPU time when its disk was last checked.
        self.killed_for = ""  # Set by `kill_if_far_over_memory`.

    @property
    def footprint(self) -> int:
        """What it takes of its worker's memory."""
        return self.memory + self._overhead

    @property
    def memory_use(self) -> MemoryUse:
        return MemoryUse(self.footprint, memory_request(self._spec) + self._overhead)

    def check_memory(self, *, saving: bool) -> None:
        memory = self._sandbox.memory()
        match self._limit.judge(memory, time.monotonic(), saving=saving):
            case Verdict.WITHIN:
                self._record_memory(memory)
            case Verdict.KILL_PROCESSES:
                self._kill_processes(self._limit.explain(memory))
            case Verdict.KILL_SANDBOX:
                self._kill(self._limit.explain(memory))

    def check_captured_memory(self) -> None:
        """Fail the save, or kill the sandbox, if its RAM image is over the limit and so could never run."""
        memory, self._overhead = self._sandbox.memory(), self._sandbox.overhead()
        if self._limit.judge(memory, time.monotonic(), saving=True) is Verdict.WITHIN:
            self._record_memory(memory)
        elif self._spec.job:  # Once it resumes, it is ended in the way that keeps its files.
            raise SuspendFailed(self._limit.explain(memory))
        else:
            self._kill(self._limit.explain(memory))

    def kill_if_far_over_memory(self) -> None:
        """Any thread may call this. The event loop learns of the kill when the channel closes."""
        with suppress(SandboxError):
            if self._limit.is_beyond_all_allowances(memory := self._sandbox.memory()):
                self.killed_for = self._limit.explain(memory)
                self._sandbox.kill()

    def is_process_check_due(self) -> bool:
        """Whether to call `check_processes` now. If so, it is not due again for a while."""
        if due := (now := time.monotonic()) >= self._counted_at + COUNT_SECONDS:
            self._counted_at = now
        return due

    async def check_processes(self) -> None:
        if await asyncio.to_thread(self._sandbox.process_count) > MAX_HOST_PROCESSES:
            self._kill(Limit.PROCESSES.reason(f"it has over {MAX_HOST_PROCESSES} processes"))

    def _record_memory(self, memory: int) -> None:
        self.memory = memory
        if abs(memory - self._reported) > REPORT_MEMORY_CHANGE:
            self._reported = memory
            self._report_memory(self.footprint)
