"""Images of several layers, named images and the built-in ones, on a real cluster."""

import json
import os
import secrets
import struct

import grpc
import pytest

import substrate
from bench import layers as benchmark
from snapshot import open_store
from substrate.images import ImageCache
from substrate.proto import control_pb2 as pb
from substrate.proto.control_pb2_grpc import ControlStub
from tests.support.images import hard_link
from tests.support.registry import build_image, entry, layer, shell_layer
from tests.support.runsc import is_oldest_runsc
from tests.system.test_tenants import Tenant


@pytest.fixture
def put(cluster, atespace):
    with cluster.endpoint.channel() as channel:
        yield lambda **fields: ControlStub(channel).PutImage(
            pb.PutImageRequest(atespace=atespace, **fields), metadata=cluster.endpoint.metadata
        )


def shell(box, script, **options):
    done = box.exec(["bash", "-ec", script], **options)
    assert done.exit_code == 0, done.stderr
    return done.stdout.decode().split()


def test_a_high_stack_shows_the_same_files_after_a_wake(client, tmp_path):
    stack = [
        shell_layer(),
        layer({"workspace/gone": b"", "workspace/kept": b"1", "data/gone": b"", "old": b"linked"}),
        layer(
            {"workspace/.wh.gone": b"", "data/.wh..wh..opq": b"", "data/new": b""}, hard_link("new", "old")
        ),
        *(layer({"workspace/top": b"%d" % number}) for number in range(110)),
    ]
    box = client.create(image=build_image(stack).save(tmp_path / "image.tar"))
    look = "ls /data; ls /workspace; cat /new; echo; cat /workspace/top"
    assert shell(box, f"echo x > /workspace/mine; {look}") == ["new", "kept", "mine", "top", "linked", "109"]
    box.suspend()
    assert shell(box, look) == ["new", "kept", "mine", "top", "linked", "109"]


def test_images_on_one_base_take_the_disk_of_each_layer_once(cluster, client, tmp_path):
    (base := tmp_path / "base.tar").write_bytes(layer({f"lib/{n}": os.urandom(50_000) for n in range(40)}))
    own = [benchmark.own_layer(tmp_path, number, 3) for number in range(3)]
    use = benchmark.disk_use(client, open_store(str(cluster.home / "store")), tmp_path, base, own)
    assert 0.9 < use.store / use.store_baseline <= 1.2 and 0.9 < use.node / use.node_baseline <= 1.2


def test_a_name_works_until_it_is_deleted_and_its_image_stays_while_needed(cluster, client, put, tmp_path):
    def stored():
        return set((cluster.home / "store" / "images").iterdir())

    cluster.ax("gc")
    before, mark = stored(), secrets.token_hex(8)
    source = build_image([layer({"mark": mark.encode()})], cwd="/srv").save(tmp_path / "image.tar")
    put(base=source, name="team/app:v1")
    assert [(image.name, image.layers) for image in client.images()] == [("team/app:v1", 1)]
    assert "team/app:v1" in cluster.ax("get", "images", "-a", client.atespace).stdout
    box = client.create(image="ax.internal/team/app:v1")
    assert box.read_file("/mark") == mark.encode() and box.info().spec.cwd == "/srv"
    box.suspend()

    cluster.ax("delete", "image", "ax.internal/team/app:v1", "-a", client.atespace)
    with pytest.raises(substrate.ImageError, match=r"has no image ax\.internal/team/app:v1"):
        client.create(image="ax.internal/team/app:v1")
    with pytest.raises(substrate.NotFound):
        client.delete_image("team/app:v1")
    cluster.ax("gc")
    assert client.atespace not in cluster.ax("check", check=False).stdout
    assert box.read_file("/mark") == mark.encode()
    box.delete()
    assert "Images:" in cluster.ax("gc").stdout and stored() <= before
    assert client.create(image=source).read_file("/mark") == mark.encode()


def test_a_task_and_a_template_name_an_image(cluster, client, put):
    put(name="app", config=pb.ImageConfig(env={"MARK": "named"}, cmd=["sleep", "60"]))
    client.create_template("app", image="ax.internal/app")
    task = {"apiVersion": "ax.io/v1alpha1", "kind": "Task", "metadata": {"name": "job"}}
    task["spec"] = {"image": "ax.internal/app", "command": ["printenv", "MARK"]}
    cluster.ax("apply", "-f", "-", "-a", client.atespace, input=json.dumps(task))
    cluster.ax("wait", "task", "job", "-a", client.atespace)
    assert cluster.ax("logs", "job", "-a", client.atespace).stdout == "named\n"
    cluster.ax("delete", "task", "job", "-a", client.atespace)
    client.delete_image("app")
    assert shell(client.create(template="app"), "echo $MARK") == ["named"]


