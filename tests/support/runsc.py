"""Builds of gVisor for tests. The suite runs on Debian's, or on the one that `AX_RUNSC` names."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from bench.chaos.rig import descendants
from substrate.provision import cache_dir, runsc_cache
from substrate.provision.gvisor import KNOWN_RELEASE, files_of
from substrate.provision.programs import runsc


def is_oldest_runsc():
    """That release cannot save deleted open files in a kept folder, or half-open connections."""
    return runsc().version == KNOWN_RELEASE


def use_cache_without_runsc(folder, monkeypatch):
    """So that a test's own builds, which a cache keeps for good, stay out of the machine's."""
    (folder / "programs").mkdir(parents=True)
    for shared in ("images", "programs/redis-server"):
        (folder / shared).symlink_to(cache_dir() / shared)
    monkeypatch.setenv("AX_CACHE", str(folder))


def sandbox_of(cluster, actor):
    """The actor's sandbox process, found by a file that it is made to hold."""
    mark = secrets.token_hex(8)
    actor.shell().run(f"exec 7> {mark}")
    sandboxes = descendants(cluster.process.pid, "runsc-sandbox")
    (process,) = [each for each in sandboxes if _holds(each.pid, mark)]
    return process


def build_under(cluster, actor):
    """The id of the cached build that the actor's sandbox runs."""
    process = sandbox_of(cluster, actor)
    (build,) = [
        build
        for build in runsc_cache.all_cached()
        if any(file.samefile(f"/proc/{process.pid}/exe") for file in files_of(build.path).values())
    ]
    return build.build_id


def _holds(pid, name):
    with suppress(OSError):
        for descriptor in list(Path(f"/proc/{pid}/fd").iterdir()):
            with suppress(OSError):
                if os.readlink(descriptor).endswith(name):
                    return True
    return False
