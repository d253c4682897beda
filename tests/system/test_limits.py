"""Actors that misbehave in small, bounded ways, beside one that must not notice. The cluster uses TLS."""

import os
import stat
import tarfile
import time
from contextlib import suppress
from resource import RLIMIT_NOFILE

import httpx
import psutil
import pytest

import substrate
from bench.chaos.rig import sandboxes_of
from bench.usage import sampled
from substrate.proto import control_pb2 as pb
from substrate.proto.control_pb2_grpc import ControlStub
from substrate.provision.cache import remove_tree
from substrate.worker.sandbox.gvisor.layout import MAX_PROCESSES
from substrate.worker.sandbox.gvisor.runsc import find_memory_file
from tests.substrate.proxy.outbound.rig import Rig
from tests.support.certificates import write_certificate
from tests.support.cluster import Cluster
from tests.support.programs import HALF_OPEN, eventually, start_python
from tests.support.registry import build_image, entry, layer, shell_layer

MARKER = "not-for-sandboxes"
# So that no test need fill the machine: a cgroup that a test can write, and fewer processes.
SMALL_NODE = """
import pathlib, sys
if "substrate.worker" in sys.orig_argv:
    from substrate.worker import limit_checks, node_memory
    node_memory.CGROUP, limit_checks.MAX_HOST_PROCESSES = pathlib.Path({folder!r}), 60
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    home = tmp_path_factory.mktemp("limits")
    pem = write_certificate(home / "tls.pem")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AX_CA_FILE", str(pem))
        patch.setenv("AWS_SECRET_ACCESS_KEY", MARKER)  # Workers get this.
        (home / "sitecustomize.py").write_text(SMALL_NODE.format(folder=str(home)))
        patch.setenv("PYTHONPATH", str(home))
        limits = {"disk_limit": "8Mi", "file_limit": 200, "memory": "512Mi"}
        with Cluster(home, workers=1, slots=3, tls_cert=pem, tls_key=pem, **limits) as running:
            yield running
    remove_tree(home)


@pytest.fixture(scope="module")
def bystander(cluster):
    with (
        cluster.connect() as client,
        client.create(command=["python3", "-m", "http.server", "80"], port=80) as box,
    ):
        box.write_file(MARKER, "unsaved")
        yield box


@pytest.fixture(autouse=True)
def unharmed(bystander):
    yield
    assert bystander.request("GET", f"/{MARKER}").text == "unsaved"
    assert bystander.info().rollbacks == 0


def python(box, code):
    return box.exec(["python3", "-c", code], timeout=100)


def size_of(file):
    with suppress(OSError):
        return os.stat(file).st_blocks * 512
    return 0


def test_the_api_and_the_router_speak_only_tls(cluster, bystander):
    assert cluster.endpoint.server.startswith("https://")
    assert bystander.request("GET", "/").url.scheme == "https"
    assert bystander.name in cluster.ax("get", "actors").stdout
    with pytest.raises(substrate.Unavailable):
        substrate.connect(cluster.endpoint.address.target, token=cluster.endpoint.token)
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://{cluster.addresses['router']}", trust_env=False)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("open('big', 'wb').write(os.urandom(12 << 20))", "over 8.* in /workspace"),
        ("for n in range(300): open(str(n), 'w').close()", "over 200 files in /workspace"),
        ("f = open('big', 'wb', 0); os.remove('big'); f.write(os.urandom(12 << 20))", "deleted files"),
        (
            "for path in ('/big', '/tmp/big'): open(path, 'wb').write(os.urandom(6 << 20))",
            "over 8.* in its root and /tmp",
        ),
    ],
)
def test_a_disk_filler_goes_back_to_its_last_snapshot(client, code, cause):
    box = client.create()
    box.write_file("kept", "saved")
    box.checkpoint()
    with pytest.raises(substrate.RolledBack, match=f"DiskLimit: .*{cause}") as raised:
        python(box, f"import os, time\n{code}\ntime.sleep(60)")
    assert isinstance(raised.value, substrate.LimitExceeded)
    assert box.exec(["ls"]).stdout == b"kept\n"


@pytest.mark.parametrize(
    "code",
    [
        "held = os.urandom(1 << 20) * 100",
        # A pipe's content is in gVisor's own heap.
        "for _ in range(240):\n"
        " fcntl.fcntl(end := os.pipe()[1], fcntl.F_SETPIPE_SZ, 1 << 20); os.write(end, b'x' * 2**20)",
    ],
)
def test_a_memory_hog_is_ended(client, code):
    with pytest.raises(substrate.RolledBack, match=r"OOMKilled: .* limit is 64"):
        python(client.create(memory="64Mi"), f"import fcntl, os, time\n{code}\ntime.sleep(60)")


def test_a_broken_limit_is_no_platform_fault_whichever_call_meets_it(client):
    hog = "import time; held = b'x' * (100 << 20); time.sleep(60)"
    server = f"""
