"""Carries out the scheduler's commands on workers, and keeps each actor's session in step with them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from types import NoneType

from msgspec.structs import replace

from scheduler import (
    ActivationId,
    Busy,
    Failed,
    Gone,
    Launch,
    Reason,
    Resident,
    Saved,
    Scheduler,
    Started,
    Unsaveable,
)
from substrate import errors
from substrate.control.streams.sessions import Sessions
from substrate.control.workers.boot import Booter
from substrate.control.workers.links import WorkerLinks
from substrate.control.workers.log_followers import LogFollowers
from substrate.control.workers.python_calls import PythonCalls
from substrate.model import actor_status, limits, specs
from substrate.model.error_mapping import as_user_error
from substrate.proto.control_pb2 import ActorSpec
from substrate.protocol import messages

GRACE_SECONDS = 10


@dataclass
class Fleet:
    """The leader's implementation of the protocol `scheduler.Fleet`, which documents these methods."""

    scheduler: Scheduler
    links: WorkerLinks
    sessions: Sessions
    booter: Booter
    python_calls: PythonCalls
    log_followers: LogFollowers
    # Gets the reason for the save that failed, or None for a wake.
    on_failure: Callable[[Reason | None, BaseException], None]
    holders: Callable[[str], Awaitable[list[str] | None]]  # See `PeerHub.holders`.

    async def start(self, launch: Launch) -> Started:
        actor = await self.scheduler.get_by_id(launch.activation_id.actor)
        spec = ActorSpec.FromString(launch.spec)
        if spec.sandbox_class == specs.PYTHON:
            try:
                self.python_calls.require_enabled()
            except errors.PermissionDenied as error:
                raise Failed(str(error), type(error).__name__) from None
        if actor_status.is_stopped_by_loss(actor, spec):
            raise Failed(
                f"it lost unsaved work, and stays stopped until it is resumed ({actor.rollback_reason})",
                limits.error_for(errors.StartFailed, actor.rollback_reason).__name__,
            )
        link = await self.links.get(launch.activation_id.worker)
        try:
            woken = await link.call(messages.Start(launch, await self.holders(actor.id)), messages.Woken)
        except Failed as error:
            self.on_failure(None, error)
            raise
        session = self.sessions.attach(
            launch.activation_id, launch.incarnation, link.transmitter(launch.activation_id)
        )
        try:
            await self.booter.prepare(session, actor, spec, booted=woken.booted)
        except Exception as error:
            await self.release(launch.activation_id, committed=False)
            if not (known := as_user_error(error)):
                raise
            if isinstance(known, errors.RolledBack):
                raise Gone(known.reason) from None
            code = "" if isinstance(known, errors.ConnectionLost) else type(known).__name__
            raise Failed(str(known), code) from None
        finished = actor.files_only and actor_status.exit_code(actor) is not None
        return replace(
            woken.started, needs_timer_wakes=woken.booted and specs.runs_unprompted(spec) and not finished
        )

    async def await_start(self, activation_id: ActivationId) -> bool | None:
        workers = self.scheduler.worker_infos()
        if not any(info.id == activation_id.worker and info.max_residents for info in workers):
            return True  # A worker of release 0.1.0 cannot say.
        answer = await self.links.call(activation_id.worker, messages.AwaitStart(activation_id), object)
        return None if answer is None else bool(answer)

    async def save(self, activation_id: ActivationId, snapshot: str, reason: Reason) -> Saved:
        is_python = (await self.scheduler.get_by_id(activation_id.actor)).kind == specs.PYTHON
        await self.python_calls.wait_for_return(activation_id.actor)
        link = await self.links.get(activation_id.worker)
        session = self.sessions.find(activation_id)
        if session and reason is Reason.IDLE and session.streams:
            raise Busy("it has connections open")
        # A sandbox runs on after a checkpoint, so frames may keep coming. But no Python call may begin.
        if session and (reason is not Reason.CHECKPOINT or is_python):
            session.pause()
        try:
            saved = await link.call(messages.Save(activation_id, snapshot, reason), Saved)
        except BaseException as error:
            self.on_failure(reason, error)
            if isinstance(error, Gone):
                self.sessions.roll_back(activation_id, str(error))
            if session and session.activation_id == activation_id:
                session.unpause()  # The worker holds frames back for as long as the actor is paused.
            if isinstance(error, Failed) and error.code == messages.UNSAVEABLE:
                raise Unsaveable(str(error), has_files=not is_python) from None
            raise
        # Whoever waits on a connection may also have a time-out of its own.
        return replace(saved, needs_timer_wakes=True) if session and session.streams else saved

    async def proceed(self, activation_id: ActivationId, committed: bool) -> None:
        link = await self.links.get(activation_id.worker)
        if session := self.sessions.find(activation_id):
            session.unpause()
        try:
            await link.call(messages.Proceed(activation_id, committed), NoneType)
        except Gone as error:
            self.sessions.roll_back(activation_id, str(error))
            raise

    async def release(self, activation_id: ActivationId, committed: bool) -> None:
        if session := self.sessions.find(activation_id):
            if committed:
                self.sessions.park(session)
            else:
                self.sessions.end(activation_id.actor, errors.ConnectionLost("the actor's sandbox was ended"))
        await self.links.call(activation_id.worker, messages.Release(activation_id, committed), NoneType)

    async def terminate(self, activation_id: ActivationId) -> None:
        if not (session := self.sessions.find(activation_id)):
            return
        # A Python actor has nothing to end, and would not answer during a call, which may be a peer's.
        if (await self.scheduler.get_by_id(activation_id.actor)).kind != specs.PYTHON:
            with suppress(errors.Error):
                stream = session.open({"op": "terminate", "grace": GRACE_SECONDS})
                stream.write_eof()
                with stream.timeout(GRACE_SECONDS + 2, errors.Timeout()):
                    await stream.read()
        await self.log_followers.let_catch_up(activation_id.actor)

    async def thaw(self, activation_id: ActivationId) -> None:
        await self.links.call(activation_id.worker, messages.Thaw(activation_id), NoneType)

    async def residents(self, worker: str) -> list[Resident]:
        return await self.links.call(worker, messages.ListResidents(), list[Resident])
