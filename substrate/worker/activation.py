"""One period of an actor on this worker: feeds events to the lifecycle table and carries out its effects."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack, suppress
from typing import Protocol

import msgspec
from msgspec.structs import replace

from scheduler.fleet import Busy, Gone, Launch, Reason, Resident, Saved, Started
from snapshot import Snapshots, TooLarge
from substrate.errors import SuspendFailed
from substrate.guest import frames
from substrate.model.actor_status import EXIT_CODE, KILLED_FOR
from substrate.model.limits import Limit
from substrate.model.specs import PYTHON
from substrate.proto.control_pb2 import ActorSpec
from substrate.protocol import messages
from substrate.system.background import Background
from substrate.worker import lifecycle
from substrate.worker.capture import Capture
from substrate.worker.compatibility import SnapshotMeta
from substrate.worker.cpu_meter import CpuMeter
from substrate.worker.disk import DiskWatch
from substrate.worker.guest_channel import GuestChannel, Status
from substrate.worker.lifecycle import Effect
from substrate.worker.limit_checks import LimitChecks
from substrate.worker.multiplexer import Multiplexer, Peer, StoredStreams
from substrate.worker.permits import Permits
from substrate.worker.run_queue import Need, Runner
from substrate.worker.sandbox import SandboxClass, SandboxError
from substrate.worker.sandbox.log_files import LogFiles
from substrate.worker.starter import Starter

# Of a core: enough to keep a slot, and to refuse an eviction. An idle gVisor sandbox uses about 3%.
WORKING_SHARE, BUSY_SHARE = 0.15, 0.25
SAMPLE_SECONDS = 0.012
_resumes = Background()


class Listener(Protocol):
    """What an activation tells its worker."""

    def send(self, message: messages.Message, /) -> None: ...

    def on_step(self, activation: Activation, event: lifecycle.Event, before: lifecycle.State) -> None:
        """Called when the activation's phase has changed, or it has been lost."""

    def deliver(self, activation: Activation, data: bytes, streams: messages.Streams) -> None: ...

    def thaw(self, activation: Activation) -> None:
        """It has something to do, though no frames have come for it."""

    def on_output(self, activation: Activation) -> None: ...

    def on_status(self, activation: Activation, status: Status) -> None: ...

    def on_lost(self, activation: Activation, /) -> None: ...


class Stopwatch:
    def __init__(self) -> None:
        self.steps: dict[str, float] = {}
        self._last = time.monotonic()

    def lap(self, step: str) -> None:
        began, self._last = self._last, time.monotonic()
        self.steps[step] = self._last - began