import socket
listener = socket.create_server(("", 8080))
while not (connection := listener.accept()[0]).recv(9999):
    pass
connection.sendall(b"HTTP/1.1 200 OK\\r\\nContent-Length: 9\\r\\n\\r\\nhalf")
{hog}
"""

    def in_the_background(child):
        client.get(child.name).start(["python3", "-c", hog])
        eventually(lambda: child.info().rollbacks)
        child.read_file("a")

    def before_a_save(child):
        child.write_file("big", bytes(range(256)) * (9 << 12))
        child.checkpoint()

    attempts = [lambda child: child.request("GET", "/"), in_the_background, before_a_save]
    box = client.create(memory="64Mi", command=["python3", "-c", server], port=8080)
    for outcome in box.map(lambda child, attempt: attempt(child), attempts, concurrency=1):
        assert isinstance(outcome.error, substrate.LimitExceeded), outcome
        assert isinstance(outcome.error, substrate.RolledBack | substrate.SuspendFailed)
        assert not outcome.platform_fault
    with pytest.raises(substrate.StartFailed, match="OOMKilled") as raised:
        client.create(memory="64Mi", command=["python3", "-c", hog], port=8080).resume()
    assert isinstance(raised.value, substrate.LimitExceeded)


def test_a_save_does_not_hold_back_the_memory_limit(client):
    """Its half-open connection makes the save try for 3 s, and it grows meanwhile."""
    code = f"""{HALF_OPEN}
held = []
time.sleep(1)
for _ in range(60):
    held.append(b"x" * (10 << 20)), time.sleep(0.02)
time.sleep(60)
"""
    with client.create(memory="64Mi") as box:
        start_python(box, code)
        files = [find_memory_file(each.pid) for each in sandboxes_of(client.workers()[0].pid)]
        with sampled(lambda: max(map(size_of, filter(None, files))), 0.02) as sizes:
            with suppress(substrate.Error):
                box.checkpoint()
            eventually(lambda: "OOMKilled" in box.info().last_error)
        assert 32 << 20 < max(sizes) < 450 << 20


def test_what_a_save_or_a_wake_costs_gvisor_is_not_charged_to_the_actor(client):
    fill = "for _ in range(12):\n fcntl.fcntl(end := os.pipe()[1], fcntl.F_SETPIPE_SZ, 1 << 20)"
    code = f"import fcntl, os, time\n{fill}; os.write(end, b'x' * 2**20)\nprint(flush=True); time.sleep(600)"
    with client.create(memory="64Mi") as box:
        process = start_python(box, code)
        for save in (box.checkpoint, box.suspend):
            save()
            assert box.exec(["sleep", "0.3"]).exit_code == 0
        assert process.read().exit_code is None and not box.info().rollbacks


def test_when_the_node_runs_out_of_memory_the_largest_actor_is_ended(cluster, client):
    with client.create(memory="100Gi") as box:
        code = "import time; held = b'x' * (600 << 20); print(flush=True); time.sleep(600)"
        start_python(box, code)
        assert box.exec(["sleep", "0.3"]).exit_code == 0  # Over the worker's budget, but the node has room.
        (cluster.home / "memory.stat").write_text(f"anon {8 << 30}\nshmem 0\n")
        (cluster.home / "memory.max").write_text(f"{8 << 30}\n")
        try:
            with pytest.raises(
                substrate.RolledBack, match=r"OOMKilled: .* the node had only 0 B left"
            ) as raised:
                box.exec(["sleep", "60"])
            assert not isinstance(raised.value, substrate.LimitExceeded)
        finally:
            (cluster.home / "memory.max").unlink()


def test_an_actor_with_too_many_processes_on_the_host_is_ended(client):
    with client.create() as box, pytest.raises(substrate.RolledBack, match="ProcessLimit") as raised:
        box.exec(["sh", "-c", "for n in $(seq 80); do sleep 60 & done; wait"])
    assert isinstance(raised.value, substrate.LimitExceeded)


def test_a_save_fails_at_once_if_gvisor_has_no_descriptor_left(client):
    code = """
import contextlib, glob, time
held = []
with contextlib.suppress(OSError):
    for path in glob.glob("/usr/lib/**/*.*", recursive=True):
        held.append(open(path))
print(flush=True)
time.sleep(600)
"""
    with client.create() as box:
        box.resume()
        sandboxes = sandboxes_of(client.workers()[0].pid)
        limits = {each: each.rlimit(RLIMIT_NOFILE) for each in sandboxes}
        try:
            for each, (_, hard) in limits.items():
                each.rlimit(RLIMIT_NOFILE, (400, hard))
            process = start_python(box, code)
            with pytest.raises(substrate.SuspendFailed, match="as many files open"):
                box.suspend()
            process.signal()
            process.wait()
        finally:
            for each, limit in limits.items():
                with suppress(psutil.NoSuchProcess):
                    each.rlimit(RLIMIT_NOFILE, limit)
        box.suspend()


def test_a_job_that_passes_its_memory_limit_during_a_save_keeps_its_files(client):
    code = f"""{HALF_OPEN}
