"""runsc with nothing around it: the bare and the whole-image baselines.

Run as a module, in namespaces like a worker's. It reads its job from stdin and prints the measurements.
"""

from __future__ import annotations

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from bench.baselines.whole_image import WholeImageStore
from bench.harness import machine_cpu_seconds
from substrate.images import ImageCache
from substrate.provision.programs import runsc
from substrate.worker.sandbox import mounts
from substrate.worker.sandbox.gvisor.runsc import ENVIRONMENT, flags_for
from substrate.worker.sandbox.namespaces import in_namespaces
from substrate.worker.supervisor import ALLOCATOR

# A sandbox has no network, so a thread in the server's own process passes each line of stdin on to it as a
# request. That is the least that can deliver one.
RELAY = r"""
import os, socket, struct, threading, time
def relay():
    while True:
        try:
            path = os.read(0, 100).strip()
        except OSError:
            path = b""
        if not path:  # A read that a checkpoint cuts across can come back empty.
            time.sleep(0.001)
            continue
        while (sock := socket.socket()).connect_ex(("127.0.0.1", 8080)):
            time.sleep(0.01)
        sock.sendall(b"POST %s HTTP/1.1\r\nContent-Length: 8\r\n\r\n01234567" % path)
        reply = b"".join(iter(lambda: sock.recv(65536), b""))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sock.close()
        os.write(1, reply.partition(b"\r\n\r\n")[2] + b"\n")
threading.Thread(target=relay, daemon=True).start()
"""
# Where the server's work is timed apart from its wake, this path only answers.
PING = "/ping"
REPLY_SECONDS = 120


@dataclass
class Job:
    folder: str
    program: str
    cycles: int
    store: str = ""  # Given for whole-image; without it, bare.
    work: str = ""  # A path to request in each cycle, after the timed one.
    pause: float = 0.0  # Between cycles.
    jitter: float = 0.0  # Each pause is up to this much longer or shorter.
    runs_on: bool = False  # Each cycle only pauses, checkpoints and resumes it.


@dataclass
class Measured:
    wakes: list[float] = field(default_factory=list)  # From the request to its reply.
    suspends: list[float] = field(default_factory=list)
    pauses: list[float] = field(default_factory=list)  # With `runs_on`: up to the next reply.
    uploads: list[int] = field(default_factory=list)
    cpu_seconds: float = 0
    seconds: float = 0


def start(job: Job) -> subprocess.Popen[bytes]:
    command = in_namespaces([sys.executable, "-m", __spec__.name, json.dumps(asdict(job))])
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2], env=os.environ | ALLOCATOR
    )


def result(process: subprocess.Popen[bytes]) -> Measured:
    output, _ = process.communicate()
    if process.returncode:
        raise RuntimeError(f"the baseline exited with {process.returncode}")
    return Measured(**json.loads(output))


def measure(job: Job) -> Measured:
    return result(start(job))


class Sandbox:
    def __init__(self, job: Job) -> None:
        self.folder = Path(job.folder)
        self.ram, self.upper, self._run = self.folder / "ram", self.folder / "upper", self.folder / "run"
        for folder in (self.upper, self._run):
            folder.mkdir(parents=True)
        mounts.mount_shared_tmpfs(self._run)
        for name in ("workspace", "empty"):
            (self._run / name).mkdir()
        state = f"/proc/{os.getpid()}/fd/{os.open(self._run, os.O_PATH)}/state"
        self._command = [str(runsc().path), "--root", state, *flags_for(runsc().version)]
        self._number = 0
        workspace = {
            "destination": "/workspace",
            "type": "bind",
            "source": str(self._run / "workspace"),
            "options": ["rbind", "rslave"],
        }
        configuration = {
            "ociVersion": "1.0.2",
            "root": {"path": str(ImageCache().default().rootfs)},
            "process": {
                "args": ["/usr/bin/python3", "-c", RELAY + job.program],
                "cwd": "/workspace",
                "env": ["LANG=C.UTF-8"],
            },
            "mounts": [{"destination": "/tmp", "type": "tmpfs", "source": "tmpfs"}, workspace],
            "linux": {
                "rootfsPropagation": "rslave",
                "namespaces": [{"type": kind} for kind in ("pid", "ipc", "uts", "mount", "network")],
            },
        }
        (self._run / "config.json").write_text(json.dumps(configuration))

    def runsc(self, *arguments: str | Path, then: tuple[str, ...] = (), new: bool = False) -> None:
        stdio = subprocess.DEVNULL
        if new:
            self._number += 1
            self._channel, other_end = socket.socketpair()
            self._channel.settimeout(REPLY_SECONDS)
            stdio = other_end.detach()
        command = [*self._command, *map(str, arguments), f"{self._number:08}", *then]
        subprocess.run(
            command,
            stdin=stdio,
            stdout=stdio,
            stderr=subprocess.DEVNULL,
            env=ENVIRONMENT,
            cwd=self._run,
            check=True,
        )
        if new:
            os.close(stdio)

    def attach(self) -> None:
        work = self.folder / "work"
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        mounts.mount_overlay(self._run / "workspace", [self._run / "empty"], self.upper, work)

    def remove(self) -> None:
        self.runsc("delete", "--force")
        self._channel.close()
        mounts.unmount(self._run / "workspace")

    def request(self, path: str) -> dict[str, object]:
        self._channel.sendall(path.encode() + b"\n")
        with self._channel.makefile("rb") as replies:
            return dict(json.loads(replies.readline()))


def run(job: Job) -> Measured:
    sandbox, measured = Sandbox(job), Measured()
    store = WholeImageStore(job.store) if job.store else None
    sandbox.runsc("create", new=True)
    sandbox.attach()
    sandbox.runsc("start")
    first = sandbox.request(PING)
    cpu_before, began_cycles = machine_cpu_seconds(), time.perf_counter()
    for _ in range(job.cycles):
        if job.work:
            sandbox.request(job.work)
        shutil.rmtree(sandbox.ram, ignore_errors=True)
        sandbox.ram.mkdir()
        began = time.perf_counter()
        if store:
            sandbox.runsc("checkpoint", "--compression=none", "--image-path", sandbox.ram)
            measured.uploads.append(store.upload(sandbox.ram, sandbox.upper))
        else:
            sandbox.runsc("pause")
            sandbox.runsc("checkpoint", "--leave-running", "--compression=none", "--image-path", sandbox.ram)
        if job.runs_on:
            sandbox.runsc("resume")
            assert sandbox.request(PING)["secret"] == first["secret"], "the baseline lost its state"
            measured.pauses.append(time.perf_counter() - began)
            time.sleep(job.pause)
            continue
        sandbox.remove()
        measured.suspends.append(time.perf_counter() - began)
        if store:
            shutil.rmtree(sandbox.ram)
            shutil.rmtree(sandbox.upper)
        else:
            sandbox.runsc("create", new=True)
        time.sleep(max(0, job.pause + random.uniform(-job.jitter, job.jitter)))

        began = time.perf_counter()
        if store:
            store.download(sandbox.ram, sandbox.upper)
        sandbox.attach()
        sandbox.runsc("restore", "--detach", "--image-path", sandbox.ram, new=store is not None)
        reply = sandbox.request(PING)
        measured.wakes.append(time.perf_counter() - began)
        assert reply["secret"] == first["secret"], "the baseline lost its state"
    measured.cpu_seconds, measured.seconds = (
        machine_cpu_seconds() - cpu_before,
        time.perf_counter() - began_cycles,
    )
    sandbox.remove()
    return measured


if __name__ == "__main__":
    print(json.dumps(asdict(run(Job(**json.loads(sys.argv[1]))))))
