"""Runs a command in namespaces of its own, and names the fix where the host forbids that."""

from __future__ import annotations

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from substrate.errors import SetupError
from substrate.system import subordinate_ids

SYSCTL = Path("/proc/sys")
# The shell stays as PID 1, where it reaps the processes that runsc orphans.
_UNDER_INIT = ["/bin/sh", "-c", '"$@"; exit $?', "ax-worker"]
# A setting, the value that forbids user namespaces, one that allows them, and who forbids them.
_SWITCHES = (
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0", "AppArmor, as on Ubuntu 24.04,"),
    ("kernel.unprivileged_userns_clone", "0", "1", "The kernel"),
    ("user.max_user_namespaces", "0", "15000", "The kernel"),
)


def in_namespaces(command: list[str]) -> list[str]:
    unshare = subordinate_ids.prefix() or ("unshare", *(["--map-root-user"] if os.geteuid() else []))
    return [*unshare, "--mount", "--pid", "--mount-proc", "--kill-child", *_UNDER_INIT, *command]


def require_namespaces() -> None:
    if not shutil.which("unshare"):
        raise SetupError("there is no `unshare` on PATH. Install util-linux")
    if refusal := complaint_of(["true"], Path("/")):
        raise SetupError(explain_refusal(refusal))


def complaint_of(command: list[str], cwd: Path, seconds: float = 30) -> str:
    """Run a short command in namespaces. Returns why it failed, or nothing."""
    try:
        done = subprocess.run(
            in_namespaces(command), input=b"", capture_output=True, cwd=cwd, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return f"it was not done after {seconds} s"
    complaint = " ".join(done.stderr.decode(errors="replace").split())[-1500:]
    return (complaint or "it failed") if done.returncode else ""


def explain_refusal(refusal: str) -> str:
    """Turn `refusal`, the message of a failed `unshare`, into advice for this host."""
    problem = f"a worker cannot make its namespaces ({refusal})"
    for name, forbidding, allowing, who in _SWITCHES:
        with suppress(OSError):  # Not every kernel has each setting.
            if SYSCTL.joinpath(*name.split(".")).read_text().strip() == forbidding:
                return (
                    f"{problem}. {who} forbids user namespaces here. Allow them once, as root: "
                    f"`echo {name}={allowing} | sudo tee /etc/sysctl.d/60-ax.conf && sudo sysctl --system`"
                )
    return f"{problem}. A container's defaults forbid them: docs/reference/deploy.md says how to allow them"