def test_an_atespace_cannot_reach_anothers_image(cluster, client, put):
    image = put(base="ax.internal/default", name="private", cache_key="a" * 64)
    tenant = Tenant(cluster, other := f"{client.atespace}-b")
    with tenant.channel, tenant.client, cluster.connect(other) as administrator:
        assert tenant.client.images() == []
        for reference in ("ax.internal/private", image.reference):
            for caller in (tenant.client, administrator):
                with pytest.raises(substrate.ImageError, match="has no image"):
                    caller.create(image=reference)
            tenant.refusal(
                tenant.control.ResolveImage, pb.ImageRequest(atespace=client.atespace, reference=reference)
            )
        by_digest = pb.CreateActorRequest(atespace=other, spec=pb.ActorSpec(image_digest=image.digest))
        for method, request, metadata, message in (
            (
                "PutImage",
                pb.PutImageRequest(atespace=other, base=image.reference),
                tenant.metadata,
                "has no image",
            ),
            (
                "GetCachedImage",
                pb.ImageRequest(atespace=other, reference="a" * 64),
                tenant.metadata,
                "no cached",
            ),
            ("CreateActor", by_digest, cluster.endpoint.metadata, "has no image"),
        ):
            with pytest.raises(grpc.RpcError, match=message):
                getattr(tenant.control, method)(request, metadata=metadata)
        own = tenant.control.PutImage(
            pb.PutImageRequest(atespace=other, name="private"), metadata=tenant.metadata
        )
        assert own.digest != image.digest
        tenant.client.create(image="ax.internal/private").delete()


def test_bad_names_are_refused(client, put):
    for name, message in (
        ("App", "not an image name"),
        ("a:b:c", "not an image name"),
        ("default", "built in"),
    ):
        with pytest.raises(grpc.RpcError, match=message):
            put(name=name)
    with pytest.raises(substrate.InvalidArgument, match="not a digest"):
        client.create(image="ax.internal/app@sha256:12")


def test_the_base_image_has_a_user_with_sudo(client):
    assert (
        client.create(image="ax.internal/default").info().spec.image_digest
        == client.create().info().spec.image_digest
    )
    script = """
        whoami; touch ~/mine /code/a /usr/local/bin/a; ! touch /etc/a
        sudo touch /etc/a; sudo id -u; A=1 sudo -E B=2 bash -c 'echo $A$B'; A=1 sudo bash -c 'echo "<$A>"'
        sudo -u nobody whoami; sudo -i pwd; sudo printenv SUDO_USER; sudo -u nobody sudo true || echo refused
        A=3 LC_X=4 sudo --preserve-env=A -s echo '$A$LC_X' 'a;b'; sudo --bad 2>&1 | grep -o usage
    """
    box = client.create(image="ax.internal/base", user="user")
    assert shell(box, script) == [
        "user",
        "0",
        "12",
        "<>",
        "nobody",
        "/root",
        "user",
        "refused",
        "34",
        "a;b",
        "usage",
    ]


def test_a_programs_file_capabilities_work_less_those_that_no_sandbox_has(client, tmp_path):
    if not client.cluster().image_users:
        pytest.skip("it needs root, or subordinate ids")
    dac_override, ipc_lock = 1 << 1, 1 << 14
    given = struct.pack("<5I", 0x02000001, dac_override | ipc_lock, 0, 0, 0)
    headers = {"SCHILY.xattr.security.capability": given.decode(errors="surrogateescape")}
    cat = (ImageCache().default().rootfs / "usr/bin/cat").read_bytes()
    files = layer({}, entry("opt/cat", cat, uid=7, pax_headers=headers), entry("secret", b"seen", mode=0o600))
    box = client.create(image=build_image([shell_layer(), files]).save(tmp_path / "image.tar"), user="1000")
    show = "import os; print(os.getxattr('/opt/cat', 'security.capability')[4:8].hex())"
    assert shell(box, f'/.ax/bin/python3 -c "{show}"') == ["02000000"]
    # The oldest runsc starts the program without them.
    assert shell(box, "cat /secret || /opt/cat /secret || echo refused") == [
        "refused" if is_oldest_runsc() else "seen"
    ]
