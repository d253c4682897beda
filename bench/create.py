"""`create` to the first command's result, from the default image and from a golden template."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from statistics import median

from ax_api.demo.job import COUNTER, COUNTER_PORT
from bench import released
from bench.harness import Bench
from substrate.client.endpoint import Endpoint

TARGET = 1 / 4
PAUSE, BURST, BURST_PAUSE, WARM_UPS = 1.0, 8, 6.0, 3
KINDS = {"the default image": "", "a golden template": "server"}

# Each side runs this on its own client. It prints the seconds of each create, in groups.
PROGRAM = """
import json, sys, time
import substrate

command, port, template, patterns = json.loads(sys.argv[1])
with substrate.connect() as client:
    if template:
        client.create_template(template, golden=True, command=command, port=port)
    for groups, size, pause in patterns:
        timings = []
        for _ in range(groups):
            time.sleep(pause)
            actors, seconds = [], []
            for _ in range(size):
                began = time.perf_counter()
                actors.append(client.create(template=template) if template else client.create())
                assert actors[-1].exec(["echo", "ready"]).stdout == b"ready\\n"
                seconds.append(time.perf_counter() - began)
            timings.append(seconds)
            for actor in actors:
                actor.delete()
        print(json.dumps(timings))
"""


def run(bench: Bench) -> None:
    patterns = [
        (WARM_UPS + bench.rounds(20), 1, PAUSE),
        (WARM_UPS + bench.rounds(4), BURST, BURST_PAUSE),
        (1, BURST * bench.rounds(8), BURST_PAUSE),
    ]
    for name, template in KINDS.items():
        argument = json.dumps([COUNTER, COUNTER_PORT, template, patterns])
        with released.cluster(bench) as release:
            theirs = _figures(release.python(PROGRAM, argument))
        with bench.cluster() as (cluster, _):
            endpoint = Endpoint.of_home(cluster.home)
            reach = os.environ | {"AX_SERVER": endpoint.server, "AX_TOKEN": endpoint.token}
            command = [sys.executable, "-P", "-c", PROGRAM, argument]
            ours = _figures(subprocess.check_output(command, env=reach, text=True))
        for pattern, at_most in zip(ours, (TARGET, None, None), strict=True):
            figure = f"Create to first result, {name}: {pattern}"
            bench.compare(figure, "ms", ours[pattern], theirs[pattern], "release 0.1.0", at_most=at_most)


def _figures(output: str) -> dict[str, float]:
    singles, bursts, (unbroken,) = map(json.loads, output.splitlines())
    return {
        "one at a time, p50": 1000 * median(seconds for (seconds,) in singles[WARM_UPS:]),
        f"bursts of {BURST}, mean": 1000 * median(sum(burst) / BURST for burst in bursts[WARM_UPS:]),
        f"{len(unbroken)} back to back, mean": 1000 * sum(unbroken) / len(unbroken),
    }
