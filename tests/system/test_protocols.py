"""The router and the API port, against real servers in sandboxes."""

import importlib
from pathlib import Path

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from websockets.sync.client import connect

from substrate.proto import control_pb2, control_pb2_grpc

WEBSOCKET = """
from websockets.sync.server import serve
def talk(socket):
    for number, message in enumerate(socket):
        socket.send(f"{number} {message}")
serve(talk, "127.0.0.1", 8080, ping_interval=None).serve_forever()
"""
GRPC_ECHO = """
import socket, h2.config, h2.connection, h2.events as events
listener = socket.create_server(("127.0.0.1", 8080))
while True:
    sock, _ = listener.accept()
    peer = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
    peer.initiate_connection()
    try:
        while data := sock.recv(65536):
            for event in peer.receive_data(data):
                if isinstance(event, events.RequestReceived):
                    head = [(":status", "200"), ("content-type", "application/grpc")]
                    peer.send_headers(event.stream_id, head)
                elif isinstance(event, events.DataReceived):
                    peer.send_data(event.stream_id, event.data)
                elif isinstance(event, events.StreamEnded):
                    peer.send_headers(event.stream_id, [("grpc-status", "0")], end_stream=True)
            sock.sendall(peer.data_to_send())
    except OSError:
        pass
"""


def serve(client, source, *packages):
    """An actor with copies of some pure Python packages, listening on 8080."""
    box = client.create(port=8080)
    for package in packages:
        box.upload(Path(importlib.import_module(package).__file__).parent, package)
    box.start(["python3", "-c", source])
    wait = "import socket, time\nwhile socket.socket().connect_ex(('127.0.0.1', 8080)): time.sleep(0.05)"
    assert box.exec(["python3", "-c", wait], timeout=60).exit_code == 0
    return box, {"ate-target-actor": f"{client.atespace}/{box.name}", "ate-token": client.endpoint.token}


def test_a_websocket_outlives_a_move(cluster, client):
    box, headers = serve(client, WEBSOCKET, "websockets")
    with connect(f"ws://{cluster.addresses['router']}", additional_headers=headers, proxy=None) as socket:
        for number, worker in enumerate(client.workers()):
            box.suspend()
            socket.send("hello")
            box.resume(worker=worker.name)
            assert socket.recv(30) == f"{number} hello"


def test_grpc_wakes_an_actor_and_streams(cluster, client):
    box, headers = serve(client, GRPC_ECHO, "h2", "hpack", "hyperframe")
    box.suspend()
    with grpc.insecure_channel(cluster.addresses["router"]) as channel:
        echo = channel.stream_stream("/test.Echo/Echo")
        assert list(echo(iter([b"one", b"two"]), metadata=tuple(headers.items()), timeout=60)) == [
            b"one",
            b"two",
        ]


def test_a_large_body_streams_through(client):
    actor = client.create(command=["python3", "-m", "http.server", "8080"], port=8080)
    actor.exec(["sh", "-c", "head -c 30000000 /dev/urandom > big"])
    assert actor.request("GET", "/big").content == actor.read_file("big")


def test_the_api_has_health_and_reflection(cluster):
    assert httpx.get(f"http://{cluster.endpoint.server}/healthz", trust_env=False).text == "ok\n"
    with cluster.endpoint.channel() as channel:
        checked = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service="substrate.v1.Control")
        )
        assert checked.status == health_pb2.HealthCheckResponse.SERVING
        assert "substrate.v1.Control" in ProtoReflectionDescriptorDatabase(channel).get_services()


@pytest.mark.parametrize("token", ["", "wrong"])
def test_the_api_and_the_router_demand_the_token(cluster, token):
    with cluster.endpoint.channel() as channel, pytest.raises(grpc.RpcError) as refused:
        metadata = (("authorization", f"Bearer {token}"),)
        control_pb2_grpc.ControlStub(channel).ListActors(control_pb2.ListRequest(), metadata=metadata)
    assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED
    headers = {"ate-target-actor": "default/any", "ate-token": token}
    assert (
        httpx.get(f"http://{cluster.addresses['router']}", headers=headers, trust_env=False).status_code
        == 401
    )


@pytest.mark.parametrize(
    ("target", "status", "cause"), [("default/nobody", 404, "nobody"), ("No_Good", 400, "No_Good")]
)
def test_the_router_names_a_bad_target(cluster, target, status, cause):
    headers = {"ate-target-actor": target, "ate-token": cluster.endpoint.token}
    reply = httpx.get(f"http://{cluster.addresses['router']}", headers=headers, trust_env=False)
    assert (reply.status_code, cause in reply.text) == (status, True)
