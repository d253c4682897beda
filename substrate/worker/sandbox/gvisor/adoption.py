"""Adopts a build of gVisor for new sandboxes, once it has passed the self-test on this machine."""

from __future__ import annotations

import sys
import tempfile
from functools import partial
from pathlib import Path

from substrate.errors import SetupError
from substrate.images import Image
from substrate.provision import Report, runsc_cache
from substrate.provision.cache import announce
from substrate.provision.gvisor import Runsc
from substrate.provision.runsc_choice import choose
from substrate.worker.sandbox.namespaces import complaint_of, require_namespaces

SELF_TEST_SECONDS = 90


def adopt_runsc(runtime: Image, report: Report | None = None) -> Runsc:
    """`runtime` is the default image, whose Python the self-test runs."""
    require_namespaces()  # Or each build would be blamed in turn.
    return choose(report, partial(_require_pass, runtime, report))


def _require_pass(runtime: Image, report: Report | None, build: Runsc) -> None:
    if runsc_cache.has_passed(build):
        return
    announce(report, f"Testing runsc {build.version}")
    with tempfile.TemporaryDirectory(prefix="ax-runsc-") as scratch:
        command = [sys.executable, "-P", "-m", "substrate.worker.sandbox.gvisor.self_test"]
        command += [str(build.path), str(runtime.rootfs), scratch]
        cause = complaint_of(command, Path(), SELF_TEST_SECONDS)
    if cause:
        raise SetupError(f"runsc {build.version} (build {build.build_id}) failed its self-test: {cause}")
    runsc_cache.record_pass(build)