class Activation:
    """An actor's sandbox, files and channel. Its coroutines run one at a time: callers take `lock`."""

    def __init__(
        self,
        launch: Launch,
        spec: ActorSpec,
        sandbox_class: SandboxClass,
        starter: Starter,
        snapshots: Snapshots,
        permits: Permits,
        listener: Listener,
        serving: Callable[[str], Peer | None],
    ) -> None:
        self.activation_id = launch.activation_id
        self.lock = asyncio.Lock()
        self.state = lifecycle.State()
        self.runner = Runner(
            self,
            launch.atespace,
            spec.priority,
            weight=spec.cpu_request or spec.cpu or 1.0,
            only_serves_calls=spec.sandbox_class == PYTHON,
        )
        self.multiplexer = Multiplexer(
            launch.activation_id,
            launch.incarnation,
            serving,
            lambda data, streams: listener.deliver(self, data, streams),
            lambda: self.state.frozen,
        )
        self._saved_streams: StoredStreams | None = None
        self._state_lock = threading.RLock()  # The lease's thread fences.
        self._launch, self._spec, self._class = launch, spec, sandbox_class
        self._starter, self._snapshots, self._permits, self._listener = starter, snapshots, permits, listener
        self._buffered_frames: list[bytes] = []
        self._resuming: asyncio.Task[None] | None = None
        self._timed_since: float | None = None  # When it was frozen, if a time-out may have been running.
        self._logs: LogFiles | None = None

    @property
    def size(self) -> int:
        """What a save of it costs, in bytes."""
        held = self.limits.memory + self.disk.root_bytes if self.state.has_sandbox else self._launch.size
        return self._class.own_cost + held

    async def start(self, peers: Collection[str] | None) -> messages.Woken:
        watch = Stopwatch()
        checkout, self._sandbox = await self._starter.start(self._launch, self._spec, self._class, watch.lap)
        self._checkout, self._booted = checkout, checkout.ram_dir is None
        async with AsyncExitStack() as undo:
            undo.push_async_callback(checkout.close, keep=False)
            undo.push_async_callback(self._sandbox.destroy)
            uppers = {mount: layer.upper for mount, layer in checkout.layers.items()}
            self.disk = DiskWatch(
                uppers,
                self._sandbox.deleted_bytes,
                self._snapshots.limits,
                self._sandbox.root_bytes,
                checkout.logs_dir,
            )
            self._channel = GuestChannel(self._forward, self._append_log, self.lose, self._on_status)
            self.limits = LimitChecks(
                self._spec, self._sandbox, self._kill_processes, self.kill, self._report_memory
            )
            await asyncio.get_running_loop().create_unix_connection(
                lambda: self._channel, sock=self._sandbox.channel
            )
            self.cpu = CpuMeter(self._sandbox.cpu_seconds(), time.monotonic())
            if not self._booted:
                stored = msgspec.json.decode(checkout.meta, type=SnapshotMeta).streams
                self.multiplexer.restore(stored or None, peers, time.monotonic())
            undo.pop_all()
        self.apply(lifecycle.Start())
        self._listener.send(messages.Timing("wake", self._spec.sandbox_class, checkout.tier, watch.steps))
        return messages.Woken(Started(checkout.tier, self.limits.footprint), self._booted)

    def deliver(self, data: bytes) -> None:
        """Pass frames to the guest, or keep them until it may run."""
        if self.state.takes_frames:
            self._channel.send(data)
        else:
            self._buffered_frames.append(data)

    def sample(self, now: float) -> tuple[float, bool]:
        """The CPU that it has used since the last sample, and whether it is working."""
        used, elapsed = self.cpu.record(self._sandbox.cpu_seconds(), now)
        # On a crowded machine a working process may have had no CPU at all.
        if used > WORKING_SHARE * elapsed or self.state.resuming or self._sandbox.runnable():
            return used, True
        # Batch work that passed for idle would come back by a timer thaw, ahead of all that is deferred.
        return used, self.runner.need is Need.BATCH and self._sandbox.has_active_thread()

    def probe(self) -> None:
        if self.state.takes_frames:
            self._channel.probe()

    def freeze(self, now: float) -> None:
        self.apply(lifecycle.Freeze())
        self.cpu.record(self._sandbox.cpu_seconds(), now)
        self.multiplexer.announce_freeze()
        self._timed_since = now if self.runner.is_timed or not self.runner.probed else None

    def thaw(self, now: float) -> None:
        if self._timed_since is not None:  # Written first, so the guest reads it before any time-out fires.
            self._channel.send(frames.encode(frames.FROZEN, int((now - self._timed_since) * 1e6)))
        self._timed_since, self.cpu.read_at = None, now
        self.apply(lifecycle.Thaw())

    async def save(self, snapshot: str, reason: Reason) -> Saved:
        await self.proceed(committed=False)  # The scheduler may have lost our last answer.
        if reason in (Reason.EVICT, Reason.IDLE) and await self._is_busy():
            raise Busy("it is using CPU")
        is_as_saved = not self._buffered_frames and self.multiplexer.state() == self._saved_streams
        if self.state.clean and reason is not Reason.FILES and is_as_saved:
            if reason is Reason.IDLE and self._saved.needs_timer_wakes:
                raise Busy("it may be waiting for a timer")
            # A hold would restart its waits, so that frequent checkpoints would keep it frozen for ever.
            self.apply(lifecycle.SkipSave(snapshot, hold=reason is not Reason.CHECKPOINT))
            return replace(self._saved, changed=False, uploaded_bytes=0)
        try:
            self._saved: Saved = await self._write_snapshot(snapshot, reason)
        except Exception as error:
            if isinstance(error, TooLarge) and reason is Reason.EVICT:
                self.lose(Limit.DISK.reason(error))  # Or it would keep its memory for ever.
            await self._apply_and_wait(lifecycle.AbortSave())
            if isinstance(error, TooLarge):
                raise SuspendFailed(Limit.DISK.reason(error)) from None
            raise
        self.apply(lifecycle.FinishSave(snapshot))
        return self._saved

    async def proceed(self, committed: bool) -> None:
        await self._apply_and_wait(lifecycle.Proceed(committed))

    async def release(self, committed: bool) -> None:
        before, event = self.state, lifecycle.Release(committed)
        if Effect.DESTROY in (effects := self._step(event)):
            self._listener.on_step(self, event, before)
            self._channel.close()
            await self._sandbox.destroy()
            self._carry_out(effects)
            await self._checkout.close(keep=Effect.ADOPT_SNAPSHOT in effects)

    def fence(self) -> None:
        """Stop it, as soon as it is not in the middle of a capture. Any thread may call this."""
        with suppress(SandboxError):  # It has just ended.
            self._step(lifecycle.Fence())

    def lose(self, reason: str) -> None:
        """Record that the sandbox cannot go on. With no reason, it ended by itself."""
        if self.state.is_usable:
            self.apply(lifecycle.Lose(self._explain_loss(reason)))

    def kill(self, reason: str) -> None:
        """End the sandbox at once, even during a save."""
        self.apply(lifecycle.Kill(self._explain_loss(reason)))

    def interrupt_save(self) -> None:
        """Kill the sandbox if it is being saved, so that a release need not wait for that."""
        if self.state.has_sandbox:
            self.apply(lifecycle.InterruptSave(self._explain_loss("it was ended during a save")))

    def set_reading(self, reading: bool) -> None:
        if self.state.has_sandbox:
            self._channel.set_reading(reading)

    def as_resident(self) -> Resident:
        snapshot = self.state.snapshot
        return Resident(self.activation_id, bool(snapshot), self.limits.footprint, snapshot, self._booted)

    def read_log(self, offset: int) -> tuple[int, bytes]:
        return LogFiles(self._checkout.logs_dir).read(offset)  # Afresh: a sandbox may append by itself.

    def apply(self, event: lifecycle.Event) -> None:
        before = self.state
        self._carry_out(self._step(event))
        if self.state.phase is not before.phase or self.state.lost != before.lost:
            self._listener.on_step(self, event, before)

    async def _apply_and_wait(self, event: lifecycle.Event) -> None:
        """Take a step, and wait until the sandbox has resumed if it must. Raises `Gone` if it is lost."""
        self.apply(event)
        if self._resuming and not self._resuming.done():
            await asyncio.wait([self._resuming])
        self._require_not_lost()

    def _step(self, event: lifecycle.Event) -> tuple[Effect, ...]:
        """Change the state, and stop or continue the processes along with it.

        Other effects wait until the lock is free: they may block on the disk, and a fence must not.
        """
        with self._state_lock:
            state, effects = lifecycle.step(self.state, event)
            if Effect.STOP in effects:
                self._sandbox.freeze()
            elif Effect.CONTINUE in effects:
                self._sandbox.thaw()
            self.state = state
        return effects

    def _carry_out(self, effects: tuple[Effect, ...]) -> None:
        for effect in effects:
            match effect:
                case Effect.RESUME:
                    self._timed_since = None  # The guest's clock stands still at a barrier.
                    self._channel.send(frames.encode(frames.PROCEED))
                    self._resuming = _resumes.start(self._resume())
                case Effect.FLUSH_FRAMES if self._buffered_frames:
                    buffered, self._buffered_frames = self._buffered_frames, []
                    self._channel.send(b"".join(buffered))
                case Effect.KILL:
                    self._sandbox.kill()
                case Effect.REPORT_LOSS:
                    self._listener.on_lost(self)
                case Effect.ABANDON_SAVE:
                    self._checkout.abandon_save()
                case Effect.ADOPT_SNAPSHOT | Effect.DISCARD_SNAPSHOT:
                    self._checkout.finish_save(effect is Effect.ADOPT_SNAPSHOT)

    async def _resume(self) -> None:
        try:
            if self.state.is_usable:
                await self._sandbox.proceed()
        except Exception as error:
            self.lose(f"it could not go on after a snapshot: {error}")
        self.apply(lifecycle.FinishResume())

    async def _write_snapshot(self, snapshot: str, reason: Reason) -> Saved:
        watch, limits = Stopwatch(), self.limits
        status, ram_dir = await Capture(
            reason,
            self._sandbox,
            self._channel,
            self._checkout,
            self._snapshots,
            self._permits,
            cost=lambda: self.size,
            apply=self._apply_in_capture,
            lap=watch.lap,
        ).run()
        watch.lap("checkpoint")
        streams = self._saved_streams = self.multiplexer.state()
        meta = msgspec.json.encode(
            SnapshotMeta(files_version=self._spec.files_version, streams=streams or msgspec.UNSET)
        )
        async with self._permits.upload(limits.memory + self.disk.root_bytes):
            stats = await self._checkout.save(
                snapshot, atespace=self._launch.atespace, ram_dir=ram_dir, meta=meta, skip_unchanged=True
            )
        watch.lap("upload")
        self._listener.send(messages.Timing("suspend", self._spec.sandbox_class, "", watch.steps))
        annotations = {
            EXIT_CODE: "" if status.exit is None else str(status.exit),
            KILLED_FOR: status.killed_for[:200],
        }
        return Saved(
            stats.changed,
            self._class.needs,
            status.needs_timer_wakes or bool(streams),  # A wait on a connection may have a time-out.
            limits.footprint,
            stats.held_bytes,
            stats.uploaded_bytes,
            annotations,
        )

    async def _apply_in_capture(self, event: lifecycle.Event) -> None:
        self._require_not_lost()
        if isinstance(event, lifecycle.FinishCapture):
            self.limits.check_captured_memory()
            self._require_not_lost()
        elif self._timed_since is not None:
            self.thaw(time.monotonic())
        await self._apply_and_wait(event)

    async def _is_busy(self) -> bool:
        runner = self.runner
        if self.state.frozen or runner.only_serves_calls:
            return runner.wants_cpu  # Perhaps for an alarm, which an eviction would drop.
        used, runnable, began = self._sandbox.cpu_seconds(), self._sandbox.runnable(), time.monotonic()
        await asyncio.sleep(SAMPLE_SECONDS)
        self._require_not_lost()
        share = (self._sandbox.cpu_seconds() - used) / (time.monotonic() - began)
        return share > BUSY_SHARE or bool(runnable & self._sandbox.runnable())

    def _on_status(self, status: Status) -> None:
        if not self._buffered_frames:
            self._listener.on_status(self, status)

    def _require_not_lost(self) -> None:
        if self.state.lost:
            raise Gone(self.state.lost)

    def _explain_loss(self, reason: str) -> str:
        reason = self.limits.killed_for or reason
        return reason or f"its sandbox ended unexpectedly. {self._sandbox.error_output()}".strip()

    def _forward(self, data: bytes) -> None:
        try:
            self.multiplexer.from_guest(data, time.monotonic())
        except frames.ProtocolError as error:
            self.lose(f"the guest broke the channel's protocol: {error}")
            self._channel.close()
        self._listener.on_output(self)

    def _kill_processes(self, reason: str) -> None:
        self._channel.send(frames.encode(frames.KILL, 0, reason.encode()))
        self._listener.thaw(self)

    def _report_memory(self, memory: int) -> None:
        self._listener.send(messages.MemoryUse(self.activation_id, memory))

    def _append_log(self, data: bytes) -> None:
        with suppress(OSError):  # A full disk costs log lines, not the actor.
            self._logs = self._logs or LogFiles(self._checkout.logs_dir)
            self._logs.append(data)
