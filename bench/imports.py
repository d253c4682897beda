"""Importing a large Python package from a kept folder, against the same Python and files outside gVisor."""

from __future__ import annotations

import subprocess
from functools import partial
from statistics import median

from ax_api.demo.agents import PACKAGES, python_packages
from bench.harness import Bench, timed
from substrate.images import ImageCache, runtime_command

PACKAGE = "anthropic"
PROGRAM = f"import sys; sys.path.insert(0, sys.argv[1]); import {PACKAGE}"


def run(bench: Bench) -> None:
    archive = python_packages(PACKAGE, report=print)
    subprocess.run(["tar", "-xf", archive, "-C", bench.scratch], check=True)
    arguments = ["-I", "-B", "-c", PROGRAM]
    python = runtime_command(str(ImageCache().default().rootfs))
    outside = partial(subprocess.run, [*python, *arguments, bench.scratch / "packages"], check=True)
    with bench.cluster() as (_, client), client.create() as actor:
        actor.upload(bench.scratch / "packages", PACKAGES)

        def inside() -> None:
            assert not (done := actor.exec(["python3", *arguments, PACKAGES])).exit_code, done.stderr

        pairs = [(timed(inside), timed(outside)) for _ in range(bench.rounds(7))]
    ours, theirs = map(median, zip(*pairs, strict=True))
    bench.compare(f"import {PACKAGE} (gvisor), p50", "s", ours, theirs, "the same outside gVisor")
