"""Find a runsc that can take our snapshots, or fetch one."""

import contextlib
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from substrate.errors import SetupError
from substrate.provision import debian
from substrate.provision.cache import Report, announce, build_once, cache_dir

# Older builds compress every image, and cannot resume a sandbox in place after a checkpoint.
OLDEST_VERSION = "20240729"
# The release that we test, and whose control socket and images we know.
KNOWN_RELEASE = f"{OLDEST_VERSION}.0"
# Until then a half-open TCP connection deadlocks a restore, and we can spot one in the oldest's images alone.
MENDED_VERSION = "20250106"
# Pinned to the version that Debian ships, so that every machine runs the one we test.
RELEASE_URL = f"https://storage.googleapis.com/gvisor/releases/release/{KNOWN_RELEASE}"


@dataclass(frozen=True)
class Runsc:
    path: Path
    version: str
    """The release's date and number, such as `20240729.0`."""
    build_id: str
    """A short hash of the binary. A RAM image restores only under the build that wrote it."""


def runsc(report: Report | None = None) -> Runsc:
    """`$AX_RUNSC`, else a new enough runsc on PATH, else Debian's package, else gVisor's release."""
    if chosen := os.environ.get("AX_RUNSC"):
        try:
            return identify(Path(shutil.which(chosen) or chosen).expanduser())
        except SetupError as error:
            raise SetupError(
                f"AX_RUNSC: {error}. Point it at a newer runsc, or unset it to have one fetched."
            ) from None
    if on_path := shutil.which("runsc"):
        with contextlib.suppress(SetupError):
            return identify(Path(on_path))
    folder = build_once(cache_dir() / "programs" / "runsc", lambda draft: _fetch(draft, report))
    return identify(folder / "runsc")


def identify(path: Path) -> Runsc:
    """Describe the binary at `path`, or refuse it."""
    path = path.resolve()
    try:
        version, build_id = _remembered_facts(path)
    except OSError as error:
        raise SetupError(f"cannot run {path}: {error.strerror}") from None
    if version < OLDEST_VERSION:
        raise SetupError(
            f"{path} is runsc {version}, which is too old to write the uncompressed checkpoints "
            f"that snapshots need ({OLDEST_VERSION} or later does)"
        )
    if version != KNOWN_RELEASE and version < MENDED_VERSION:
        raise SetupError(
            f"{path} is runsc {version}, which can write checkpoints that never restore "
            f"(use {OLDEST_VERSION}, or {MENDED_VERSION} or later)"
        )
    return Runsc(path, version, build_id)


def _remembered_facts(path: Path) -> tuple[str, str]:
    info = path.stat()
    key = repr((str(path), info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns))
    note = cache_dir() / "runsc-builds" / hashlib.sha256(key.encode()).hexdigest()[:32]
    with contextlib.suppress(OSError, ValueError):
        version, build_id = json.loads(note.read_bytes())
        return version, build_id
    version = _ask_version(path)
    with path.open("rb") as binary:
        build_id = hashlib.file_digest(binary, "sha256").hexdigest()[:16]
    # The note only saves time, so a read-only cache is fine, and a torn one fails to parse.
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps([version, build_id]))
    return version, build_id


def _ask_version(path: Path) -> str:
    try:
        output = subprocess.run(
            [path, "--version"], capture_output=True, text=True, errors="replace", timeout=30
        ).stdout
    except subprocess.TimeoutExpired:
        raise SetupError(f"{path} does not answer --version") from None
    if found := re.match(r"runsc version \S*?(20\d{6}(?:\.\d+)?)", output):
        return found[1]
    raise SetupError(f"{path} is not a release of runsc: its --version says {output[:80]!r}")


def _fetch(folder: Path, report: Report | None) -> None:
    failures = []
    for source, fetch in (("Debian", _from_debian), ("gVisor's releases", _from_release)):
        try:
            fetch(folder / "runsc", report)
            identify(folder / "runsc")
            return
        except SetupError as error:
            failures.append(f"from {source}: {error}")
    raise SetupError(
        f"cannot fetch runsc ({'; '.join(failures)}). "
        f"Install gVisor {OLDEST_VERSION}, or {MENDED_VERSION} or later, "
        "and put runsc on PATH or name it in AX_RUNSC."
    )


def _from_debian(binary: Path, report: Report | None) -> None:
    release = debian.codename()
    if release is None:
        raise SetupError("this system is not Debian")
    suite = "bookworm-backports" if release == "bookworm" else release
    announce(report, f"Fetching runsc from Debian {suite}")
    with tempfile.TemporaryDirectory(dir=binary.parent) as files:
        debian.unpack("runsc", suite, Path(files))
        Path(files, "usr/bin/runsc").rename(binary)


def _from_release(binary: Path, report: Report | None) -> None:
    import httpx

    announce(report, "Fetching runsc from gVisor's releases")
    url = f"{RELEASE_URL}/{platform.machine()}/runsc"
    digest = hashlib.sha512()
    try:
        with httpx.Client(follow_redirects=True, timeout=60) as client, binary.open("wb") as file:
            published = client.get(f"{url}.sha512").raise_for_status().text.partition(" ")[0].strip()
            with client.stream("GET", url) as response:
                for chunk in response.raise_for_status().iter_bytes():
                    digest.update(chunk)
                    file.write(chunk)
    except httpx.HTTPError as error:
        raise SetupError(f"cannot download {url}: {error}") from None
    if digest.hexdigest() != published:
        raise SetupError(f"{url} does not match its published checksum")
    binary.chmod(0o755)
