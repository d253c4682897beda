"""What `ax get tasks` costs, beside the least that any Python gRPC client does."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median

from bench.harness import Bench, timed

TASKS = 50


def run(bench: Bench) -> None:
    with bench.cluster(workers=1, slots=2) as (cluster, _):
        environ = {
            name: value
            for name, value in os.environ.items()
            if name not in ("AX_SERVER", "AX_TOKEN", "PYTHONDONTWRITEBYTECODE")
        }
        # Both sides run from bytecode, as installed programs do. The first round writes it.
        environ |= {"AX_HOME": str(cluster.home), "PYTHONPYCACHEPREFIX": str(bench.scratch / "bytecode")}
        start = partial(subprocess.run, env=environ, check=True, capture_output=True)
        ax = str(Path(sys.executable).with_name("ax"))
        tasks = [
            {"kind": "Task", "metadata": {"name": f"task-{number}"}, "spec": {"suspend": True}}
            for number in range(TASKS)
        ]
        start([ax, "apply", "-f", "-"], input=json.dumps(tasks).encode())
        start([ax, "wait", "tasks", "--all", "--for", "Suspended"])
        ours, baseline = [], []
        for _round in range(1 + bench.rounds(100)):
            ours.append(timed(lambda: start([ax, "get", "tasks"])))
            baseline.append(timed(lambda: start([sys.executable, "-c", "import grpc"])))
    bench.compare(
        f"`ax get tasks` with {TASKS} Tasks, p50",
        "ms",
        1000 * median(ours[1:]),
        1000 * median(baseline[1:]),
        "`import grpc`",
        at_most=2,
    )
