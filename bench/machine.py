"""What a result was measured on."""

from __future__ import annotations

import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import psutil

from substrate.provision.programs import conda_program, redis_server, runsc


def describe() -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "CPU": f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}",
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "Linux": platform.release(),
        "Python": platform.python_version(),
        "runsc": runsc().version,
        "Redis": _version(redis_server(), "--version"),
        "SeaweedFS": _version(conda_program("seaweedfs", "weed"), "version"),
    } | {package: version(package) for package in ("ax-substrate", "ray", "grpcio", "locust")}


def _version(*command: str | Path) -> str:
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return str(re.findall(r"\d+(?:\.\d+)+", output)[0])
