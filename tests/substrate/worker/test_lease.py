import asyncio

from scheduler import Resident, WorkerInfo
from substrate.link import messages
from substrate.server.streams.links import WorkerLink
from substrate.worker.slots import Slots, lease_clock


async def test_nothing_crosses_the_link_without_a_lease_and_nothing_is_dropped():
    slots, link = Slots(b"key", None, {}), WorkerLink(b"key", print)
    async with await asyncio.get_running_loop().create_server(slots.accept, "127.0.0.1") as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        await link.dial(WorkerInfo("id", "name", "node", 0, address, 1, 1), term=1)
        slots.extend_lease(lease_clock() + 60)
        assert await link.call(messages.ListResidents(), list[Resident]) == []

        slots.extend_lease(lease_clock())
        call = asyncio.create_task(link.call(messages.ListResidents(), list[Resident]))
        assert not (await asyncio.wait([call], timeout=0.2))[0]
        slots.extend_lease(lease_clock() + 60)
        assert await call == []
        link.close()
