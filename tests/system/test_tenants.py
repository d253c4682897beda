"""Tokens that are limited to an atespace, on the shared cluster."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import grpc
import httpx
import pytest
import redis
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import substrate
from ax_api.proto import ax_pb2 as ax
from ax_api.proto.ax_pb2_grpc import AXStub
from substrate.cluster.redis_server import RedisServer
from substrate.proto import control_pb2 as pb
from substrate.proto.control_pb2_grpc import ControlStub

FOR_ANY_TOKEN = {"GetCluster", "ListWorkers", "ResolveImage"}
SERVER = ["python3", "-m", "http.server", "8000"]


class Tenant:
    def __init__(self, cluster, atespace):
        self.atespace, self.name, self._cluster = atespace, f"k-{secrets.token_hex(3)}", cluster
        self.channel = cluster.endpoint.channel()
        self.control = ControlStub(self.channel)
        asked = pb.Token(atespace=atespace, name=self.name)
        self.token = self.control.CreateToken(asked, metadata=cluster.endpoint.metadata).secret
        self.metadata = (("authorization", f"Bearer {self.token}"),)
        self.client = substrate.connect(cluster.endpoint.server, token=self.token, atespace=atespace)

    def revoke(self):
        ref = pb.Ref(atespace=self.atespace, name=self.name)
        self.control.RevokeToken(ref, metadata=self._cluster.endpoint.metadata)

    def refusal(self, method, request):
        with pytest.raises(grpc.RpcError) as failure:
            method(request, metadata=self.metadata)
        assert failure.value.code() == grpc.StatusCode.PERMISSION_DENIED, failure.value
        return failure.value.details()


@pytest.fixture
def tenant(cluster, client):
    made = Tenant(cluster, client.atespace)
    with made.channel, made.client:
        yield made


def methods_of(channel):
    """Of every service that the server says it has."""
    database = ProtoReflectionDescriptorDatabase(channel)
    names = [name for name in database.get_services() if not name.startswith("grpc.")]
    assert {"substrate.v1.Control", ax.DESCRIPTOR.services_by_name["AX"].full_name} < set(names)
    pool = descriptor_pool.DescriptorPool(database)
    return [method for name in names for method in pool.FindServiceByName(name).methods]


def aimed_at(atespace, message):
    for field in message.DESCRIPTOR.fields:
        if field.name in ("atespace", "name"):
            setattr(message, field.name, atespace if field.name == "atespace" else "thing")
        elif field.name in (
            "actor",
            "start",
            "file",
            "process",
            "metadata",
            "task",
            "gateway",
            "workspace",
            "model",
        ):
            aimed_at(atespace, getattr(message, field.name))
        elif field.name == "tasks":
            aimed_at(atespace, message.tasks.add())
    return message


def name_of(method):
    """Some of the guest services' methods have the names of Control's."""
    return method.full_name if method.full_name.startswith("ateenv.") else method.name


def status_of(channel, method, atespace, metadata):
    request = aimed_at(atespace, message_factory.GetMessageClass(method.input_type)()).SerializeToString()
    call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
    metadata = (*metadata, ("ate-target-actor", f"{atespace}/thing"))  # The guest services read it.
    try:
        list(call(iter([request]), metadata=metadata, timeout=30))
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def test_every_method_refuses_a_missing_wrong_foreign_or_revoked_token(tenant):
    methods = methods_of(tenant.channel)

    def answers(atespace, metadata):
        return {name_of(each): status_of(tenant.channel, each, atespace, metadata) for each in methods}

    assert set(answers("other", ()).values()) == {"UNAUTHENTICATED"}
    assert set(answers("other", (("authorization", "Bearer axt_wrong"),)).values()) == {"UNAUTHENTICATED"}
    for atespace in ("other", "", "*"):
        allowed = {name for name, code in answers(atespace, tenant.metadata).items() if code == "OK"}
        assert allowed == FOR_ANY_TOKEN
    undenied = {
        name for name, code in answers("other", tenant.metadata).items() if code != "PERMISSION_DENIED"
    }
    assert undenied == FOR_ANY_TOKEN
    for method in methods:
        if "Token" in method.name:
            assert status_of(tenant.channel, method, tenant.atespace, tenant.metadata) == "PERMISSION_DENIED"
    tenant.revoke()
    assert set(answers(tenant.atespace, tenant.metadata).values()) == {"UNAUTHENTICATED"}


def test_a_tenant_works_at_home_and_sees_nothing_of_others(cluster, tenant):
    with cluster.connect(f"{tenant.atespace}-b") as other, other.create("theirs") as theirs:
        theirs.resume()
        own = tenant.client.create("own", command=SERVER, port=8000)
        assert own.request("GET", "/").status_code == 200
        assert [each.name for worker in tenant.client.workers() for each in worker.residents] == ["own"]
        shown = tenant.client.cluster()
        assert shown.router_port and not (shown.store or shown.pid or shown.actors_by_state)

        headers = {"ate-target-actor": f"{other.atespace}/theirs", "ate-token": tenant.token}
        assert (
            httpx.get(f"http://{cluster.addresses['router']}", headers=headers, trust_env=False).status_code
            == 403
        )

        mark = pb.CheckpointRef(actor=pb.Ref(atespace=other.atespace, name="theirs"), id=theirs.checkpoint())
        seeded = pb.CreateActorRequest(
            atespace=tenant.atespace, spec=pb.ActorSpec(seeds={"/workspace": mark})
        )
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            tenant.control.CreateActor(seeded, metadata=tenant.metadata)


def test_revoking_ends_open_streams_and_requests(cluster, tenant):
    slow = (
        "import socket, time\n"
        "server = socket.create_server(('', 8000))\n"
        "while not (peer := server.accept()[0]).recv(999): pass\n"
        "peer.sendall(b'HTTP/1.1 200 OK\\r\\ncontent-length: 9\\r\\n\\r\\na'); time.sleep(200)"
    )
    box, began = tenant.client.create(command=["python3", "-c", slow], port=8000), Event()
    watch = tenant.control.WatchActors(pb.ListRequest(atespace=tenant.atespace), metadata=tenant.metadata)
    next(watch)
    with ThreadPoolExecutor() as pool, box.stream("GET", "/") as reply:
        command = pool.submit(box.exec, ["sh", "-c", "echo; sleep 200"], on_stdout=lambda _: began.set())
        assert began.wait(60)
        tenant.revoke()
        with pytest.raises(substrate.Unauthenticated, match="revoked"):
            command.result(60)
        with pytest.raises(grpc.RpcError, match="revoked"):
            list(watch)
        with pytest.raises((substrate.ConnectionLost, httpx.TransportError)):
            reply.read()


def test_a_tenant_cannot_borrow_the_servers_rights(cluster, client, tenant, tmp_path):
    control, atespace = tenant.control, tenant.atespace
    box = client.create()
    digest = control.ResolveImage(pb.ImageRequest(), metadata=tenant.metadata).digest
    for image in (f"oci-archive:{tmp_path}/image.tar", f"{cluster.endpoint.server}/private/app"):
        spec, task = pb.ActorSpec(image=image), ax.Task(metadata={"atespace": atespace, "name": "t"})
        task.spec.image = image
        ref = pb.Ref(atespace=atespace, name=box.name)
        tenant.refusal(control.ResolveImage, pb.ImageRequest(reference=image))
        tenant.refusal(control.CreateActor, pb.CreateActorRequest(atespace=atespace, spec=spec))
        tenant.refusal(control.CreateTemplate, pb.Template(atespace=atespace, name="t", spec=spec))
        tenant.refusal(control.UpdateActor, pb.UpdateActorRequest(actor=ref, restart_with=spec))
        tenant.refusal(AXStub(tenant.channel).UpdateTask, ax.UpdateTaskRequest(task=task))
    by_digest = pb.CreateActorRequest(atespace=atespace, spec=pb.ActorSpec(image_digest=digest))
    assert "image_digest" in tenant.refusal(control.CreateActor, by_digest)

    with pytest.raises(substrate.PermissionDenied, match="gVisor"):
        tenant.client.spawn(dict)
    with pytest.raises(substrate.PermissionDenied, match="gVisor"):
        tenant.client.get(client.spawn(dict).name).call.copy()


def test_the_command_makes_tokens_that_are_stored_hashed_and_audited(cluster, client):
    atespace = client.atespace
    token = cluster.ax("token", "create", "ci", "-a", atespace, "--image", "ghcr.io/team/*").stdout.strip()
    assert "ghcr.io/team/*" in cluster.ax("token", "list", "-a", atespace).stdout
    secret = ("create", "secret", "generic", "key", "--from-literal", "k=hunter2")
    cluster.ax(*secret, "-a", atespace, env={"AX_TOKEN": token})
    assert "limited to" in cluster.ax("gc", env={"AX_TOKEN": token}, check=False).stderr
    with redis.Redis.from_url(RedisServer(cluster.home / "redis").url) as records:
        assert token.encode() not in records.hget("{ax}:tokens", f"{atespace}/ci")
    cluster.ax("token", "revoke", "ci", "-a", atespace)

    text = (cluster.home / "logs/audit.log").read_text()
    assert token not in text and "hunter2" not in text
    entries = [json.loads(line) for line in text.splitlines() if atespace in line]
    assert [(each["caller"], each["method"], each.get("name"), each["outcome"]) for each in entries] == [
        ("admin", "CreateToken", "ci", "ok"),
        (f"{atespace}/ci", "PutSecret", "key", "ok"),
        (f"{atespace}/ci", "Collect", None, "PermissionDenied"),
        ("admin", "RevokeToken", "ci", "ok"),
    ]
