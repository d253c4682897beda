"""The read-only /.ax of every sandbox: the guest, and a Python and a git that work in any image."""

from __future__ import annotations

import shlex
import shutil
import subprocess
from pathlib import Path

from substrate import guest
from substrate.guest import paths, tracing
from substrate.images import Image, runtime_command
from substrate.images.default import compile_command
from substrate.worker.sandbox import mounts
from substrate.worker.sandbox.gvisor.layout import TOOLS, guest_command

RUNTIME = f"{TOOLS}/runtime"
GIT_CORE = f"{RUNTIME}/usr/libexec/git-core"


def assemble_tools(folder: Path, runtime: Image, *, emulates_setuid: bool) -> None:
    shutil.copytree(
        Path(guest.__file__).parent, folder / "guest", ignore=shutil.ignore_patterns("__pycache__")
    )
    # Compiling in each sandbox would cost time, and leave garbage in its RAM.
    command = [*compile_command(runtime.rootfs), "-d", f"{TOOLS}/guest", str(folder / "guest")]
    subprocess.run(command, check=True, env={}, umask=0o022)
    git_settings = {
        "GIT_EXEC_PATH": f"{TOOLS}/git-core",
        "GIT_TEMPLATE_DIR": f"{RUNTIME}/usr/share/git-core/templates",
    }
    git_trust = {"GIT_SSL_CAINFO": f"${{SSL_CERT_FILE:-{RUNTIME}/usr/ssl/cacert.pem}}"}
    for name, program, settings in (
        ("bin/python3", f"{RUNTIME}/usr/bin/python3", {}),
        ("bin/git", f"{RUNTIME}/usr/bin/git", git_settings | git_trust),
        ("git-core/git", f"{RUNTIME}/usr/bin/git", {}),
        ("git-core/git-remote-http", f"{GIT_CORE}/git-remote-http", {}),
        ("git-core/git-remote-https", f"{GIT_CORE}/git-remote-http", {}),
    ):
        _write_launcher(folder / name, [*runtime_command(RUNTIME)[:-1], program], settings)
    modules = {paths.EXPORT_CHANGES: "changes"}
    if emulates_setuid and tracing.SUPPORTED:
        modules |= {paths.SETUID_STUB: "setuid.stub", paths.SETUID_LAUNCHER: "setuid.launcher"}
    for name, module in modules.items():
        _write_launcher(folder / Path(name).relative_to(TOOLS), guest_command(module), {})
    for name in (RUNTIME, paths.IMAGE):
        (folder / Path(name).relative_to(TOOLS)).mkdir()
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)
    mounts.bind(runtime.rootfs, folder / "runtime")


def _write_launcher(path: Path, command: list[str], settings: dict[str, str]) -> None:
    """A script that starts a command with our own loader, since the image may have another or none."""
    exports = "".join(f'export {name}="{value}"\n' for name, value in settings.items())
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!{command[0]} {RUNTIME}/usr/bin/bash\n{exports}exec {shlex.join(command)} "$@"\n')
