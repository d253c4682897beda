"""Freezes and thaws a worker's residents as the run queue decides, and asks for the saves that are due."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection

from scheduler.fleet import Busy, Gone, Reason, Saved
from scheduler.policy import Policy
from substrate.protocol import messages
from substrate.protocol.messages import Streams
from substrate.worker import lifecycle
from substrate.worker.activation import Activation
from substrate.worker.guest_channel import Status
from substrate.worker.run_queue import MOMENT_SECONDS, Need, Runner, RunQueue, RunState
from substrate.worker.unsaved_work import UnsavedWork

log = logging.getLogger(__name__)

SAMPLE_SECONDS = 0.1  # While nobody waits for a slot, and for actors that were last seen idle.
REVIEW_SECONDS = 0.25
_AWAKE = (RunState.RUNNING, RunState.UNFROZEN)


def _is_in_python_call(activation: Activation) -> bool:
    return activation.runner.only_serves_calls and activation.runner.streams is Streams.CALL


class Dispatcher:
    """Connects the activations to the two policies, `RunQueue` and `UnsavedWork`."""

    def __init__(
        self,
        slots: int,
        saves_at_once: int,
        send: Callable[[messages.Message], None],
        on_change: Callable[[Activation], None],
        on_lost: Callable[[Activation], None],
    ) -> None:
        """`on_change` is called when an activation has been frozen, thawed, saved or ended."""
        self.queue = RunQueue[Activation](
            slots, Policy().freeze_after, self._admit, lambda runner: self.unsaved.is_dirty(runner.owner)
        )
        self.unsaved = UnsavedWork[Activation](Policy().checkpoint_every, saves_at_once, _is_in_python_call)
        self.send, self._on_change, self.on_lost = send, on_change, on_lost
        self._starts: dict[Activation, asyncio.Future[None]] = {}
        self._stalled: set[Activation] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._tick_at, self._review_at = math.inf, 0.0

    def follow(self, hello: messages.Hello) -> None:
        if hello.takes_reports:
            self.queue.freeze_after, self.unsaved.interval = hello.freeze_after, hello.checkpoint_every
        self._stalled.clear()

    # Commands from the leader

    async def start(self, activation: Activation, peers: Collection[str] | None) -> messages.Woken:
        """Start it once it is admitted, since a sandbox that starts has unsaved work."""
        try:
            if not self.unsaved.admit(activation, activation.size, time.monotonic()):
                self._starts[activation] = admitted = asyncio.get_running_loop().create_future()
                self._review_saves()
                await admitted
            return await activation.start(peers)
        except BaseException:
            self._forget(activation)
            self._review_saves()
            raise
        finally:
            self._starts.pop(activation, None)

    def cancel_start(self, activation: Activation) -> None:
        if admitted := self._starts.pop(activation, None):
            admitted.set_exception(Gone("it was ended while it waited to start"))

    async def save(self, activation: Activation, snapshot: str, reason: Reason) -> Saved:
        self.unsaved.begin(activation, time.monotonic())
        try:
            return await activation.save(snapshot, reason)
        except Busy:
            self.unsaved.decline(activation)
            raise
        except Exception:
            if reason is not Reason.FILES:
                self.unsaved.fail(activation, time.monotonic())
            raise
        finally:
            self._review_saves()

    def deliver(self, activation: Activation, data: bytes, streams: Streams) -> None:
        if not activation.state.is_usable:
            return
        runner, now = activation.runner, time.monotonic()
        self.queue.on_streams(runner, streams, now)
        if data:
            activation.deliver(data)
            self.queue.on_data(runner, now)
        if runner.run_state is not RunState.RUNNING or self.queue.waiting:
            self._plan(now)
            self._report_stall(activation)

    def thaw(self, activation: Activation) -> None:
        self.queue.on_data(activation.runner, now := time.monotonic())
        self._plan(now)

    # News from activations

    def on_output(self, activation: Activation) -> None:
        self.queue.on_output(activation.runner, time.monotonic())

    def on_status(self, activation: Activation, status: Status) -> None:
        self.queue.on_status(activation.runner, status.needs_timer_wakes, status.timing, time.monotonic())
        if status.working:
            self.queue.on_seen_working(activation.runner)
        if activation.runner.run_state is not RunState.UNQUEUED:
            self._schedule_tick(0.0)

    def on_step(self, activation: Activation, event: lifecycle.Event, before: lifecycle.State) -> None:
        state, runner, now = activation.state, activation.runner, time.monotonic()
        match event:
            case lifecycle.Release():
                self._forget(activation)
            case lifecycle.Start():
                self.unsaved.resize(activation, activation.size)
                runner.active_at = now
            case lifecycle.SkipSave(hold=False):
                self.unsaved.renew(activation, now)
            case lifecycle.FinishCapture(files_only=False) | lifecycle.SkipSave():
                self.unsaved.capture(activation)
                if runner.only_serves_calls and not state.held:
                    self.send(messages.Captured(activation.activation_id))
                    asyncio.get_running_loop().call_soon(activation.multiplexer.resume, now)
            case lifecycle.Proceed(committed) if not state.files_only:
                (self.unsaved.commit if committed else self.unsaved.fail)(activation, now)
        if state.lost or (state.held and not before.held):
            self.queue.hold(runner, now)
        elif runner.run_state is RunState.UNQUEUED and state.is_usable and not state.held:
            self.queue.release(runner, now)
        self._on_change(activation)
        self._review_saves()
        self._report_stall(activation)

    def _forget(self, activation: Activation) -> None:
        self.queue.hold(activation.runner, now := time.monotonic())
        self.unsaved.remove(activation, now)
        self._stalled.discard(activation)

    # Carrying out the decisions

    def _admit(self, runner: Runner[Activation]) -> bool:
        urgent = runner.need is Need.REQUEST
        admitted = self.unsaved.admit(runner.owner, runner.owner.size, time.monotonic(), urgent=urgent)
        if not admitted:
            self._schedule_tick(0.0)
        return admitted

    def _review_saves(self) -> None:
        now = time.monotonic()
        if now >= self._review_at:
            self._review_at = now + min(REVIEW_SECONDS, self.unsaved.interval / 4)
            self.unsaved.review(now)
        for activation in self.unsaved.admit_waiting(now):
            if admitted := self._starts.pop(activation, None):
                admitted.set_result(None)
            self.queue.unblock(activation.runner, now)
        self._plan(now)
        for activation in self.unsaved.saves_to_request(now):
            self.send(messages.SaveDue(activation.activation_id))

    def _plan(self, now: float) -> None:
        # Thaws go first, since a caller may be waiting.
        for runner in sorted(self.queue.plan(now), key=lambda each: each.run_state not in _AWAKE):
            if runner.run_state is not RunState.UNQUEUED and runner.owner.state.is_usable:
                try:
                    self._move(runner, now)
                except Exception:  # The others must still be moved.
                    log.exception("cannot freeze or thaw", extra={"actor": runner.owner.activation_id.actor})
        is_pressed = (
            self.queue.waiting
            or self.queue.is_crowded(now)
            or any(each.need is Need.TIMER and not each.idle for each in self.queue.running)
        )
        sample_in = MOMENT_SECONDS if is_pressed else SAMPLE_SECONDS
        self._schedule_tick(
            min(
                now + sample_in if self.queue.running or self.queue.unfrozen else math.inf,
                self._review_at if self.unsaved else math.inf,
                self.queue.next_thaw,
            )
        )

    def _move(self, runner: Runner[Activation], now: float) -> None:
        activation = runner.owner
        if (runner.run_state in _AWAKE) == activation.state.frozen:
            if activation.state.frozen:
                activation.thaw(now)
                if self.queue.needs_probe(runner, now):
                    activation.probe()
            else:
                activation.freeze(now)
                self.unsaved.resize(activation, activation.size)
            self._on_change(activation)
        self._report_stall(activation)

    def _report_stall(self, activation: Activation) -> None:
        state = activation.state
        stalled = activation.runner.streams is Streams.CALL and state.is_usable and not state.takes_frames
        if stalled != (activation in self._stalled):
            (self._stalled.add if stalled else self._stalled.discard)(activation)
            self.send(message := messages.Stalled(activation.activation_id, stalled))
            activation.multiplexer.tell(message)

    def _schedule_tick(self, at: float) -> None:
        if at < self._tick_at:
            if self._timer:
                self._timer.cancel()
            self._tick_at = at
            # The loop's timers are coarser than the clock, and a tick that came early would find nothing due.
            delay = max(at - time.monotonic(), 0.0) + 0.001
            self._timer = asyncio.get_running_loop().call_later(delay, self._tick)

    def _tick(self) -> None:
        self._timer, self._tick_at, now = None, math.inf, time.monotonic()
        if self.queue.running or self.unsaved:
            self._schedule_tick(now + 1.0)  # So that a failure below cannot end the ticks.
        for runner in (*self.queue.running, *self.queue.unfrozen):
            activation = runner.owner
            period = SAMPLE_SECONDS if runner.idle else MOMENT_SECONDS
            if activation.state.is_usable and now - max(activation.cpu.read_at, runner.since) >= 0.9 * period:
                self.queue.on_sample(runner, *activation.sample(now), now)
                if runner.run_state in _AWAKE and runner.idle and self.queue.needs_probe(runner, now):
                    activation.probe()
        self._review_saves()
