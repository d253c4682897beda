from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from scheduler import ActivationId, Actor, Gone
from substrate.control.streams.sessions import Sessions
from substrate.control.workers.fleet import Fleet


async def test_a_sandbox_that_is_lost_while_it_boots_is_gone_for_the_reason_that_its_worker_gave():
    activation_id, reason = ActivationId("w", "id", 1), "it ended: signal 9"
    scheduler = Mock(get_by_id=AsyncMock(return_value=Actor("id", "default", "a", b"", 0, 0.0)))
    sessions, links = Sessions(scheduler, None), AsyncMock()
    links.get.return_value = Mock(call=AsyncMock())

    async def prepare(session, *_, booted):
        stream = session.open({"op": "boot"})
        sessions.lose(activation_id, reason)
        await stream.read()

    fleet = Fleet(scheduler, links, sessions, SimpleNamespace(prepare=prepare), None, None, None, AsyncMock())
    with pytest.raises(Gone) as raised:
        await fleet.start(SimpleNamespace(activation_id=activation_id, spec=b"", incarnation=1))
    assert str(raised.value) == reason
