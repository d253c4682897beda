"""`examples/swe_rollouts` whole: `ax build`, then 64 sandboxes through E2B's SDK.

The registry, the apt repository, the git server and the package index are all on loopback.
"""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bench import debian
from bench.file_server import file_server
from bench.git_server import GitServer, git_server
from bench.harness import Bench, timed
from bench.registry import build_image, run_registry
from substrate.model.egress_rules import HOST_LOOPBACK
from substrate.provision.cache import build_once, cache_dir

EXAMPLE = Path(__file__).parents[1] / "examples" / "swe_rollouts"
AX = [sys.executable, "-P", "-m", "ax_api"]
PROJECT, VERSION = "markupsafe", "3.0.2"
TOOLS = ("ca-certificates", "gcc", "git", "libc6-dev", "python3-dev", "python3-pip")
# Of the tools, what the example never opens.
UNUSED = (
    *("*/lto1", "*lto-dump*", "*/lib*san.*", "*/libpython3*.a", "*/libc.a", "*/libm-*.a", "*/gconv/*"),
    *("*/perl/*", "*/libperl*", "*gold", "*/*dwp", "*gprofng*", "usr/share/man/*.gz", "*/libicu*"),
)


@contextmanager
def servers(folder: Path, *, small: bool) -> Iterator[list[str]]:
    """Gives the options that point `ax build` at them. A `small` base lacks only sudo."""
    made = debian.prepare(TOOLS, ["sudo"], UNUSED) if small else debian.prepare((), [*TOOLS, "sudo"])
    packages = build_once(cache_dir() / "bench" / f"{PROJECT}-{VERSION}", _download_packages)
    for name in ("git", "registry"):
        (folder / name).mkdir()
    with (
        file_server(made / "repository") as apt,
        file_server(packages) as index,
        git_server(folder / "git") as git,
        run_registry(folder / "registry") as registry,
    ):
        _publish_source(git, next((packages / PROJECT).iterdir()))
        layers = [(made / "root.tar").read_bytes(), debian.sources_layer(f"http://{apt}/")]
        args = {
            "BASE": registry.push("debian:slim", build_image(layers)),
            "REPOSITORY": git.url(PROJECT),
            "PIP_INDEX_URL": f"http://{index}/",
            "PIP_TRUSTED_HOST": HOST_LOOPBACK,
        }
        rules = (apt, index, f"{HOST_LOOPBACK}:{git.server_port}")
        yield [f"--build-arg={name}={value}" for name, value in args.items()] + [
            f"--egress={r}" for r in rules
        ]


def build(environ: Mapping[str, str], options: list[str]) -> None:
    subprocess.run([*AX, "build", "-t", "markupsafe-task", *options, EXAMPLE], env=environ, check=True)


def roll_out(environ: Mapping[str, str], atespace: str, patches: int, output: Path) -> list[dict[str, Any]]:
    """Run the example's program as its docstring says, and check its results."""
    settings = shlex.join([*AX, "e2b", "env", "-a", atespace])
    program = [sys.executable, str(EXAMPLE / "rollouts.py"), f"--patches={patches}", f"--output={output}"]
    script = f'set -e; settings=$({settings}); eval "$settings"; {shlex.join(program)}'
    subprocess.run(["sh", "-c", script], env=environ, check=True)
    results = [json.loads(line) for line in output.read_text().splitlines()]
    assert [result["resolved"] for result in results] == [True] + [False] * (patches - 1), results
    # The tests of the C extension are skipped if it is missing.
    assert all(result["tests"] > 50 and result["skipped"] < 5 for result in results), results
    return results


def run(bench: Bench) -> None:
    patches = 4 if bench.quick else 64
    with servers(bench.scratch, small=bench.quick) as options, bench.cluster(allow_loopback=True) as started:
        cluster, client = started
        environ = {name: value for name, value in os.environ.items() if name not in ("AX_SERVER", "AX_TOKEN")}
        environ["AX_HOME"] = str(cluster.home)
        first = timed(lambda: build(environ, options))
        again = min(timed(lambda: build(environ, [*options, "--quiet"])) for _ in range(3))
        bench.compare("gvisor: `ax build` of a SWE-bench-style Dockerfile", "s", first)
        bench.compare("gvisor: the same build again, unchanged", "s", again, at_most=1)
        seconds = timed(lambda: roll_out(environ, client.atespace, patches, bench.scratch / "results.jsonl"))
        bench.compare(f"gvisor: {patches} patches tested through E2B's SDK", "s", seconds)
        assert client.actors() == []


def _download_packages(folder: Path) -> None:
    """Lay out a package index: a folder for each project."""
    with tempfile.TemporaryDirectory() as downloads:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
        wanted = [f"--no-binary={PROJECT}", f"{PROJECT}=={VERSION}", "pytest==8.3.4", "setuptools==75.8.0"]
        subprocess.run([*pip, "--dest", downloads, *wanted], check=True)
        for file in Path(downloads).iterdir():
            (project := folder / file.name.partition("-")[0].lower()).mkdir()
            (project / file.name).write_bytes(file.read_bytes())


def _publish_source(git: GitServer, source: Path) -> None:
    with tarfile.open(source) as archive:
        files = {
            name: content.read().decode()
            for member in archive
            if (name := member.name.partition("/")[2])
            and not (name.startswith("docs/") or "egg-info" in name)
            if (content := archive.extractfile(member))
        }
    git.commit(PROJECT, files)
    git.git(PROJECT, "tag", VERSION)
