"""Tells the leader what a worker's residents use, and how much memory the worker may fill."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from scheduler.fleet import Report, Usage
from substrate.protocol import messages
from substrate.worker.activation import Activation
from substrate.worker.dispatcher import Dispatcher
from substrate.worker.node_memory import node_memory

REPORT_SECONDS = 0.25


@dataclass
class LoadReporter:
    _activations: Collection[Activation]  # A live view.
    _dispatcher: Dispatcher
    _send: Callable[[messages.Message], None]
    _budget: int
    _workers_on_node: int
    _changing: set[Activation] = field(default_factory=set)
    _last: Report | None = None

    def on_change(self, activation: Activation) -> None:
        (self._changing.add if activation.state.has_sandbox else self._changing.discard)(activation)

    def start_afresh(self) -> None:
        """Report on every resident, for a new leader."""
        self._last = None
        for activation in self._activations:
            self.on_change(activation)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            if (report := self._report(time.monotonic())) != self._last:
                self._last = report
                self._send(messages.Load(report))

    def _report(self, now: float) -> Report:
        usage = [_usage(activation, now) for activation in self._changing]
        self._changing = {each for each in self._changing if not (each.state.frozen and each.cpu.is_at_rest)}
        used = sum(each.limits.footprint for each in self._activations if each.state.has_sandbox)
        memory = node_memory().share(self._budget, used, self._workers_on_node)
        queue, unsaved = self._dispatcher.queue, self._dispatcher.unsaved
        return Report(memory, unsaved.oldest(now), queue.waiting, unsaved.waiting, usage)


def _usage(activation: Activation, now: float) -> Usage:
    cpu, state = activation.cpu, activation.state
    memory = activation.limits.footprint
    return Usage(activation.activation_id, memory, cpu.total, cpu.rate(now), state.frozen, state.clean)
