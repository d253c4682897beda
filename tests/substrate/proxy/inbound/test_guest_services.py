"""Calls of AX's guest services, on their way from the router or a follower to the leader's API."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import grpc
import pytest

from substrate.control.api.passing_on import LeaderCalls
from substrate.proto import control_pb2 as pb
from substrate.proxy.inbound.guest_services import GuestServices, local_api
from substrate.proxy.inbound.router import Router

PATH = "/ateenv.v1alpha.ProcessService/GetProcess"


@asynccontextmanager
async def serving(socket, method, path=PATH, handler=grpc.unary_unary_rpc_method_handler):
    server, (_, service, name) = grpc.aio.server(), path.split("/")
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {name: handler(method)})])
    server.add_insecure_port(f"unix:{socket}")
    await server.start()
    try:
        yield
    finally:
        await server.stop(0)


async def echo(request, context):
    headers = dict(context.invocation_metadata())
    return f"{headers.get('ate-target-actor')} {headers.get('authorization')}".encode()


async def ask(address, headers):
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        return await channel.unary_unary(PATH)(b"", metadata=tuple(headers.items()), timeout=30)


async def test_the_router_checks_a_token_before_it_looks_for_the_task(cluster, tmp_path):
    looked_for = []

    async def find(atespace, name, id):
        looked_for.append((atespace, name))
        return SimpleNamespace(spec=pb.ActorSpec(port=80, metadata_port=80).SerializeToString())

    router = Router(
        cluster, cluster, guest_services=GuestServices(find, partial(local_api, tmp_path / "api"))
    )
    address = f"127.0.0.1:{await cluster.listen(router.handle)}"
    async with serving(tmp_path / "api", echo):
        for headers in (cluster.headers("other/a"), cluster.headers() | {"ate-token": "wrong"}):
            with pytest.raises(grpc.RpcError):
                await ask(address, headers)
        assert not looked_for
        assert await ask(address, cluster.headers("s/a")) == b"s/a Bearer secret"
        assert await ask(address, {"ate-target-actor": "s/a"}) == b"s/a None"
        await router.close()


async def test_a_follower_passes_on_the_name_of_the_task(tmp_path):
    calls = LeaderCalls(tmp_path / "leader")

    async def pass_on(request, context):
        return await calls.call(PATH, "unary_unary", request, context)

    async with serving(tmp_path / "leader", echo), serving(tmp_path / "follower", pass_on):
        calls.leader_changed(another_leads=True)
        headers = {"ate-target-actor": "s/a", "authorization": "Bearer t"}
        assert await ask(f"unix:{tmp_path / 'follower'}", headers) == b"s/a Bearer t"
        calls.leader_changed(another_leads=False)
        await asyncio.sleep(0)  # The channel closes.


async def test_an_upload_that_is_cut_at_a_follower_is_not_complete_at_the_leader(tmp_path):
    upload = "/ateenv.v1alpha.FileSystemService/WriteFile", grpc.stream_unary_rpc_method_handler
    calls, steps = LeaderCalls(tmp_path / "leader"), asyncio.Queue()

    async def write(requests, context):  # As FileSystemService.WriteFile does.
        outcome = "cut"
        try:
            async for request in requests:
                steps.put_nowait(request)
            await context.send_initial_metadata(())
            outcome = "complete"
            return b"written"
        finally:
            steps.put_nowait(outcome)

    async def pass_on(requests, context):
        return await calls.call(upload[0], "stream_unary", requests, context)

    async with (
        asyncio.timeout(60),
        serving(tmp_path / "leader", write, *upload),
        serving(tmp_path / "follower", pass_on, *upload),
        grpc.aio.insecure_channel(f"unix:{tmp_path / 'follower'}") as channel,
    ):
        calls.leader_changed(another_leads=True)
        for _ in range(40):
            call = channel.stream_unary(upload[0])()
            await call.write(b"half")
            assert await steps.get() == b"half"
            call.cancel()
            assert await steps.get() == "cut"
        assert await channel.stream_unary(upload[0])(iter([b"all"])) == b"written"
        calls.leader_changed(another_leads=False)
        await asyncio.sleep(0)
