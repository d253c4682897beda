"""The Ray actor that starts a worker process and waits for it to end.

The worker itself is a child process in mount and PID namespaces of its own, and a user namespace unless we
are root. However it ends, the kernel ends its sandboxes and mounts with it.
"""

from __future__ import annotations

import asyncio
import json
import os
import secrets
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from substrate.provision import cache_dir
from substrate.worker.sandbox.namespaces import explain_refusal, in_namespaces

_INHERITED = (
    "PATH",
    "LANG",
    "TMPDIR",
    "AX_CACHE",
    "AX_RUNSC",
    "SSL_CERT_FILE",
    "PYTHONPATH",
    "LD_LIBRARY_PATH",
)
# Snapshots pass through buffers of some megabytes. By default, glibc would have the kernel map each afresh.
ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(48 << 20),
    "MALLOC_ARENA_MAX": "1",  # Only the first arena can be trimmed whole.
}


class Supervisor:
    def __init__(self) -> None:
        self._ended: asyncio.Task[str] | None = None
        self._id = ""
        self._config: dict[str, Any] = {}
        self._release = version("ax-substrate")

    async def start(self, config: dict[str, Any]) -> str:
        """Start the worker unless it runs. Returns its id, or "" if its settings or its code are outdated."""
        installed = version("ax-substrate")
        if self._ended is None or self._ended.done():
            self._id, self._config = secrets.token_hex(6), config
            self._ended = asyncio.create_task(asyncio.to_thread(self._run, config | {"id": self._id}))
        return self._id if (config, installed) == (self._config, self._release) else ""

    async def wait(self) -> str:
        """Returns once the worker has ended, with its reason if it gave one."""
        return await asyncio.shield(self._ended) if self._ended else ""

    def _run(self, config: dict[str, Any]) -> str:
        inherited = [name for name in os.environ if name in _INHERITED or name.startswith("AWS_")]
        environment = {name: os.environ[name] for name in inherited} | config["environment"]
        environment.setdefault("AX_CACHE", str(cache_dir()))
        directory = Path(config["directory"] or Path(environment["AX_CACHE"]) / "node" / config["cluster"])
        (directory / "logs").mkdir(parents=True, exist_ok=True)
        directory.chmod(0o700)
        log = directory / "logs" / f"{config['name']}.log"
        with log.open("ab") as errors:
            logged = errors.tell()
            process = subprocess.Popen(
                in_namespaces([sys.executable, "-P", "-m", "substrate.worker"]),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=environment | ALLOCATOR | {"OMP_NUM_THREADS": "1"},
                cwd="/",
            )
        assert process.stdin and process.stdout
        if pid := _worker_pid(process):
            os.write(
                process.stdin.fileno(),
                json.dumps(config | {"directory": str(directory), "pid": pid}).encode() + b"\n",
            )
        reason = process.stdout.read().decode(errors="replace").strip()
        process.wait()
        process.stdin.close()
        if not pid:
            refusal = log.read_bytes()[logged:].decode(errors="replace").strip()
            return explain_refusal(refusal)
        return reason


def _worker_pid(unshare: subprocess.Popen[bytes]) -> int:
    """The worker's PID on this node: the child of its namespace's PID 1. Zero if it never started."""
    while unshare.poll() is None:
        try:
            return psutil.Process(unshare.pid).children()[0].children()[0].pid
        except (IndexError, psutil.NoSuchProcess):
            time.sleep(0.005)
    return 0
