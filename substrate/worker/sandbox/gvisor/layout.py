"""The images and kept folders of a sandbox, known before its actor is, and its OCI configuration."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from substrate.guest.paths import IMAGE
from substrate.images import runtime_command, xattrs
from substrate.model import specs
from substrate.proto.control_pb2 import ActorSpec

TOOLS = "/.ax"
PYTHON = [*runtime_command(f"{TOOLS}/runtime"), "-I", "-S", "-B"]


def guest_command(module: str) -> list[str]:
    return [*PYTHON, "-c", f"import sys; sys.path.append('{TOOLS}'); from guest.{module} import main; main()"]


# Newer runsc builds refuse to restore under other arguments, so these must never change.
GUEST = guest_command("main")

MAX_PROCESSES = 1024
MAX_OPEN_FILES = 65536
MIN_CPUS = 2  # Threads still run in parallel, and a program that sees one CPU may leave out its locks.
CAPABILITIES = list(xattrs.CAPABILITIES)


@dataclass(frozen=True)
class Layout:
    image: str
    runtime: str
    layers: tuple[str, ...]  # Sorted, so that a folder comes before those inside it.
    # What its programs see. runsc fixes both when it creates the sandbox.
    memory: int = specs.DEFAULT_MEMORY_LIMIT
    cpus: int | None = None  # All that the worker has.
    for_image: bool = False
    has_filestores: bool = True

    @classmethod
    def of(cls, spec: ActorSpec, layers: Iterable[str]) -> Layout:
        cpus = max(math.ceil(spec.cpu), MIN_CPUS)
        return cls(
            spec.image_digest,
            spec.runtime_digest,
            tuple(sorted(layers)),
            specs.memory_limit(spec),
            cpus if spec.cpu and cpus < len(os.sched_getaffinity(0)) else None,
            spec.for_image,
        )

    def source(self, layer: str) -> tuple[str, PurePosixPath]:
        """Where a layer is mounted in a slot: a folder of the slot, and the path inside that.

        Nested layers nest on the host too. Otherwise attaching the outer one would hide the inner one.
        """
        outermost = next(other for other in self.layers if PurePosixPath(layer).is_relative_to(other))
        return f"layer-{self.layers.index(outermost)}", PurePosixPath(layer).relative_to(outermost)

    def folder(self, slot: Path, layer: str) -> Path:
        return slot.joinpath(*self.source(layer))

    def configuration(
        self, slot: Path, root: Path, tools: Path, tmp: Path | None = None, *, emulates_setuid: bool = False
    ) -> dict[str, Any]:
        """`tmp` is an empty folder for the filestore of /tmp. Without one, that is kept in memory."""
        tmp_mount, hint = _mount("/tmp", "tmpfs", "tmpfs", "mode=1777"), {}
        if self.for_image:  # runsc skips a mount of an unknown type, and then adds no tmpfs of its own.
            tmp_mount = _mount("/tmp", "unmounted", "none")
        elif tmp:  # Not a folder of the root, whose overlay keeps a whiteout for each name that was deleted.
            tmp_mount = _mount("/tmp", "bind", tmp, "mode=1777")
            hint = {"source": str(tmp), "type": "tmpfs", "share": "container", "options": "rw,mode=1777"}
        # The guest's children lose this one at their exec, since the bounding set lacks it.
        guests = [*CAPABILITIES, "CAP_SYS_ADMIN"] if emulates_setuid else CAPABILITIES
        mounts = [
            _mount("/proc", "proc", "proc"),
            _mount("/sys/fs/cgroup", "tmpfs", "tmpfs", "mode=755"),
            tmp_mount,
            _mount("/dev/shm", "tmpfs", "tmpfs", "mode=1777"),
            _mount(TOOLS, "bind", tools, "rbind", "ro"),
            *([_mount(IMAGE, "bind", root, "bind", "ro")] if self.for_image else []),
            *(_mount(at, "bind", self.folder(slot, at), "rbind", "rslave", "rw") for at in self.layers),
        ]
        cpus = self.cpus or len(os.sched_getaffinity(0))
        limits = {"RLIMIT_NPROC": MAX_PROCESSES, "RLIMIT_NOFILE": MAX_OPEN_FILES}
        return {
            "ociVersion": "1.0.2",
            "hostname": "sandbox",
            "root": {"path": str(root)},
            "process": {
                "args": GUEST,
                "env": ["LC_ALL=C"],
                "cwd": "/",
                "user": {"uid": 0, "gid": 0},
                "capabilities": {"bounding": CAPABILITIES, "effective": guests, "permitted": guests},
                "rlimits": [{"type": name, "soft": limit, "hard": limit} for name, limit in limits.items()],
            },
            "mounts": mounts,
            "annotations": {f"dev.gvisor.spec.mount.tmp.{key}": value for key, value in hint.items()},
            "linux": {
                "rootfsPropagation": "rslave",
                "cgroupsPath": "/ax-sandbox",
                "resources": {"memory": {"limit": self.memory}, "cpu": {"cpus": f"0-{cpus - 1}"}},
                "namespaces": [{"type": kind} for kind in ("pid", "ipc", "uts", "mount", "network")],
            },
        }


def _mount(destination: str, kind: str, source: str | Path, *options: str) -> dict[str, Any]:
    return {"destination": destination, "type": kind, "source": str(source), "options": options}
