"""A small server: us against Ray's own sandbox, with the same runsc and image."""

from __future__ import annotations

import platform
import shlex
import time
from pathlib import Path
from statistics import median

from bench.baselines import ray_sandbox
from bench.counters import counters
from bench.harness import Bench, timed
from bench.small_server import PAUSE
from substrate.errors import SetupError
from substrate.provision import debian
from substrate.provision.cache import build_once, cache_dir

PEER = "ray.experimental.sandbox"


def mkfs_erofs() -> Path:
    """Ray needs erofs-utils 1.7. Debian 13's runs on Debian 12 too, with its own C library."""
    folder = cache_dir() / "programs" / "erofs-utils"

    def fetch(draft: Path) -> None:
        for package in ("erofs-utils", "libc6"):
            debian.unpack(package, "trixie", draft)
        libraries = Path(f"usr/lib/{platform.machine()}-linux-gnu")
        loader = next((draft / libraries).glob("ld-linux*")).relative_to(draft)
        words = [folder / loader, "--library-path", folder / libraries, folder / "usr/bin/mkfs.erofs"]
        (draft / "mkfs.erofs").write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
        (draft / "mkfs.erofs").chmod(0o755)

    if debian.codename() is None:
        raise SetupError("it needs mkfs.erofs, which this benchmark can fetch only on Debian")
    return build_once(folder, fetch) / "mkfs.erofs"


def run(bench: Bench) -> None:
    cycles = bench.rounds(20)
    try:
        peer = ray_sandbox.measure(bench.scratch / "peer", cycles, PAUSE, mkfs_erofs())
    except SetupError as error:
        peer = {"refusal": str(error)}
    if "refusal" in peer:
        bench.series["notes"] = [f"`{PEER}` did not run: {peer['refusal']}"]
        print(f"  {bench.series['notes'][0]}")
        return
    wakes, suspends = [], []
    with bench.cluster(workers=2, slots=4) as (_, client):
        (counter,) = counters(client, 1)
        counter.visit()
        for _ in range(cycles):
            suspends.append(timed(counter.actor.suspend))
            time.sleep(PAUSE)
            wakes.append(timed(counter.visit))
    for name, ours, theirs in (
        ("gvisor, cached: request to first reply, p50", wakes, peer["wakes"]),
        ("gvisor: suspend, p50", suspends, peer["suspends"]),
    ):
        bench.compare(name, "ms", 1000 * median(ours), 1000 * median(theirs), PEER)
    bench.series["notes"] = [
        "Our suspend ends with the snapshot in S3. Ray's stays on the node's disk.",
        "Ray restores with `background=False`: its default needs runsc 20240930 or later.",
        "Ray's sandbox is called in-process, with no Ray cluster, and its request goes by `runsc exec`.",
    ]
