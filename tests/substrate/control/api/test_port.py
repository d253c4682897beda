import asyncio
import socket
from contextlib import suppress

import grpc
import httpx
import pytest

from substrate.control.api import port as port_module
from substrate.control.api.port import HTTP2_PREFACE, ApiPort
from substrate.proxy.inbound import pending

EMPTY_SETTINGS = bytes.fromhex("000000 04 00 00000000")


@pytest.fixture
async def start(tmp_path):
    fronts = []

    async def start(name, healthy=lambda: True):
        fronts.append(front := ApiPort(tmp_path / name, healthy))
        sock = socket.create_server(("127.0.0.1", 0))
        port = sock.getsockname()[1]
        await front.listen(sock, None, pending.PendingConnections(1))
        return front, port

    yield start
    for front in fronts:
        await front.close()


@pytest.fixture
async def grpc_servers(tmp_path):
    """Two servers, `a` and `b`, that append their name to a message."""
    servers = []
    for name in (b"a", b"b"):

        async def sign(request, context, name=name):
            return request + name

        servers.append(server := grpc.aio.server())
        methods = {"Sign": grpc.unary_unary_rpc_method_handler(sign)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("T", methods)])
        server.add_insecure_port(f"unix:{tmp_path / name.decode()}")
        await server.start()
    yield
    for server in servers:
        await server.stop(0)


async def test_healthz_is_answered_locally(start):
    healthy = True
    front, port = await start("a", lambda: healthy)
    front.forward_to(("127.0.0.1", (await start("b"))[1], None))
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        reply = await client.get("/healthz?probe=1")
        assert (reply.status_code, reply.text) == (200, "ok\n")
        assert (await client.head("/healthz")).status_code == 200
        assert (await client.get("/")).status_code == 404
        assert (await client.post("/healthz", content=bytes(1 << 20))).status_code == 404
        healthy = False
        assert (await client.get("/healthz")).status_code == 503


async def test_grpc_follows_the_leader(start, grpc_servers):
    front, port = await start("a")
    _, leader = await start("b")
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        sign = channel.unary_unary("/T/Sign")
        assert await sign(bytes(3 << 20)) == bytes(3 << 20) + b"a"
        for address, name in [(("127.0.0.1", leader, None), b"b"), (None, b"a")]:
            front.forward_to(address)
            await channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
            assert await sign(b"", wait_for_ready=True) == name


async def test_a_preface_in_pieces_is_relayed_with_back_pressure(start, tmp_path):
    accepted = asyncio.Future()
    server = await asyncio.start_unix_server(lambda *ends: accepted.set_result(ends), tmp_path / "a")
    _, writer = await asyncio.open_connection("127.0.0.1", (await start("a"))[1])
    for piece in (HTTP2_PREFACE[:1], HTTP2_PREFACE[1:20], HTTP2_PREFACE[20:]):
        writer.write(piece)
        await asyncio.sleep(0.01)
    writer.write(bytes(32 << 20))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(writer.drain(), 0.3)
    writer.close()
    reader, far_writer = await accepted
    assert await reader.read() == HTTP2_PREFACE + bytes(32 << 20)
    far_writer.close()
    server.close()


@pytest.mark.parametrize(
    ("opening", "reply"), [(b"PRI", b""), (HTTP2_PREFACE, b""), (b"nonsense\r\n\r\n", b"HTTP/1.1 400")]
)
async def test_connections_that_go_nowhere_are_closed(start, monkeypatch, opening, reply):
    monkeypatch.setattr(port_module, "OPENING_SECONDS", 0.2)
    reader, writer = await asyncio.open_connection("127.0.0.1", (await start("missing"))[1])
    writer.write(opening)
    assert (await reader.read())[:12] == reply
    writer.close()


@pytest.mark.parametrize("through_follower", [False, True])
async def test_idle_clients_with_no_token_give_way(start, tmp_path, monkeypatch, through_follower):
    monkeypatch.setattr(pending, "MAX_PENDING", 4)
    monkeypatch.setattr(port_module, "MAX_CONNECTIONS", 8)
    leader, port = await start("a")
    if through_follower:
        follower, follower_port = await start("b")
        follower.forward_to(("127.0.0.1", port, None))
        port = follower_port

    async def sign_in(request, context):
        leader.authenticated(context.peer())
        return context.peer().encode()

    server = grpc.aio.server()
    methods = {"SignIn": grpc.unary_unary_rpc_method_handler(sign_in)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("T", methods)])
    server.add_insecure_port(f"unix:{tmp_path / 'a'}")
    await server.start()
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    early, late = (grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) for _ in range(2))
    async with early, late, httpx.AsyncClient(trust_env=False) as http:
        connection = await early.unary_unary("/T/SignIn")(b"")
        idle = []
        for _ in range(20):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(HTTP2_PREFACE + EMPTY_SETTINGS)
            assert await reader.read(9)
            idle.append((reader, writer))
        for reader, _ in idle[:-4]:
            with suppress(ConnectionError):
                await asyncio.wait_for(reader.read(), 10)
        assert (await http.get(f"http://127.0.0.1:{port}/healthz")).status_code == 200
        assert await late.unary_unary("/T/SignIn")(b"") != connection
        assert await early.unary_unary("/T/SignIn")(b"") == connection
    for _, writer in idle:
        writer.close()
    await server.stop(0)
