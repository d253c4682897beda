"""Runs locust as another process."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from substrate.client.endpoint import Endpoint

ROOT = Path(__file__).parents[2]
USERS = ("SuspendResume", "WakeByRequest", "MemoryHeavy", "PythonActor", "TaskLifeCycle")


class Sample(msgspec.Struct):
    time: float  # When it ended.
    user: str
    operation: str
    tier: str
    milliseconds: float
    failure: str


def start(endpoint: Endpoint, samples: Path, arguments: Sequence[object]) -> subprocess.Popen[bytes]:
    """Its output goes beside `samples`."""
    samples.write_bytes(b"")
    command = [sys.executable, "-m", "locust", "-f", "bench/locust/locustfile.py", "--host", endpoint.server]
    with samples.with_suffix(".log").open("wb") as log:
        return subprocess.Popen(
            [*command, "--only-summary", "--samples", str(samples), *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {"AX_TOKEN": endpoint.token},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def read(samples: Path) -> list[Sample]:
    whole_lines = samples.read_bytes().rpartition(b"\n")[0]
    return msgspec.json.Decoder(Sample).decode_lines(whole_lines)


def run(endpoint: Endpoint, folder: Path, users: int, seconds: float, *arguments: object) -> list[Sample]:
    """Headless. Raises if anything failed."""
    samples = folder / "locust.jsonl"
    timing = ("--headless", "--users", users, "--spawn-rate", users, "--run-time", f"{round(seconds)}s")
    with start(endpoint, samples, (*timing, *arguments)) as process:
        if process.wait():
            raise RuntimeError(f"locust failed:\n{samples.with_suffix('.log').read_text()[-4000:]}")
    return read(samples)
