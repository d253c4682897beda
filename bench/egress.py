"""Outward connections from one sandbox: their rate, a large download, and `pip install`."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from bench import released
from bench.baselines import host_socket
from bench.file_server import file_server
from bench.harness import Bench, timed
from bench.usage import MIB
from substrate.client.blocking import Actor
from substrate.images import ImageCache, runtime_command
from substrate.model.egress_rules import HOST_LOOPBACK

DOWNLOAD_BYTES, WHEEL_BYTES, WHEEL_FILES = 10**9, 200 * MIB, 2000
WHEEL = "large-1-py3-none-any.whl"
TARGET = "/workspace/target"
PIP = [
    *("-m", "pip", "install", "--quiet", "--no-index", "--no-cache-dir", "--disable-pip-version-check"),
    *("--root-user-action=ignore", "--target"),
]

ECHO_SERVER = """
import socket
listener = socket.create_server(("127.0.0.1", 0), backlog=128)
print(listener.getsockname()[1], flush=True)
while True:
    with listener.accept()[0] as caller:
        while data := caller.recv(64):
            caller.sendall(data)
"""
# One after another, each with a byte sent and echoed. With no port, it starts that server in the sandbox.
DIALLER = f"""
import socket, subprocess, sys, time
host, port, seconds = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
server = None if port else subprocess.Popen([sys.executable, "-c", {ECHO_SERVER!r}], stdout=subprocess.PIPE)
address = socket.gethostbyname(host), port or int(server.stdout.readline())
count, began = 0, time.monotonic()
while time.monotonic() - began < seconds:
    with socket.socket() as sock:
        sock.connect(address)
        sock.sendall(b"x")
        assert sock.recv(1) == b"x"
    count += 1
print(count / (time.monotonic() - began))
if server:
    server.kill()
"""
_ON_RELEASE = """
import json, substrate, sys
rule, command = json.loads(sys.argv[1])
with substrate.connect() as client, client.create(egress=[rule]) as box:
    print(box.exec(command).stdout.decode())
"""
DOWNLOADER = """
import sys, urllib.request
reply, buffer, size = urllib.request.urlopen(sys.argv[1]), bytearray(1 << 20), 0
while count := reply.readinto(buffer):
    size += count
assert size == int(reply.headers["Content-Length"])
"""
# Prints its port, and serves in the background. Its bytes come from memory, so that no file is measured.
INNER_SERVER = r"""
import os, socket, sys
size, block = int(sys.argv[1]), memoryview(bytes(1 << 20))
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
os.closerange(0, 3)
if not os.fork():
    while True:
        with listener.accept()[0] as caller:
            caller.recv(4096)
            caller.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n" % size)
            for start in range(0, size, len(block)):
                caller.sendall(block[: size - start])
"""


def run(bench: Bench) -> None:
    connections(bench)
    transfers(bench)


def connections(bench: Bench) -> None:
    seconds = str(bench.rounds(10) // 2)
    with _echo_server() as port:
        rule = f"{HOST_LOOPBACK}:{port}"
        outward = ["python3", "-c", DIALLER, HOST_LOOPBACK, port, seconds]
        with released.cluster(bench, allow_loopback=True) as release:
            theirs = float(release.python(_ON_RELEASE, json.dumps([rule, outward])))
        with bench.cluster(allow_loopback=True) as (_, client), client.create(egress=[rule]) as box:
            ours = float(_output(box, outward))
            inside = float(_output(box, ["python3", "-c", DIALLER, "127.0.0.1", "0", seconds]))
    # Either target will do.
    bench.compare("New outward connections", "/s", ours, theirs, released.COMMIT, at_least=9)
    bench.compare("The same", "/s", ours, inside, "loopback inside the sandbox", at_least=0.8)


def transfers(bench: Bench) -> None:
    (served := bench.scratch / "served").mkdir()
    scale, rounds = (10, 1) if bench.quick else (1, 3)
    size = DOWNLOAD_BYTES // scale
    with open(served / "large", "wb") as file:
        file.truncate(size)
    _write_wheel(served / WHEEL, WHEEL_BYTES // scale, WHEEL_FILES // scale)
    python = runtime_command(str(ImageCache().default().rootfs))
    read, relayed = host_socket.measure(bench.scratch / "bare", size, rounds)
    with (
        file_server(served) as inner,
        bench.cluster(allow_loopback=True) as (_, client),
        client.create(egress=[inner]) as box,
    ):
        outer = inner.replace(HOST_LOOPBACK, "127.0.0.1")

        def inside(*arguments: str) -> float:
            seconds = timed(partial(_output, box, ["python3", *arguments]))
            _output(box, ["rm", "-rf", TARGET])
            return seconds

        def outside(*arguments: str) -> float:
            seconds = timed(partial(subprocess.check_call, [*python, "-I", *arguments]))
            shutil.rmtree(bench.scratch / "target", ignore_errors=True)
            return seconds

        def compare(name: str, floor_name: str, *runs: Callable[[], float]) -> float:
            taken = [[run() for run in runs] for _ in range(rounds)]
            ours, theirs, floor = map(median, zip(*taken, strict=True))
            bench.compare(name, "s", ours, theirs, "the same outside the sandbox", at_most=2)
            bench.compare("The same", "s", ours, floor, floor_name)
            return float(ours)

        port = int(_output(box, ["python3", "-c", INNER_SERVER, str(size)]))
        ours = compare(
            f"A download of {size / 1e9:g} GB",
            "loopback inside the sandbox",
            partial(inside, "-c", DOWNLOADER, f"http://{inner}/large"),
            partial(outside, "-c", DOWNLOADER, f"http://{outer}/large"),
            partial(inside, "-c", DOWNLOADER, f"http://127.0.0.1:{port}/large"),
        )
        bench.compare("The same", "s", ours, read, "a bare sandbox that reads a host socket")
        bench.compare("The same", "s", ours, relayed, "one that also relays it over loopback")
        box.write_file(f"/tmp/{WHEEL}", (served / WHEEL).read_bytes())
        compare(
            f"pip install of a wheel of {WHEEL_BYTES // scale // MIB} MiB",
            "a file inside the sandbox",
            partial(inside, *PIP, TARGET, f"http://{inner}/{WHEEL}"),
            partial(outside, *PIP, str(bench.scratch / "target"), f"http://{outer}/{WHEEL}"),
            partial(inside, *PIP, TARGET, f"/tmp/{WHEEL}"),
        )


def _output(box: Actor, command: list[str]) -> bytes:
    done = box.exec(command, timeout=600)
    if done.exit_code:
        raise RuntimeError(f"{command[:2]} failed: {done.stderr[-1000:]!r}")
    return done.stdout


def _write_wheel(path: Path, size: int, files: int) -> None:
    """As large wheels are: most of the bytes in one library, which half compresses, beside many modules."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as wheel:
        wheel.writestr("large/library.so", os.urandom(size).hex())
        for number in range(files):
            wheel.writestr(f"large/module_{number}.py", f"def f(x):\n    return x + {number}\n" * 50)
        wheel.writestr("large-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: large\nVersion: 1\n")
        wheel.writestr("large-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("large-1.dist-info/RECORD", "")


@contextmanager
def _echo_server() -> Iterator[str]:
    with subprocess.Popen([sys.executable, "-c", ECHO_SERVER], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().strip()
        finally:
            server.kill()
