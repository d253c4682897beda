"""The leader's operations on actors that take more than one call to the scheduler."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import suppress

import scheduler
from scheduler import Actor, Grant, Scheduler, State
from substrate import errors
from substrate.control.actors.changes import Changes
from substrate.control.actors.open_calls import OpenCalls
from substrate.control.actors.streams import ActorStreams
from substrate.control.workers.attacher import SessionAttacher
from substrate.model import actor_status, specs
from substrate.proto import control_pb2 as pb
from substrate.traces.recorder import Traces

WAKE_TO_TERMINATE_SECONDS = 60
PAGE = 500


class Actors(ActorStreams):
    _scheduler: Scheduler

    def __init__(
        self, scheduler: Scheduler, attacher: SessionAttacher, open_calls: OpenCalls, traces: Traces
    ) -> None:
        super().__init__(scheduler, attacher, open_calls, traces)
        self.changes = Changes(scheduler)

    async def is_paused(self, actor: Actor) -> bool:
        return self.changes.is_paused(actor)

    async def resume(self, actor: Actor, *, worker: str | None = None, boot: bool = False) -> Grant:
        if boot and actor.kind == specs.PYTHON:
            raise errors.InvalidArgument(f"actor {actor} is a Python object, which a boot would lose")
        if boot and actor.state is State.RUNNING:
            raise errors.InvalidArgument(f"actor {actor} is running: suspend it before you boot it afresh")
        if actor_status.is_stopped_by_loss(actor, pb.ActorSpec.FromString(actor.spec)):
            await self._scheduler.update(actor.id, annotations=actor_status.accepted(actor))
        return await self._scheduler.resume(actor.id, worker=worker, boot=boot)

    async def restart(self, actor: Actor, spec: pb.ActorSpec) -> None:
        """Boot it with a new spec. Call this through `changes.apply`, so that it undoes no other change."""
        paused = self.changes.is_paused(actor)  # Before we wake it.
        await self._wake_to_terminate(actor)
        try:
            await self._scheduler.reboot(
                actor.id,
                spec.SerializeToString(deterministic=True),
                memory=specs.memory_request(spec),
                pins=specs.seed_snapshots(spec),
                annotations=actor_status.new_run(actor),
                pause=paused,
                priority=spec.priority,
            )
        except scheduler.SuspendFailed as error:
            retry = "suspend it again, then retry" if paused else "retry"
            raise errors.SuspendFailed(f"its command was ended, so {retry} the restart: {error}") from None

    async def roll_back(self, actor: Actor, checkpoint: str) -> None:
        spec, ending = pb.ActorSpec.FromString(actor.spec), actor_status.ending_at(actor, checkpoint)
        unfinished = specs.runs_unprompted(spec) and actor_status.EXIT_CODE not in ending
        await self._scheduler.rollback(
            actor.id,
            checkpoint,
            annotations=actor_status.new_run(actor) | ending,
            needs_timer_wakes=unfinished,
        )

    async def delete(self, actor: Actor) -> None:
        await self._wake_to_terminate(actor)
        await self._scheduler.delete(actor.id)

    async def _wake_to_terminate(self, actor: Actor) -> None:
        """Wake a suspended job that has not finished, so that it gets its SIGTERM and grace period."""
        unfinished = actor.snapshot and not actor.boot and actor_status.exit_code(actor) is None
        suspended = actor.state in (State.SUSPENDED, State.SUSPENDING)
        if suspended and unfinished and pb.ActorSpec.FromString(actor.spec).job:
            with suppress(scheduler.SchedulerError):
                await self._scheduler.resume(actor.id, timeout=WAKE_TO_TERMINATE_SECONDS)


async def pages(source: Scheduler, scope: str | None, labels: dict[str, str]) -> AsyncIterator[list[Actor]]:
    actors, token = await source.list(scope, labels, "", PAGE)
    yield actors
    while token:
        actors, token = await source.list(scope, labels, token, PAGE)
        yield actors
