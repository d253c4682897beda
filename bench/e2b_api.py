"""E2B's official package against our own client: the same work, in turns, in one sandbox."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

from bench.harness import Bench, timed

COMMANDS, TRANSFERS, CREATES = 300, 10, 20
FILE_BYTES = 100_000_000
MOST_FOR_A_COMMAND, MOST_FOR_A_FILE = 1.5, 1.2


def run(bench: Bench) -> None:
    with bench.cluster(workers=1) as (cluster, client):
        point_at(cluster.home)
        from e2b import Sandbox  # Only now, so that it has never seen E2B's own address.

        def compare(
            name: str,
            rounds: int,
            theirs: Callable[[], object],
            ours: Callable[[], object],
            most: float | None,
        ) -> None:
            pairs = [(timed(theirs), timed(ours)) for _ in range(bench.rounds(rounds) + 1)][1:]
            through, direct = (median(times) * 1000 for times in zip(*pairs, strict=True))
            bench.compare(name, "ms", through, direct, "our client", at_most=most)

        def create_natively() -> None:
            with client.create(image="ax.internal/base", user="user") as made:
                made.resume()

        compare("Create and kill", CREATES, lambda: Sandbox.create().kill(), create_natively, None)
        with Sandbox.create(timeout=3600) as sandbox:
            box, data, path = client.get(sandbox.sandbox_id), os.urandom(FILE_BYTES), "/home/user/large"
            compare(
                "A command",
                COMMANDS,
                lambda: sandbox.commands.run("true"),
                lambda: box.exec(["/bin/bash", "-l", "-c", "true"]),  # What the package asks for.
                MOST_FOR_A_COMMAND,
            )
            compare(
                "Writing 100 MB",
                TRANSFERS,
                lambda: sandbox.files.write(path, data),
                lambda: box.write_file(path, data),
                MOST_FOR_A_FILE,
            )
            compare(
                "Reading 100 MB",
                TRANSFERS,
                lambda: sandbox.files.read(path, format="bytes"),
                lambda: box.read_file(path),
                MOST_FOR_A_FILE,
            )


def point_at(home: Path) -> None:
    """Do what `eval "$(ax e2b env)"` does."""
    env = {name: value for name, value in os.environ.items() if name not in ("AX_SERVER", "AX_TOKEN")}
    command = [sys.executable, "-P", "-m", "ax_api", "e2b", "env"]
    printed = subprocess.check_output(command, env=env | {"AX_HOME": str(home)}, text=True)
    os.environ.update(shlex.split(line)[1].partition("=")[::2] for line in printed.splitlines())