open("result", "w").write("unsaved")
time.sleep(1)
held = b"x" * (70 << 20)
caller.send(b"x")  # Now the save can succeed.
time.sleep(60)
"""
    with Rig(client).job(code, memory=64 << 20) as box:
        eventually(box.logs)
        with suppress(substrate.SuspendFailed):
            box.checkpoint()
        eventually(lambda: box.info().exit_code == 137)
        assert box.read_file("result") == b"unsaved" and not box.info().rollbacks


def test_forking_without_end_stops_at_the_limit(client):
    """With threads, which count against the same limit and cost the machine far less."""
    code = f"""
import os, threading
threading.stack_size(1 << 16)
done = threading.Event()
try:
    for count in range({MAX_PROCESSES + 50}):
        threading.Thread(target=done.wait, daemon=True).start()
except RuntimeError:
    os.fork()
finally:
    print(count, flush=True)
    done.set()
"""
    box = client.create()
    done = python(box, code)
    assert MAX_PROCESSES - 20 < int(done.stdout) < MAX_PROCESSES
    assert b"Resource temporarily unavailable" in done.stderr
    assert box.exec(["true"]).exit_code == 0


def test_a_guest_that_sends_garbage_is_ended(client):
    class Babbler:
        """A Python actor shares its process with its guest, so it can write to its own channel."""

        def babble(self):
            for descriptor in range(3, 64):
                with suppress(OSError):
                    if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                        os.write(descriptor, b"\xff" * 100)
            time.sleep(60)

    with pytest.raises(substrate.RolledBack, match="broke the channel's protocol"):
        client.spawn(Babbler).call.babble()


def test_a_python_actor_leaves_the_workers_mounts_alone(client):
    client.spawn(dict)
    assert client.create(persist=["/no-spare-has-this"]).exec(["true"]).exit_code == 0


def test_a_sandbox_sees_neither_the_host_nor_its_neighbour(cluster, client):
    box = client.create()
    assert box.exec(["test", "-e", str(cluster.home)]).exit_code == 1
    files = box.exec(
        ["find", "/", "-name", "usr", "-prune", "-o", "-name", "proc", "-prune", "-o", "-print"]
    ).stdout
    assert b"/workspace\n" in files and MARKER.encode() not in files and b"tls.pem" not in files
    environments = box.exec(["sh", "-c", "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline"]).stdout
    assert (
        b"PATH=" in environments
        and MARKER.encode() not in environments
        and b"http.server" not in environments
    )


def test_links_lead_nowhere_outside(client, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text(MARKER)
    link = entry("planted", type=tarfile.SYMTYPE, linkname=str(outside))
    image = build_image([shell_layer(), layer({}, link)]).save(tmp_path / "image.tar")
    in_image = client.create(image=image, persist=["/planted"])
    assert in_image.exec(["ls", "/planted/"]).stdout == b""
    in_image.write_file("/planted/new", "x")
    in_image.delete()

    box = client.create()
    plant = (
        'git init -q r; cd r; ln -s "$0" link; git add .; git -c user.name=a -c user.email=a commit -qm a; '
    )
    plant += 'cd ..; git clone -q r clone; rm -r r clone/.git; ln -s "$0" link; ln -s "$0/secret" file'
    assert box.exec(["sh", "-ec", plant, str(outside)]).exit_code == 0
    for each in (box, *box.fork(1)):
        for path in ("file", "link/secret", "clone/link/secret"):
            with pytest.raises(substrate.NotFound):
                each.read_file(path)
    with suppress(substrate.Error):
        box.write_file("link/new", "x")
    with pytest.warns(UserWarning, match="links that lead outside"):
        box.download("/workspace", tmp_path / "copy")
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"secret": MARKER}


def test_no_caller_chooses_the_image_that_workers_run_outside_sandboxes(cluster, client, tmp_path):
    image = build_image([layer({"file": b""})]).save(tmp_path / "image.tar")
    with cluster.endpoint.channel() as channel:
        control, admin = ControlStub(channel), cluster.endpoint.metadata
        digest = control.ResolveImage(pb.ImageRequest(reference=image), metadata=admin).digest
        asked = pb.CreateActorRequest(atespace=client.atespace, spec=pb.ActorSpec(runtime_digest=digest))
        spec = control.CreateActor(asked, metadata=admin).spec
    assert spec.runtime_digest == spec.image_digest != digest
