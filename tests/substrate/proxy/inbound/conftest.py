"""A router on loopback, with real servers in place of actors."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import uvloop

from substrate.errors import NotFound, PermissionDenied, Unauthenticated
from substrate.net.sockets import SocketStream
from substrate.proxy.inbound.router import Router
from substrate.proxy.interfaces import Connection


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


class Cluster:
    """The router's connector and authorizer, and a client's view of it."""

    def __init__(self):
        self.actors = {}  # ATESPACE/NAME to a port, or to the error that waking it raises.
        self.connects = []
        self.open = 0
        self.awake = asyncio.Event()
        self.awake.set()
        self.router = Router(self, self)
        self.cleanups = []

    @asynccontextmanager
    async def admit(self, token, atespace):
        if token != "secret":
            raise Unauthenticated("the token is wrong")
        if atespace == "other":
            raise PermissionDenied("not your atespace")
        yield

    @asynccontextmanager
    async def connect(self, atespace, name, port=0, seen_rollbacks=None, id=""):
        self.connects.append((atespace, name, port))
        found = self.actors.get(f"{atespace}/{name}", NotFound(f"no actor {name}"))
        if isinstance(found, Exception):
            raise found
        self.open += 1
        try:
            await self.awake.wait()
            stream = SocketStream(*await asyncio.open_connection("127.0.0.1", found))
            try:
                yield Connection(stream, "cached", 2)
            finally:
                self.cleanups.append(asyncio.create_task(stream.close()).cancel)
        finally:
            self.open -= 1

    async def listen(self, handle, **options):
        server = await asyncio.start_server(handle, "127.0.0.1", 0, **options)
        self.cleanups.append(server.close)
        return server.sockets[0].getsockname()[1]

    async def script(self, act, name="a"):
        """An actor that runs `act(head, reader, writer)` for each request, then closes."""

        async def handle(reader, writer):
            try:
                await act(await reader.readuntil(b"\r\n\r\n"), reader, writer)
            finally:
                writer.close()

        self.actors[f"default/{name}"] = await self.listen(handle)

    async def canned(self, reply, name="a"):
        heads = []

        async def act(head, reader, writer):
            heads.append(head)
            writer.write(reply)

        await self.script(act, name)
        return heads

    def headers(self, actor="a"):
        return {"ate-target-actor": actor, "ate-token": "secret"}

    def head(self, *lines, start="GET / HTTP/1.1"):
        routing = ["Host: example.test", "ate-target-actor: a", "ate-token: secret"]
        return "\r\n".join([start, *routing, *lines, "", ""]).encode()

    async def dial(self, data=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        self.cleanups.append(writer.transport.abort)
        writer.write(data)
        return reader, writer

    async def until(self, condition):
        async with asyncio.timeout(10):
            while not condition():
                await asyncio.sleep(0.005)


@pytest.fixture
async def cluster(caplog):
    cluster = Cluster()
    cluster.port = await cluster.listen(cluster.router.handle)
    cluster.url = f"http://127.0.0.1:{cluster.port}"
    yield cluster
    await cluster.router.close()
    for cleanup in cluster.cleanups:
        cleanup()
    assert cluster.open == 0
    assert not [
        record
        for record in caplog.get_records("call")
        if record.name in ("asyncio", "substrate.proxy.inbound.router", "substrate.system.background")
    ]
