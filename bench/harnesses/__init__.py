"""Inspect, Harbor and the OpenAI Agents SDK, as published, each solve a task through the E2B endpoint.

Each has a virtual environment of its own in the cache, and a program in `programs/` that scripts its model.
The base image comes from a registry on loopback.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from bench import debian
from bench.harness import Bench, timed
from bench.registry import build_image, run_registry
from bench.swe import AX
from substrate.provision.cache import build_once, cache_dir
from substrate.provision.gvisor import KNOWN_RELEASE
from substrate.provision.programs import conda_program, runsc

HERE = Path(__file__).parent
# inspect-sandboxes does not load with the newest daytona or modal.
INSPECT = (
    "inspect-ai==0.3.299",
    "inspect-sandboxes==0.6.1",
    "e2b==2.68.0",
    "daytona==0.245.0",
    "modal==1.5.0",
)
HARBOR = ("harbor[e2b]==0.26.0", "litellm==1.115.1", "e2b==2.68.0")
OPENAI_AGENTS = ("openai-agents[e2b]==0.30.0",)
PROGRAMS = {
    "on_inspect": ("a task in Inspect", INSPECT),
    "on_harbor": ("two jobs in Harbor", HARBOR),
    "on_openai_agents": ("three sessions in the OpenAI Agents SDK", OPENAI_AGENTS),
    "inspect_self_check": ("Inspect's checks of a sandbox", INSPECT),
}
# With tmux and asciinema, which Harbor's agent would otherwise download.
PACKAGES = ("adduser", "asciinema", "procps", "python3", "sudo", "tmux")
OFFLINE = {
    "HARBOR_TELEMETRY": "0",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OPENAI_API_KEY": "unused",
    "NO_PROXY": "127.0.0.1,localhost",
}
TIMEOUT_SECONDS = 900


def run(bench: Bench) -> None:
    pythons = {packages: installed(packages) for _, packages in PROGRAMS.values()}
    root = (debian.prepare(PACKAGES) / "root.tar").read_bytes()
    (bench.scratch / "registry").mkdir()
    with (
        run_registry(bench.scratch / "registry") as registry,
        bench.cluster() as (cluster, client),
        socket.socket() as refusing,
    ):
        task = write_task(bench.scratch / "leap", registry.push("debian:slim", build_image([root])))
        refusing.bind(("127.0.0.1", 0))  # As their proxy, it keeps the harnesses from any other host.
        environ = environment(cluster.home, refusing.getsockname()[1])
        for name, (title, packages) in PROGRAMS.items():
            work = partial(run_program, pythons[packages], name, task, environ)
            bench.compare(f"gvisor: {title}", "s", timed(work))
            assert client.actors() == []


def installed(packages: tuple[str, ...]) -> Path:
    """The Python of a virtual environment that has them."""
    base = conda_program("python=3.13", "python3")  # Inspect's provider and Harbor need 3.12 or later.

    def install(folder: Path) -> None:
        uv = [sys.executable, "-m", "uv", "--quiet", "--no-config"]
        subprocess.run([*uv, "venv", "--relocatable", "--python", base, folder], check=True)
        subprocess.run([*uv, "pip", "install", "--python", folder, *packages], check=True)

    return build_once(cache_dir() / "bench" / re.sub(r"[^\w.]+", "-", packages[0]), install) / "bin/python"


def write_task(folder: Path, image: str) -> Path:
    dockerfile = shutil.copytree(HERE / "task", folder) / "environment/Dockerfile"
    dockerfile.write_text(dockerfile.read_text().replace("debian:bookworm-slim", image))
    return folder


def environment(home: Path, proxy_port: int) -> dict[str, str]:
    """All that a harness gets, so that none sees this user's keys or settings."""
    path = {"PATH": os.environ["PATH"]}
    printed = subprocess.check_output([*AX, "e2b", "env"], env=path | {"AX_HOME": str(home)}, text=True)
    settings = dict(shlex.split(line)[1].split("=", 1) for line in printed.splitlines())
    proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{proxy_port}")
    return path | settings | proxies | OFFLINE | {"HAS_DEV_TTY": str(runsc().version != KNOWN_RELEASE)}


def run_program(python: Path, name: str, task: Path, environ: Mapping[str, str]) -> None:
    (folder := task.with_name(name)).mkdir()
    command = [python, HERE / "programs" / f"{name}.py", task]
    subprocess.run(
        command, cwd=folder, env={**environ, "HOME": str(folder)}, check=True, timeout=TIMEOUT_SECONDS
    )
