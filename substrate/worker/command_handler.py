"""Carries out the leader's commands on this worker's activations, for as long as the worker has its lease."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import msgspec

from scheduler.fleet import ActivationId, Busy, Gone, Launch, Reason, Resident, Saved
from snapshot import Snapshots
from substrate.errors import Incompatible
from substrate.model.error_mapping import as_user_error
from substrate.net.link import Link
from substrate.proto.control_pb2 import ActorSpec
from substrate.protocol import messages
from substrate.storage import lost_writes
from substrate.storage.images import StoredImages
from substrate.system.background import Background
from substrate.system.gc_tuning import return_memory_when_idle
from substrate.worker import lifecycle
from substrate.worker.activation import Activation
from substrate.worker.dispatcher import Dispatcher
from substrate.worker.lease import lease_clock
from substrate.worker.limit_enforcer import LimitEnforcer
from substrate.worker.load_reporter import LoadReporter
from substrate.worker.node_disk import keep_disk_free, keep_pruning
from substrate.worker.peers import Peers
from substrate.worker.permits import Permits
from substrate.worker.sandbox import SandboxClass, Unsaveable
from substrate.worker.starter import Starter

log = logging.getLogger(__name__)

START_WAIT_SECONDS = 20  # Within the leader's deadline for a call.
REMEMBERED_STARTS = 4096
_DECODER = msgspec.msgpack.Decoder(messages.ToWorker)


class CommandHandler:
    """The worker's end of the link to the leader, and the owner of its activations."""

    def __init__(
        self,
        key: bytes,
        snapshots: Snapshots,
        classes: Mapping[str, SandboxClass],
        starter: Starter,
        permits: Permits,
        slots: int,
        memory_budget: int,
        workers_on_node: int,
    ) -> None:
        self._key, self._snapshots, self._classes, self._permits = key, snapshots, classes, permits
        self._starter = starter
        self._loop = asyncio.get_running_loop()
        self._activations: dict[ActivationId, Activation] = {}
        self._starts: deque[ActivationId] = deque(maxlen=REMEMBERED_STARTS)
        self._link: Link | None = None
        self._hello = messages.Hello(term=0)
        self._background = Background()
        self._images: StoredImages | None = None
        self._has_fenced = False
        self._leased_until = -math.inf
        self._deferred: deque[Callable[[], None]] = deque()
        residents = self._activations.values()
        self._dispatcher = Dispatcher(
            slots, permits.background_limit, self._send, self._on_change, self._on_lost
        )
        self._peers = Peers(self._activations, self._under_lease)
        self._limit_enforcer = LimitEnforcer(residents, snapshots, memory_budget)
        self._reporter = LoadReporter(residents, self._dispatcher, self._send, memory_budget, workers_on_node)

    def accept(self) -> Link:
        def on_message(message: messages.ToWorker) -> None:
            self._under_lease(partial(self._on_message, link, message))

        def on_pressure(full: bool) -> None:
            self._peers.on_pressure(link, full)

        async def remove_when_closed() -> None:
            await link.closed.wait()
            self._under_lease(partial(self._peers.remove, link))

        link = Link(self._key, _DECODER, on_message, dialled=False, on_pressure=on_pressure)
        self._background.start(remove_when_closed())
        return link

    def watch_limits(self) -> None:
        self._background.keep_running(self._limit_enforcer.run)
        self._background.keep_running(self._reporter.run)
        self._background.keep_running(partial(keep_disk_free, self._snapshots))
        self._background.keep_running(partial(keep_pruning, self._snapshots))
        self._background.keep_running(self._starter.keep_stocked)
        self._background.keep_running(self._peers.keep_expiring)
        self._background.keep_running(return_memory_when_idle)

    def evict_from(self, images: StoredImages) -> None:
        """Remove unused images from the node: now and then, and whenever the leader prunes the caches."""
        self._images = images
        self._background.keep_running(images.keep_evicting)

    # The lease's thread calls these three.

    def fence(self) -> None:
        """Freeze every sandbox, because other workers may be about to take their actors over."""
        for activation in list(self._activations.values()):
            activation.fence()
        self._has_fenced = True

    def extend_lease(self, until: float) -> None:
        self._leased_until = until
        self._loop.call_soon_threadsafe(self._resume_under_lease)

    def enforce_limits_if_late(self) -> None:
        self._limit_enforcer.enforce_if_late()

    def _resume_under_lease(self) -> None:
        if lease_clock() >= self._leased_until:
            return
        if self._has_fenced:
            self._has_fenced = False
            for activation in self._activations.values():
                activation.apply(lifecycle.Unfence())
        while self._deferred:
            self._deferred.popleft()()

    def _under_lease(self, work: Callable[[], None]) -> None:
        """Do `work` now, or once the lease is renewed: a leader that is cut off with us must not be served.

        The clock is read each time, since the whole process may have been stopped.
        """
        if self._deferred or lease_clock() >= self._leased_until:
            self._deferred.append(work)
        else:
            work()

    def _on_message(self, link: Link, message: messages.ToWorker) -> None:
        match message:
            case messages.Frames():
                self._peers.on_frames(link, message)
            case messages.Call():
                self._background.start(self._reply_to(link, message))
            case messages.Paused():
                self._peers.on_paused(link, message)
            case messages.Hello():
                self._follow(link, message)
            case messages.PeerHello():
                self._peers.on_hello(link, message)

    def _follow(self, link: Link, hello: messages.Hello) -> None:
        """Accept commands from one leader at a time, and never from an earlier term than the latest seen."""
        if hello.term < self._hello.term:
            link.close()
            return
        if self._link:
            self._link.close()
            self._peers.remove(self._link)
        self._link, self._hello = link, hello
        self._peers.add_leader(link, hello)
        self._dispatcher.follow(hello)
        self._reporter.start_afresh()

    def _send(self, message: messages.Message) -> None:
        if self._link and (self._hello.takes_reports or not isinstance(message, messages.Reports)):
            self._under_lease(partial(self._link.send, message))

    def _on_change(self, activation: Activation) -> None:
        self._limit_enforcer.on_change(activation)
        self._reporter.on_change(activation)

    async def _reply_to(self, link: Link, call: messages.Call) -> None:
        result, fault = None, None
        try:
            result = await self._perform(call.command)
        except (Busy, Gone) as error:
            fault = messages.Fault(type(error).__name__, str(error))
        except Unsaveable as error:
            fault = messages.Fault("Failed", str(error), messages.UNSAVEABLE)
        except Exception as error:
            known = as_user_error(error)
            if not known and not isinstance(error, OSError):
                log.exception("a command failed", extra=_log_fields(call.command))
            fault = messages.Fault(
                "Failed", str(known or error) or repr(error), type(known).__name__ if known else ""
            )
        reply = messages.Reply(call.id, msgspec.Raw(msgspec.msgpack.encode(result)), fault)
        self._under_lease(partial(link.send, reply))

    async def _perform(self, command: messages.Command) -> object:
        match command:
            case messages.Start(launch, peers):
                return await self._start(launch, peers)
            case messages.AwaitStart(activation_id):
                return await self._await_start(activation_id)
            case messages.Release(activation_id, committed):
                if activation := self._activations.get(activation_id):
                    await self._release(activation, committed)
                return None
            case messages.ListResidents():
                return self._residents()
            case messages.PruneCache():
                await self._starter.drop_deleted()
                await self._snapshots.drop_forgotten()
                if self._images:
                    await self._images.evict()
                return None
            case messages.ReadLog(activation_id, offset):
                activation = _require_usable(self._activations.get(activation_id))
                return messages.LogPiece(*activation.read_log(offset))
            case messages.Freeze():
                raise Busy("this worker decides for itself when to freeze")
            case messages.Thaw(activation_id):
                self._dispatcher.thaw(_require_usable(self._activations.get(activation_id)))
                return None
        activation = self._activations.get(command.activation_id) or _require_usable(None)
        async with activation.lock:
            _require_usable(activation)
            match command:
                case messages.Save(_, snapshot, reason):
                    return await self._save(activation, snapshot, reason)
                case messages.Proceed(_, committed):
                    activation.multiplexer.resume(time.monotonic())
                    await activation.proceed(committed)
        return None

    async def _save(self, activation: Activation, snapshot: str, reason: Reason) -> Saved:
        try:
            # A sandbox runs on after a checkpoint, so frames may keep coming. But no Python call may begin.
            if reason is not Reason.CHECKPOINT or activation.runner.only_serves_calls:
                await self._peers.pause(activation, reason)
            return await self._dispatcher.save(_require_usable(activation), snapshot, reason)
        except BaseException:
            activation.multiplexer.resume(time.monotonic())
            raise

    async def _start(self, launch: Launch, peers: list[str] | None) -> messages.Woken:
        self._starts.append(launch.activation_id)
        spec = ActorSpec.FromString(launch.spec)
        if spec.sandbox_class not in self._classes:
            raise Incompatible(f"this worker does not run the sandbox class {spec.sandbox_class!r}")
        # A RAM image that needs a certain build of gVisor has a class under the name of that need.
        needed = set() if launch.boot else launch.ram_needs & self._classes.keys()
        sandbox_class = self._classes[min(needed, default=spec.sandbox_class)]
        activation = Activation(
            launch,
            spec,
            sandbox_class,
            self._starter,
            self._snapshots,
            self._permits,
            self._dispatcher,
            self._peers.serving,
        )
        self._activations[activation.activation_id] = activation
        lost_writes.remember(activation.activation_id.actor, activation.activation_id.epoch)
        async with activation.lock:
            try:
                return await self._dispatcher.start(activation, peers)
            except BaseException:
                del self._activations[activation.activation_id]
                raise

    async def _await_start(self, activation_id: ActivationId) -> bool | None:
        if not (activation := self._activations.get(activation_id)):
            return activation_id in self._starts
        with suppress(TimeoutError):
            async with asyncio.timeout(START_WAIT_SECONDS), activation.lock:
                return True
        return None

    async def _release(self, activation: Activation, committed: bool) -> None:
        id, multiplexer, lost = activation.activation_id, activation.multiplexer, activation.state.lost
        if committed:
            multiplexer.end(messages.Parked(id))
            if multiplexer.holds_frames:
                self._send(messages.WakeWanted(id))
        else:
            multiplexer.end(messages.Lost(id, lost) if lost else messages.Ended(id))
            activation.interrupt_save()
            self._dispatcher.cancel_start(activation)
        async with activation.lock:
            try:
                await activation.release(committed)
            finally:
                self._activations.pop(activation.activation_id, None)

    def _residents(self) -> list[Resident]:
        """List the activations, with lost ones until they are reported, so the leader gets the reason."""
        return [
            each.as_resident()
            for each in self._activations.values()
            if each.state.has_sandbox or each.state.lost
        ]

    def _on_lost(self, activation: Activation) -> None:
        fields = {"actor": activation.activation_id.actor, "operation": "run"}
        log.warning("lost a sandbox: %s", activation.state.lost, extra=fields)
        self._background.start(self._report_loss(activation))

    async def _report_loss(self, activation: Activation) -> None:
        try:
            await self._release(activation, committed=False)
        finally:
            self._send(messages.Lost(activation.activation_id, activation.state.lost))


def _log_fields(command: messages.Command) -> dict[str, str]:
    fields = {"operation": type(command).__name__}
    if not isinstance(command, messages.ListResidents | messages.PruneCache):
        about = command.launch if isinstance(command, messages.Start) else command
        fields["actor"] = about.activation_id.actor
    return fields


def _require_usable(activation: Activation | None) -> Activation:
    if activation is None or not activation.state.is_usable:
        raise Gone((activation and activation.state.lost) or "the worker no longer holds the actor")
    return activation
