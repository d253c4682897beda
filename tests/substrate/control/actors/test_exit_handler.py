"""A guest says once that its command has ended, so no order of events may cost that notice."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from scheduler import Actor, State, SuspendFailed
from substrate.control.actors import exit_handler
from substrate.control.actors.events import Events
from substrate.control.streams.sessions import Sessions
from substrate.model import actor_status
from substrate.proto.control_pb2 import ActorSpec

SPEC = ActorSpec(command=["true"], job=True).SerializeToString()


class OneJob:
    """Stands for the scheduler. Each run of the job exits with the number of its incarnation."""

    def __init__(self):
        self.actor = Actor("id", "default", "job", SPEC, 0, 0.0, state=State.RUNNING)
        self.saves = self.failing_saves = 0
        self.events = asyncio.Queue()
        self.exit_handler = exit_handler.ExitHandler(self, Events(self.events.put_nowait))
        self.sessions = Sessions(self, self.exit_handler.on_exit)

    def change(self, **fields):
        self.actor = replace(self.actor, **fields)

    async def exit(self, streams=()):
        session = SimpleNamespace(actor="id", incarnation=self.actor.incarnation, streams=streams)
        self.sessions.noticed(session, {"exit": self.actor.incarnation})
        await asyncio.sleep(0)

    async def announced(self):
        return (await asyncio.wait_for(self.events.get(), 10)).detail

    async def get_by_id(self, id):
        return self.actor

    async def suspend(self, id, explicit):
        self.saves += 1
        if self.saves <= self.failing_saves:
            raise SuspendFailed("the store is away")
        self.change(
            state=State.SUSPENDED,
            boot=False,
            annotations={actor_status.EXIT_CODE: str(self.actor.incarnation)},
        )


@pytest.fixture
async def job():
    yield (job := OneJob())
    await job.exit_handler.background.cancel()


async def test_a_run_that_ends_while_the_last_one_closes_its_connections_is_heard(job):
    await job.exit(streams=["open"])
    job.change(incarnation=2)
    await job.exit()
    assert await job.announced() == "with code 2"


async def test_a_run_that_ends_while_the_last_one_retries_its_save_is_heard(job):
    job.failing_saves = 1
    await job.exit()
    job.change(incarnation=2)
    await job.exit()
    assert await job.announced() == "with code 2"


async def test_a_boot_that_ends_before_it_is_recorded_is_not_taken_for_the_last_run(job):
    job.change(state=State.RESUMING, incarnation=2, annotations={actor_status.EXIT_CODE: "1"})
    await job.exit()
    job.change(state=State.RUNNING, boot=True)
    assert await job.announced() == "with code 2"


async def test_a_finished_job_that_is_woken_is_not_saved_again(job):
    job.change(state=State.RESUMING, annotations={actor_status.EXIT_CODE: "1"})
    await job.exit()
    job.change(state=State.RUNNING)
    await asyncio.sleep(0.3)
    assert not job.saves and job.events.empty()
