"""Checks that this machine can run a cluster. Each failure names its fix."""

from __future__ import annotations

import os
import platform
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from substrate.client.blocking import Client
from substrate.client.endpoint import Endpoint
from substrate.cluster.home import Home
from substrate.cluster.launch import ThrowawayCluster
from substrate.errors import Error, SetupError
from substrate.images import ImageCache
from substrate.provision import Report
from substrate.provision.cache import remove_tree
from substrate.provision.programs import redis_server
from substrate.system import subordinate_ids
from substrate.worker.sandbox.gvisor.adoption import adopt_runsc
from substrate.worker.sandbox.namespaces import complaint_of, require_namespaces

OLDEST_KERNEL = (5, 12)  # For overlays in a user namespace, and mount_setattr.


class Finding(NamedTuple):
    subject: str
    passed: bool
    detail: str


def diagnose(home: Path, report: Report) -> Iterator[Finding]:
    checks: dict[str, Callable[[], str]] = {
        "kernel": _kernel,
        "namespaces": _namespaces,
        "overlay in AX_HOME": lambda: _in_scratch(home, _overlay),
        "redis-server": lambda: str(redis_server(report)),
        "default image": lambda: ImageCache().default(report).digest[:12],
        "runsc": lambda: _runsc(report),
    }
    ready = True
    for subject, check in checks.items():
        yield (finding := _attempt(subject, check))
        ready &= finding.passed
    if ready:
        yield _attempt("checkpoint and restore", lambda: _in_scratch(home, _round_trip))


def _attempt(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, True, check())
    except (Error, OSError) as error:
        return Finding(subject, False, str(error))


def _in_scratch(home: Path, check: Callable[[Path], str]) -> str:
    Home(home).create()
    scratch = Path(tempfile.mkdtemp(prefix="doctor-", dir=home))
    try:
        return check(scratch)
    finally:
        remove_tree(scratch)


def _kernel() -> str:
    release = platform.release()
    if platform.system() != "Linux" or tuple(map(int, re.findall(r"\d+", release)[:2])) < OLDEST_KERNEL:
        raise SetupError(
            f"{platform.system()} {release} will not do. Use Linux 5.12 or later, in a VM if need be"
        )
    return release


def _namespaces() -> str:
    require_namespaces()
    if os.geteuid() == 0:
        return "as root"
    if subordinate_ids.prefix():
        return "without root, with subordinate ids"
    return "without root, and with one user id. For more, see docs/reference/users.md"


def _overlay(scratch: Path) -> str:
    for name in ("lower", "upper", "work", "merged"):
        (scratch / name).mkdir()
    options = "lowerdir=lower,upperdir=upper,workdir=work,userxattr"
    try:
        os.setxattr(scratch / "upper", "user.probe", b"")
        refusal = complaint_of(["mount", "-t", "overlay", "-o", options, "overlay", "merged"], scratch)
    except OSError as error:
        refusal = f"no extended attributes: {error.strerror}"
    if refusal:
        raise SetupError(f"{refusal}. Put AX_HOME on a local ext4, xfs or btrfs file system")
    return str(scratch.parent)


def _runsc(report: Report) -> str:
    build = adopt_runsc(ImageCache().default(), report)
    return f"{build.version} at {build.path}"


def _round_trip(scratch: Path) -> str:
    word = secrets.token_hex(8)
    with (
        ThrowawayCluster(home=scratch, workers=1, slots=1) as cluster,
        Client(Endpoint.of_home(cluster.home)) as client,
        client.create() as box,
    ):
        box.shell().run(f"in_ram={word}; echo {word} > on-disk")
        box.suspend()
        if (found := box.shell().run("echo $in_ram $(cat on-disk)").stdout) != f"{word} {word}\n".encode():
            raise SetupError(
                f"the sandbox came back with {found!r}. Unset AX_RUNSC, or try another runsc build"
            )
        return "a shell's memory and files came back"
