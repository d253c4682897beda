"""Stores requests for approval and their decisions in the Task's record, and waits for them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from typing import TypeVar

from ax_api.controller.attempt import Attempt
from ax_api.controller.hooks import Hook
from ax_api.proto import ax_pb2 as ax
from ax_api.resources.records import Approval, Key, Records, TaskRecord, if_present, task_key
from ax_api.team import requests
from ax_api.team.reports import Reports
from substrate.errors import NotFound
from substrate.proto import control_pb2 as pb
from substrate.proxy.guests import Guest
from substrate.system.tally import Tally

T = TypeVar("T")


class Approvals(Hook):
    def __init__(self, records: Records, reports: Reports) -> None:
        self._records, self._reports = records, reports
        self._on_their_way: Tally[str] = Tally()  # Decisions that programs have yet to read, by id.

    async def ask(self, guest: Guest, task: TaskRecord, action: str) -> Approval:
        """Wait for a decision. It is used up only once the program has read it, so a reset loses nothing."""
        decided = await self._decision(guest, task, requests.check_action(action), "")
        self._on_their_way.add(decided.id)
        guest.on_close.append(partial(self._delivered, task_key(task.resource), decided.id))
        return decided

    async def ask_to_connect(self, guest: Guest, task: TaskRecord, host: str) -> Approval:
        """Wait for the decision about a host, which holds for the rest of the Task's run."""
        return await self._decision(guest, task, f"connect to {host}", host)

    async def decide(self, key: Key, id: str, state: str, reason: str, by: str) -> ax.Approval:
        record, decided = await self._edit(key, lambda old: requests.decide(old, id, state, reason, by))
        self._reports.decided(record, decided)
        return requests.to_proto(record, decided)

    async def select(self, atespace: str, name: str, *, decided: bool) -> list[ax.Approval]:
        """The requests of one Task, or with no name, of all. Oldest first."""
        if name:
            tasks = [await self._get(Key.of(ax.Task, atespace, name))]
        else:
            tasks = [each async for each in self._records.scan(ax.Task, atespace) if each.intent.approvals]
        found = [(task, each) for task in tasks for each in requests.pending(task)]
        if decided:
            known = ((task, each) for task in tasks for each in requests.of_this_run(task))
            found += [(task, each) for task, each in known if each.state != requests.PENDING]
        return [requests.to_proto(*pair) for pair in sorted(found, key=lambda pair: pair[1].requested_at)]

    async def after(self, attempt: Attempt, actor: pb.Actor | None) -> None:
        if attempt.record.intent.approvals:  # What was pending may have ended with the command.
            requests.show_in_status(attempt.record)

    async def _decision(self, guest: Guest, task: TaskRecord, action: str, host: str) -> Approval:
        key, approval = task_key(task.resource), requests.find(task, action, host, self._on_their_way)
        if not (host and approval and approval.state != requests.PENDING):
            task, (approval, is_new) = await self._edit(
                key, lambda old: requests.ask(old, action, host, self._on_their_way)
            )
            if is_new:
                self._reports.requested(task, approval)
        if approval.state != requests.PENDING:
            return approval
        with self._reports.waiting.track_inprogress():
            return await guest.wait(self._until_decided(key, approval.id))

    async def _until_decided(self, key: Key, id: str) -> Approval:
        async with aclosing(self._records.follow(ax.Task, key.atespace, key.name)) as states:
            async for record in states:
                if not (
                    same := [each for each in record.intent.approvals if each.id == id] if record else []
                ):
                    break
                if same[0].state != requests.PENDING:
                    return same[0]
        raise NotFound(f"request {id} ended with no decision")

    async def _delivered(self, key: Key, id: str, is_read: bool) -> None:
        try:
            if is_read:
                change = if_present(partial(requests.mark_used, id=id))
                await self._records.edit(ax.Task, key.atespace, key.name, change, "touched")
        finally:
            self._on_their_way.remove(id)

    async def _get(self, key: Key) -> TaskRecord:
        if record := await self._records.get(ax.Task, key.atespace, key.name):
            return record
        raise key.not_found()

    async def _edit(self, key: Key, change: Callable[[TaskRecord], T]) -> tuple[TaskRecord, T]:
        """Change the record in place. Returns it, and what `change` returned for the write that succeeded."""
        results: list[T] = []

        def edit(record: TaskRecord) -> TaskRecord:
            results.append(change(record))
            return record

        if saved := await self._records.edit(ax.Task, key.atespace, key.name, if_present(edit), "touched"):
            return saved, results[-1]
        raise key.not_found()
