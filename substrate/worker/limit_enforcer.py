"""Polls a worker's activations, and kills those that break a limit or exhaust the node's memory."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import nullcontext

from snapshot import Snapshots
from substrate.model.limits import Limit
from substrate.model.units import format_size
from substrate.system.background import Background
from substrate.worker.activation import Activation
from substrate.worker.lifecycle import Phase
from substrate.worker.limit_checks import REPORT_MEMORY_CHANGE
from substrate.worker.node_disk import RESERVE_BYTES, make_room
from substrate.worker.node_memory import choose_victim, node_memory

log = logging.getLogger(__name__)

POLL_SECONDS, LATE_SECONDS = 0.05, 0.5
WORK_SECONDS = 0.03  # With less CPU, a sandbox cannot have made many files or processes.
FREEING_SECONDS = 1  # The kernel takes a while to give back an ended sandbox's memory.


class LimitEnforcer:
    """`activations` is a live view. Only those that have run since the last poll are polled."""

    def __init__(self, activations: Collection[Activation], snapshots: Snapshots, memory_budget: int) -> None:
        self._activations, self._snapshots, self._memory_budget = activations, snapshots, memory_budget
        self._polled: set[Activation] = set()
        self._awake = asyncio.Event()
        self._background = Background()
        self._memory_freed_at = self._node_checked_at = 0.0
        self._grown = 0  # Since the node's memory was last checked.
        self._checked_at = time.monotonic()

    def on_change(self, activation: Activation) -> None:
        self._polled.add(activation)
        self._awake.set()

    async def run(self) -> None:
        while True:
            await self._awake.wait()
            self._checked_at = time.monotonic()
            await asyncio.sleep(POLL_SECONDS)
            polled = self._polled
            self._polled = {each for each in polled if each.state.has_sandbox and not each.state.frozen}
            if not self._polled:
                self._awake.clear()
            for activation in polled:
                if activation.state.has_sandbox and not activation.state.paused:
                    try:
                        self._check(activation)
                    except Exception:  # The others must still be checked.
                        log.exception(
                            "a check of limits failed", extra={"actor": activation.activation_id.actor}
                        )
            self._protect_node_memory()

    def enforce_if_late(self) -> None:
        """Check memory from another thread if the event loop is blocked, as a busy disk can make it."""
        if self._awake.is_set() and time.monotonic() - self._checked_at > LATE_SECONDS:
            for activation in list(self._activations):
                if activation.state.has_sandbox and not activation.state.frozen:
                    activation.limits.kill_if_far_over_memory()

    def _check(self, activation: Activation) -> None:
        limits, memory = activation.limits, activation.limits.memory
        limits.check_memory(saving=activation.state.phase is Phase.CAPTURING)
        self._grown += max(limits.memory - memory, 0)
        has_worked = activation.cpu.total - limits.checked_cpu >= WORK_SECONDS
        if has_worked and limits.is_process_check_due():
            self._background.start(limits.check_processes())
        if activation.disk.is_due(has_worked=has_worked):
            limits.checked_cpu = activation.cpu.total
            self._background.start(self._check_disk(activation))

    async def _check_disk(self, activation: Activation) -> None:
        await make_room(self._snapshots, RESERVE_BYTES)
        if reason := await activation.disk.check():
            # A save that has it paused fails by itself, and leaves it running.
            async with activation.lock if activation.state.held else nullcontext():
                activation.lose(reason)

    def _protect_node_memory(self) -> None:
        """Kill an actor if the node is short of memory, before the kernel kills a worker or Redis."""
        now = time.monotonic()
        is_due = self._grown >= REPORT_MEMORY_CHANGE or now >= self._node_checked_at + LATE_SECONDS
        if not is_due or now < self._memory_freed_at:
            return
        self._grown, self._node_checked_at = 0, now
        if not (node := node_memory()).is_short:
            return
        uses = {each: each.limits.memory_use for each in self._activations if each.state.is_usable}
        if activation := choose_victim(uses, self._memory_budget):
            self._memory_freed_at = time.monotonic() + FREEING_SECONDS
            activation.kill(
                Limit.NODE_MEMORY.reason(
                    f"it used {format_size(activation.limits.memory)}, which is more than it asked for, "
                    f"and the node had only {format_size(max(node.available, 0))} left"
                )
            )
