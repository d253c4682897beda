"""An edit that arrives between a controller's read of a Task and its write, at the end of an attempt."""

import asyncio

import pytest
from redis.asyncio import Redis

from ax_api.controller import retries
from ax_api.controller.attempt import Attempt, Superseded
from ax_api.controller.reconcile import Reconciler
from ax_api.proto import ax_pb2 as ax
from ax_api.resources import edits, status, timers
from ax_api.resources.control import UID_LABEL
from ax_api.resources.records import Records
from ax_api.team import requests
from substrate.proto import control_pb2 as pb


class Control:
    def __init__(self, actor):
        self.actor = actor

    async def GetActor(self, ref):
        return self.actor


async def after_a_crossed_ending(redis_url, spec, facts):
    """The stored Task, after the attempt that the edit crossed and the one that the edit queued."""
    running = edits.replace_task(None, ax.Task(metadata={"name": "a"}, spec=spec))
    progress = running.progress
    progress.boot, progress.actor_id = edits.boot_fingerprint(running.resource.spec), "id"
    progress.synced = progress.obeyed = 0
    retries.follow_requests(running, progress.boot)
    status.set_phase(running.resource.status, status.RUNNING, "TaskRunning", ready=True)
    control = Control(pb.Actor(id="id", labels={UID_LABEL: running.intent.uid}, **facts))

    def ask(record):
        requests.ask(record, "deploy", "", ())
        return record

    async with Redis.from_url(redis_url) as redis:
        records = Records(redis)

        def reconcile(record):
            return Reconciler(Attempt(record, records, asyncio.Semaphore()), None, control, None, ()).run()

        read = await records.edit(ax.Task, "default", "a", lambda _: running)
        await records.edit(ax.Task, "default", "a", ask)
        with pytest.raises(Superseded):
            await reconcile(read)
        await reconcile(await records.get(ax.Task, "default", "a"))
        return await records.get(ax.Task, "default", "a")


async def test_a_retry_keeps_its_timer(redis_url, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", retries.LONGEST_PAUSE_SECONDS)
    record = await after_a_crossed_ending(redis_url, {"retries": 1}, {"exit_code": 1})
    assert (status.reason(record.resource.status), record.progress.failures) == ("BackOff", 1)
    assert timers.earliest(record) == record.progress.retry_at


async def test_a_platform_fault_is_counted_once(redis_url):
    record = await after_a_crossed_ending(redis_url, {}, {"stopped_by_state_loss": True})
    assert (record.resource.status.phase, record.resource.status.platform_faults) == (status.FAILED, 1)
