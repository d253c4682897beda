"""Outward connections from one sandbox: their rate, a large download, and `pip install`."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from bench import released
from bench.file_server import file_server
from bench.harness import Bench, timed
from bench.usage import MIB
from substrate.client.blocking import Actor
from substrate.images import ImageCache, runtime_command
from substrate.model.egress_rules import HOST_LOOPBACK

DOWNLOAD_BYTES, WHEEL_BYTES, WHEEL_FILES = 10**9, 200 * MIB, 2000
WHEEL = "large-1-py3-none-any.whl"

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
    scale = 10 if bench.quick else 1
    with open(served / "large", "wb") as file:
        file.truncate(DOWNLOAD_BYTES // scale)
    _write_wheel(served / WHEEL, WHEEL_BYTES // scale, WHEEL_FILES // scale)
    python = runtime_command(str(ImageCache().default().rootfs))
    pip = ["-m", "pip", "install", "--quiet", "--no-index", "--no-cache-dir", "--disable-pip-version-check"]
    with (
        file_server(served) as inner,
        bench.cluster(allow_loopback=True) as (_, client),
        client.create(egress=[inner]) as box,
    ):
        outer = inner.replace(HOST_LOOPBACK, "127.0.0.1")

        def compare(name: str, arguments: list[str]) -> None:
            def words(host: str, folder: object, number: int) -> list[str]:
                return [
                    each.replace("HOST", host).replace("FOLDER", f"{folder}/{number}") for each in arguments
                ]

            pairs = [
                (
                    timed(partial(_output, box, ["python3", *words(inner, "/workspace", number)])),
                    timed(
                        partial(subprocess.check_call, [*python, "-I", *words(outer, bench.scratch, number)])
                    ),
                )
                for number in range(1 if bench.quick else 3)
            ]
            ours, theirs = map(median, zip(*pairs, strict=True))
            bench.compare(name, "s", ours, theirs, "the same outside the sandbox", at_most=2)

        compare(
            f"A download of {DOWNLOAD_BYTES // scale / 1e9:g} GB", ["-c", DOWNLOADER, "http://HOST/large"]
        )
        compare(
            f"pip install of a wheel of {WHEEL_BYTES // scale // MIB} MiB",
            [*pip, "--root-user-action=ignore", "--target", "FOLDER", f"http://HOST/{WHEEL}"],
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
