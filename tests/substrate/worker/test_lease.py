import asyncio
import time
from types import SimpleNamespace

from scheduler import Resident, WorkerInfo
from substrate.control.workers.link import WorkerLink
from substrate.protocol import messages
from substrate.worker.command_handler import CommandHandler
from substrate.worker.lease import keep_lease, lease_clock
from substrate.worker.permits import Permits


async def test_nothing_crosses_the_link_without_a_lease_and_nothing_is_dropped():
    handler = CommandHandler(b"key", None, {}, None, Permits(2, 2), 1, 0, 1)
    link = WorkerLink(b"key", print, None)
    async with await asyncio.get_running_loop().create_server(handler.accept, "127.0.0.1") as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        await link.dial(WorkerInfo("id", "name", "node", 0, address, 1, 1), messages.Hello(1, 1.0, 60.0))
        handler.extend_lease(lease_clock() + 60)
        assert await link.call(messages.ListResidents(), list[Resident]) == []

        handler.extend_lease(lease_clock())
        call = asyncio.create_task(link.call(messages.ListResidents(), list[Resident]))
        assert not (await asyncio.wait([call], timeout=0.2))[0]
        handler.extend_lease(lease_clock() + 60)
        assert await call == []
        link.close()


async def test_the_lease_is_renewed_and_sandboxes_are_fenced_while_the_event_loop_is_blocked():
    answers, seen = iter([True] * 3 + [None] * 12 + [False]), []

    async def renew():
        if (answer := next(answers)) is None:
            raise ConnectionError("Redis is away")
        return answer

    async def open_lease():
        return SimpleNamespace(register=lambda: asyncio.sleep(0), renew=renew, duration=0.1, period=0.05)

    holder = SimpleNamespace(
        extend_lease=lambda _: seen.append("renewed"),
        fence=lambda: seen.append("fenced"),
        enforce_limits_if_late=lambda: seen.append("limits"),
    )
    keeping = asyncio.create_task(keep_lease(open_lease, holder))
    await asyncio.sleep(0)
    deadline = time.monotonic() + 30
    while (seen.count("renewed"), len(set(seen))) != (3, 3):
        assert time.monotonic() < deadline, seen
        time.sleep(0.01)
    await keeping
