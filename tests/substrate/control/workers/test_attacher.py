import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

from scheduler import ActivationId, Actor, Event, State, Unreachable
from scheduler.views import ResidentView
from substrate.control.streams.sessions import Sessions
from substrate.control.workers import attacher
from substrate.control.workers.attacher import SessionAttacher
from substrate.control.workers.links import WorkerLinks
from substrate.errors import ConnectionLost


async def test_a_parked_session_is_attached_when_the_answer_to_its_wake_was_lost(monkeypatch):
    actor = Actor("id", "default", "a", b"", 0, 0.0, state=State.RUNNING, worker="w", epoch=2)
    resident = ResidentView(actor.id, actor.atespace, actor.name, actor.state, frozen=False)

    async def get_by_id(_):
        return actor

    workers = [SimpleNamespace(info=SimpleNamespace(id="w"), residents=[resident])]
    scheduler = SimpleNamespace(
        workers=lambda: workers,
        get_by_id=get_by_id,
        is_current=lambda _: True,
        wake_for_data=lambda *_, **__: None,
    )
    sessions, heard = Sessions(scheduler, None), asyncio.Queue()
    session = sessions.attach(ActivationId("w", actor.id, 1), actor.incarnation, lambda _: None)
    stream = session.open({"op": "exec"})
    sessions.park(session)

    async def dial(_):
        return SimpleNamespace(transmitter=lambda activation_id: lambda _: heard.put_nowait(activation_id))

    links = WorkerLinks(b"", scheduler, sessions, None)
    monkeypatch.setattr(links, "_dial", dial)
    running = asyncio.create_task(SessionAttacher(scheduler, sessions, links).run())
    try:
        activation_id = await asyncio.wait_for(heard.get(), 10)
    finally:
        running.cancel()
    assert activation_id.epoch == 2 and stream in sessions.find(activation_id).streams.values()


async def test_residents_are_listed_once_and_then_attached_only_when_they_lose_their_session(monkeypatch):
    monkeypatch.setattr(attacher, "RECONCILE_SECONDS", 0)
    actor = Actor("id", "default", "a", b"", 0, 0.0, state=State.RUNNING, worker="w", epoch=2)
    scheduler = Mock(workers=Mock(return_value=[]), get_by_id=AsyncMock(return_value=actor))
    sessions, heard = Sessions(scheduler, None), asyncio.Queue()
    link = SimpleNamespace(transmitter=lambda _: heard.put_nowait)
    links = Mock(get=AsyncMock(side_effect=[link, Unreachable("it does not answer"), link]))
    running = asyncio.create_task(SessionAttacher(scheduler, sessions, links).run())
    try:
        sessions.on_event(Event("woke", actor))
        await asyncio.wait_for(heard.get(), 10)
        sessions.end(actor.id, ConnectionLost("the link was lost"))
        await asyncio.wait_for(heard.get(), 10)
    finally:
        running.cancel()
    assert sessions.is_attached(actor.id) and not sessions.unattached
    assert scheduler.workers.call_count == 1
