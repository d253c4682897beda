"""Calls to workers: each has a deadline, and ends at once when its answer stops mattering."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

from scheduler.fleet import (
    ActivationId,
    Busy,
    Failed,
    Fleet,
    Gone,
    Launch,
    Reason,
    Resident,
    Saved,
    Started,
    Unreachable,
)
from scheduler.leader.leadership import Leadership, log
from scheduler.leader.state import Activation, Worker
from scheduler.policy import backoff

T = TypeVar("T")
Listing = dict[ActivationId, Resident]
FLEET_ERRORS = (Busy, Failed, Gone, Unreachable)


class Overdue(Unreachable):
    """The call was neither refused nor answered in time."""


@dataclass(eq=False)
class WorkerCalls:
    _lead: Leadership
    fleet: Fleet
    _unsent_listings: dict[Worker, asyncio.Task[Listing | Exception]] = field(default_factory=dict)

    async def call(
        self,
        worker: Worker,
        send: Callable[[], Awaitable[T]],
        seconds: float,
        activation: Activation | None = None,
    ) -> T:
        """Raises only `FLEET_ERRORS`. Deleting the actor of `activation` interrupts the call."""
        await self._lead.confirm()
        if worker.lost:
            raise Unreachable(f"worker {worker.info.name} was lost")
        if activation and activation.deleting:
            raise Unreachable("the actor was deleted")
        sent = self._lead.now()
        deadline = asyncio.timeout(None if seconds == math.inf else seconds)
        worker.calls[deadline] = activation
        try:
            async with deadline:
                return await send()
        except (Busy, Failed, Gone):
            raise
        except (Unreachable, TimeoutError) as error:
            if worker.silent_since is None and not (activation and activation.deleting):
                worker.silent_since = sent if seconds <= self._lead.policy.call_deadline else self._lead.now()
                worker.changed()
            cause = "it was lost" if worker.lost else str(error) or f"{seconds:g} s passed"
            kind = Overdue if deadline.expired() else Unreachable
            raise kind(f"worker {worker.info.name} did not answer: {cause}") from error
        except Exception as error:
            actor = {"actor": activation.entry.actor.id} if activation else {}
            log.exception("a call to a worker failed", extra={"worker": worker.info.name} | actor)
            raise Unreachable(f"worker {worker.info.name} failed: {error!r}") from error
        finally:
            del worker.calls[deadline]

    def interrupt(self, worker: Worker, only: Activation | None = None) -> None:
        for deadline, activation in worker.calls.items():
            if only in (None, activation) and not deadline.expired():
                deadline.reschedule(self._lead.now())

    async def retry(
        self, worker: Worker, send: Callable[[], Awaitable[T]], activation: Activation | None = None
    ) -> T:
        """Repeat a call until it succeeds, or raise `Gone`. A worker that keeps failing is given up."""
        policy = self._lead.policy
        began, attempt, gave_up = self._lead.now(), 0, False
        while not worker.lost and not (activation and activation.deleting):
            try:
                return await self.call(worker, send, policy.call_deadline, activation)
            except (Busy, Failed, Unreachable) as error:
                limit = policy.silence_limit
                if isinstance(error, Overdue):  # The call may be waiting behind a long start or save.
                    limit += max(policy.start_deadline, policy.save_deadline)
                # Counting attempts too keeps time spent waiting for Redis from being held against it.
                if not gave_up and attempt >= 2 and self._lead.now() - began > limit:
                    gave_up = True
                    await self._give_up(worker)
            if not worker.lost:
                await asyncio.sleep(backoff(attempt, 0.02, 0.5))
            attempt += 1
        raise Gone

    async def _give_up(self, worker: Worker) -> None:
        """Stop the worker's lease renewals. Once the lease ends, its actors may safely start elsewhere."""
        log.error("giving up on worker %s, which does not answer", worker.info.name)
        await self._lead.retry(lambda: self._lead.records.block_renewals(self._lead.term, worker.info.id))

    async def residents(self, worker: Worker, activation: Activation | None = None) -> Listing:
        """What the worker holds. Those who ask at once share an answer, as after a change of leader."""

        async def listing() -> Listing:
            if worker not in self._unsent_listings:
                self._unsent_listings[worker] = self._lead.spawn(self._list(worker))
            found = await asyncio.shield(self._unsent_listings[worker])
            if isinstance(found, Exception):
                raise found.with_traceback(None)  # Or each caller's frames would pile up on it.
            return found

        found = await self.retry(worker, listing, activation)
        worker.silent_since = None
        worker.changed()
        return found

    async def _list(self, worker: Worker) -> Listing | Exception:
        del self._unsent_listings[worker]  # Whoever asks later needs a later answer.
        try:
            async with asyncio.timeout(self._lead.policy.call_deadline):
                return {each.activation_id: each for each in await self.fleet.residents(worker.info.id)}
        except Exception as error:
            return error

    async def release(self, worker: Worker, activation_id: ActivationId, committed: bool) -> None:
        with contextlib.suppress(Gone):
            await self.retry(worker, lambda: self.fleet.release(activation_id, committed))

    async def start(self, activation: Activation, launch: Launch) -> Started:
        deadline = self._lead.policy.start_deadline
        return await self.call(activation.worker, lambda: self.fleet.start(launch), deadline, activation)

    async def await_start(self, activation: Activation, *, restores: bool) -> bool:
        """Whether its start reached the worker. A restore is awaited until the deadline for starts."""
        began = self._lead.now() if activation.placed_at == -math.inf else activation.placed_at
        deadline = began + self._lead.policy.start_deadline if restores else -math.inf
        id = activation.activation_id
        while True:
            reached = await self.retry(activation.worker, lambda: self.fleet.await_start(id), activation)
            if reached is not None or self._lead.now() >= deadline:
                return reached is not False

    async def save(self, activation: Activation, snapshot: str, reason: Reason) -> Saved:
        worker, id, deadline = activation.worker, activation.activation_id, self._lead.policy.save_deadline
        return await self.call(worker, lambda: self.fleet.save(id, snapshot, reason), deadline, activation)

    async def proceed(self, activation: Activation, committed: bool) -> None:
        id = activation.activation_id
        await self.retry(activation.worker, lambda: self.fleet.proceed(id, committed), activation)

    async def terminate(self, activation: Activation) -> None:
        await self.attempt(activation, self.fleet.terminate, self._lead.policy.terminate_deadline)

    async def attempt(
        self,
        activation: Activation,
        send: Callable[[ActivationId], Awaitable[None]],
        seconds: float | None = None,
    ) -> None:
        """Make a call once, and ignore its failure."""
        seconds = self._lead.policy.call_deadline if seconds is None else seconds
        with contextlib.suppress(*FLEET_ERRORS):
            await self.call(activation.worker, lambda: send(activation.activation_id), seconds)
