"""E2B's code interpreter from end to end: `ax e2b interpreter`, and then the official SDK in sandboxes."""

from __future__ import annotations

import hashlib
import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median
from unittest.mock import patch

import httpx
from e2b import TimeoutException
from e2b_code_interpreter import Sandbox
from packaging.utils import parse_wheel_filename

from ax_api.e2b.interpreter.sandbox.address import PORT
from ax_api.e2b.interpreter.template import NAME, PACKAGES
from bench.harness import Bench, timed
from substrate.images import default
from substrate.model.egress_rules import HOST_LOOPBACK
from substrate.provision.cache import build_once, cache_dir

PLOT = "import matplotlib.pyplot as plt; plt.plot([1, 2], [3, 5]); plt.title('Rise'); plt.show()"
DRAW = "import random, numpy; random.random(), numpy.random.rand()"


def run(bench: Bench) -> None:
    with package_index() as index, bench.cluster(allow_loopback=True) as (cluster, client):

        def ax(*arguments: str) -> str:
            return subprocess.check_output(
                [sys.executable, "-P", "-m", "ax_api", "e2b", *arguments],
                env=os.environ | {"AX_HOME": str(cluster.home)},
                text=True,
            )

        bench.compare("ax e2b interpreter", "s", timed(lambda: ax("interpreter", "--index-url", index)))
        exports = (shlex.split(line)[1].partition("=") for line in ax("env").splitlines())
        with patch.dict(os.environ, {name: value for name, _, value in exports}):
            check()
            bench.compare("a new interpreter, its first plot and its end", "s", timed(first_plot))
            with Sandbox.create() as sandbox, client.create(template=NAME) as box:
                direct = partial(box.request, "POST", "/execute", json={"code": "1"})
                direct().raise_for_status()
                pairs = [
                    (timed(lambda: sandbox.run_code("1")), timed(direct)) for _ in range(bench.rounds(50))
                ]
    ours, theirs = map(median, zip(*pairs, strict=True))
    bench.compare("run_code, p50", "s", ours, theirs, "the same request from our own client")


def first_plot() -> None:
    with Sandbox.create() as sandbox:
        [plot] = sandbox.run_code(PLOT).results
    assert plot.png.startswith("iVBORw0KGgo") and plot.chart.title == "Rise", plot


def check() -> None:
    """What the tests cannot see, as they run the server outside a sandbox."""
    with Sandbox.create(envs={"GIVEN": "é"}) as sandbox, Sandbox.create() as other:
        sandbox.files.write("table.csv", "a,b\n1,2\n")
        assert sandbox.run_code("import pandas; pandas.read_csv('table.csv')").results[0].data["b"] == [2]
        said = sandbox.run_code("echo $GIVEN $USER $PWD", language="bash").logs.stdout
        assert "".join(said) == "é user /home/user\n", said
        draws = [each.run_code(DRAW).text.strip("()").split(", ") for each in (sandbox, other)]
        assert len({*draws[0], *draws[1]}) == 4, draws

        slow = "import time; print('early', flush=True); time.sleep(4); print('late')"  # Frozen in between.
        assert sandbox.run_code(slow, timeout=60).logs.stdout == ["early\n", "late\n"]

        context = sandbox.create_code_context(cwd="/tmp")
        try:
            sandbox.run_code(
                "import os, time; kept = os.getcwd(); time.sleep(600)", context=context, timeout=3
            )
        except TimeoutException:
            sandbox.pause()
        assert sandbox.connect().run_code("kept + os.environ['GIVEN']", context=context).text == "/tmpé"

        url, host = os.environ["E2B_SANDBOX_URL"], {"host": sandbox.get_host(PORT)}
        assert httpx.post(f"{url}/execute", headers=host, json={"code": "1"}).status_code == 401


@contextmanager
def package_index() -> Iterator[str]:
    """The interpreter's packages, downloaded once and served on loopback."""

    def download(folder: Path) -> None:
        options = ["--only-binary", ":all:", "--python-version", default.PYTHON.removeprefix("python")]
        pip = [sys.executable, "-m", "uv", "tool", "run", "--quiet", "pip", "download", "--quiet"]
        subprocess.run([*pip, "--disable-pip-version-check", *options, "-d", folder, *PACKAGES], check=True)
        for wheel in list(folder.iterdir()):
            os.renames(wheel, folder / parse_wheel_filename(wheel.name)[0] / wheel.name)

    recipe = hashlib.sha256(repr((PACKAGES, default.PYTHON)).encode()).hexdigest()[:16]
    folder = build_once(cache_dir() / "bench" / f"interpreter-{recipe}", download)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Quiet, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{HOST_LOOPBACK}:{server.server_port}"
        finally:
            server.shutdown()


class _Quiet(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *arguments: object) -> None:
        pass
