"""Unpack a Debian package without root, from the mirror that the machine already uses."""

import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from substrate.errors import SetupError

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
TIMEOUT_SECONDS = 600


def codename() -> str | None:
    """This machine's Debian release, or None on any other system."""
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return None
    return release.get("VERSION_CODENAME") if release["ID"] == "debian" and shutil.which("apt-get") else None


def unpack(package: str, suite: str, target: Path) -> None:
    """Put the files of `package`, as `suite` has it, under `target`. Apt checks the signatures."""
    with _apt(suite) as (apt, state):
        _run([*apt, "download", f"{package}/{suite}"], state)
        _run(["dpkg-deb", "--extract", str(next(state.glob("*.deb"))), str(target)], state)


def download(groups: Sequence[Sequence[str]], suite: str, target: Path) -> list[list[Path]]:
    """The package files that each group needs on an empty system, less those of the groups before it."""
    found: list[list[Path]] = []
    (target / "partial").mkdir(parents=True)
    with _apt(suite) as (apt, state):
        (state / "status").touch()
        apt += ["-o", f"Dir::State::status={state}/status", "-o", f"Dir::Cache::archives={target}"]
        apt += ["-o", "Debug::NoLocking=true", "install", "--download-only", "--no-install-recommends"]
        for group in groups:
            apt += group
            _run(apt, state)
            found.append(sorted(set(target.glob("*.deb")).difference(*found)))
    return found


@contextmanager
def _apt(suite: str) -> Iterator[tuple[list[str], Path]]:
    """The start of an apt-get command that knows only `suite`, and its temporary folder."""
    with tempfile.TemporaryDirectory(prefix="ax-apt-") as name:
        state = Path(name)
        for folder in ("lists/partial", "cache/archives/partial", "parts"):
            (state / folder).mkdir(parents=True)
        (state / "sources.list").write_text(f"deb [signed-by={KEYRING}] {_mirror(state)} {suite} main\n")
        # The machine's update hooks look after its own lists and cache, which we leave alone.
        (state / "apt.conf").write_text(
            f'Dir::State::lists "{state}/lists"; Dir::Cache "{state}/cache";\n'
            f'Dir::Etc::sourcelist "{state}/sources.list"; Dir::Etc::sourceparts "{state}/parts";\n'
            'Acquire::Languages "none"; APT::Update::Error-Mode "any";\n'
            "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n"
            "#clear APT::Update::Post-Invoke-Success;\n"
        )
        apt = ["apt-get", "-qq", "-c", str(state / "apt.conf")]
        _run([*apt, "update"], state)
        yield apt, state


def _mirror(cwd: Path) -> str:
    listing = _run(
        ["apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(COMPONENT) $(REPO_URI)"],
        cwd,
    )
    rows = [line.split() for line in listing.splitlines()]
    mirrors = [
        row[2] for row in rows if len(row) == 3 and row[0] in (codename(), "stable") and row[1] == "main"
    ]
    if not mirrors:
        raise SetupError("apt's sources name no Debian mirror")
    # Vendors' repositories reuse the release's name, but only Debian's also has an updates suite.
    with_updates = {row[-1] for row in rows if row and row[0].endswith("-updates")}
    return next((mirror for mirror in mirrors if mirror in with_updates), mirrors[0])


def _run(command: list[str], cwd: Path) -> str:
    try:
        done = subprocess.run(
            command, cwd=cwd, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise SetupError(f"{command[0]} was not done after {TIMEOUT_SECONDS} s") from None
    if done.returncode:
        raise SetupError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout
