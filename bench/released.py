"""Release 0.1.0 as a baseline: its own server and workers, from the repository's history, on this Python."""

from __future__ import annotations

import configparser
import json
import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.harness import Bench
from substrate.client.endpoint import Endpoint
from substrate.provision.programs import runsc

COMMIT = "70e1f07"
PACKAGES = ("ax_api", "scheduler", "snapshot", "substrate")
REPOSITORY = Path(__file__).parents[1]

# Python runs this at its start. It hides an editable install, and notes which code a server or worker has.
_SITECUSTOMIZE = """
import importlib.util, sys
sys.path[:] = [folder for folder in sys.path if folder != {repository!r}]
if sys.orig_argv[-1] in ("substrate.cluster", "substrate.worker"):
    with open({record!r}, "a") as record:
        print(sys.orig_argv[-1], importlib.util.find_spec("substrate").origin, file=record)
"""
_LAUNCHER = """
import json, sys
from substrate.cluster.launch import ThrowawayCluster
with ThrowawayCluster(**json.loads(sys.argv[1])) as cluster:
    print(json.dumps([str(cluster.home), cluster.addresses, cluster.process.pid]), flush=True)
    sys.stdin.read()
"""


@dataclass(frozen=True)
class RunningCluster:
    home: Path
    addresses: dict[str, str]  # api, router and metrics
    pid: int  # The server's.
    environment: dict[str, str]

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint.of_home(self.home)

    def python(self, source: str, *arguments: object) -> str:
        """Run a program on the release's client, and return its output. `substrate.connect()` leads here."""
        reach = {"AX_SERVER": self.endpoint.server, "AX_TOKEN": self.endpoint.token}
        command = [sys.executable, "-P", "-c", source, *map(str, arguments)]
        return subprocess.check_output(command, env=self.environment | reach, text=True)


def export(site: Path) -> None:
    """Put the release in a folder for PYTHONPATH, with entry points that hide the installed package's."""
    command = ["git", "archive", COMMIT, "pyproject.toml", *PACKAGES]
    subprocess.run(["tar", "-xC", site], input=subprocess.check_output(command, cwd=REPOSITORY), check=True)
    project = tomllib.loads((site / "pyproject.toml").read_text())["project"]
    (metadata := site / "ax_substrate-0.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0\n")
    entry_points = configparser.ConfigParser()
    entry_points.read_dict(project["entry-points"])
    with (metadata / "entry_points.txt").open("w") as file:
        entry_points.write(file)


@contextmanager
def cluster(bench: Bench, *, in_place_of_ray: str = "", **settings: Any) -> Iterator[RunningCluster]:
    """A fresh cluster of the release that stores in SeaweedFS. Raises if any other code runs it.

    `in_place_of_ray` is source for `sitecustomize.py` that keeps the server from starting workers.
    """
    site = Path(tempfile.mkdtemp(prefix="released-", dir=bench.scratch))
    export(site)
    record = site / "loaded"
    startup = _SITECUSTOMIZE.format(repository=str(REPOSITORY), record=str(record))
    (site / "sitecustomize.py").write_text(startup + in_place_of_ray)
    environment = os.environ | {"PYTHONPATH": str(site), "AX_RUNSC": str(runsc().path)}
    with launched(bench, environment, settings) as running:
        roles = ("cluster",) if in_place_of_ray else ("cluster", "worker")
        wanted = {f"substrate.{role} {site}/substrate/__init__.py" for role in roles}
        if (loaded := set(record.read_text().splitlines())) != wanted:
            raise RuntimeError(f"the server and workers should run the code in {site}, and run {loaded}")
        yield running


@contextmanager
def launched(bench: Bench, environment: dict[str, str], settings: dict[str, Any]) -> Iterator[RunningCluster]:
    """A fresh cluster of whichever code `environment` leads to."""
    command = [sys.executable, "-P", "-c", _LAUNCHER, json.dumps({"store": bench.s3.url()} | settings)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
    ) as launcher:
        assert launcher.stdout
        if not (ready := launcher.stdout.readline()):
            raise RuntimeError("the cluster did not start")
        home, addresses, pid = json.loads(ready)
        yield RunningCluster(Path(home), addresses, pid, environment)
