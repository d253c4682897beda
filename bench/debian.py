"""A Debian root made from Debian's packages, and an apt repository with more of them. Neither needs root."""

from __future__ import annotations

import hashlib
import posixpath
import subprocess
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from io import BytesIO
from pathlib import Path

from substrate.errors import SetupError
from substrate.provision import debian
from substrate.provision.cache import build_once, cache_dir, remove_tree

RECIPE = 1  # Raise this with any change to what is made.
MINIMAL = ("?essential", "apt", "mawk", "passwd", "usr-is-merged")
MERGED = ("bin", "sbin", "lib", "lib64")
LEFT_OUT = ("usr/share/doc/", "usr/share/info/", "usr/share/locale/")  # As in Debian's slim images.
FOLDERS = ("var/lib/dpkg/info", "var/lib/dpkg/updates", "var/lib/dpkg/triggers", "var/mail", "usr/local/bin")
# What the packages' own scripts would have made.
COPIES = {
    "usr/share/base-passwd/passwd.master": "etc/passwd",
    "usr/share/base-passwd/group.master": "etc/group",
    "usr/share/base-files/profile": "etc/profile",
    "usr/share/libc-bin/nsswitch.conf": "etc/nsswitch.conf",
}
LINKS = {"usr/bin/awk": "mawk", "usr/bin/which": "which.debianutils", "var/run": "/run"}
PAM = ("auth", "account", "password", "session", "session-noninteractive")


def prepare(installed: Sequence[str] = (), offered: Sequence[str] = (), left_out: Sequence[str] = ()) -> Path:
    """A cached folder with `root.tar` and `repository/`.

    The root has Debian's essential packages and `installed`, unpacked and recorded as installed, less the
    paths that match `left_out`. The repository has what `offered` needs beyond those.
    """
    if not (suite := debian.codename()):
        raise SetupError("making a Debian image needs a Debian machine")
    recipe = hashlib.sha256(repr((RECIPE, suite, installed, offered, left_out)).encode()).hexdigest()[:16]

    def build(folder: Path) -> None:
        base, more = debian.download([[*MINIMAL, *installed], offered], suite, folder / "packages")
        _write_root(base, folder / "root.tar", left_out)
        _write_repository(more, folder / "repository")
        remove_tree(folder / "packages")

    return build_once(cache_dir() / "bench" / f"debian-{recipe}", build)


def sources_layer(url: str) -> bytes:
    """A layer that points apt at the repository, served at `url`."""
    with tarfile.open(fileobj=(content := BytesIO()), mode="w") as layer:
        _add(layer, "etc/apt/sources.list", f"deb [trusted=yes] {url} ./\n".encode())
    return content.getvalue()


def _write_root(packages: list[Path], path: Path, left_out: Sequence[str]) -> None:
    status = ""
    with tarfile.open(path, "w") as root:
        for name in MERGED:
            _add(root, f"usr/{name}", kind=tarfile.DIRTYPE)
            _add(root, name, kind=tarfile.SYMTYPE, target=f"usr/{name}")
        for package in packages:
            control = _control(package)
            fields = dict(
                line.split(": ", 1) for line in control.splitlines() if line[0] != " " and ": " in line
            )
            name = fields["Package"] + f":{fields['Architecture']}" * (fields.get("Multi-Arch") == "same")
            listed = "".join(f"/{each}\n" for each in _add_files(root, package, left_out))
            _add(root, f"var/lib/dpkg/info/{name}.list", listed.encode())
            status += f"{control}Status: install ok installed\n\n"
        _add(root, "var/lib/dpkg/status", status.encode())
        _add(root, "var/lib/dpkg/info/format", b"1\n")
        _add(root, "etc/shells", b"/bin/sh\n/bin/bash\n")
        for name in PAM:
            _add(
                root, f"etc/pam.d/common-{name}", f"{name.partition('-')[0]} required pam_unix.so\n".encode()
            )
        for name in FOLDERS:
            _add(root, name, kind=tarfile.DIRTYPE)
        for name, target in LINKS.items():
            _add(root, name, kind=tarfile.SYMTYPE, target=target)


def _add_files(root: tarfile.TarFile, package: Path, left_out: Sequence[str]) -> Iterator[str]:
    """Yields the names that the package gives its files."""
    with _files(package) as files:
        for member in files:
            yield (name := posixpath.normpath(member.name))
            is_left_out = name.startswith(LEFT_OUT) or any(fnmatchcase(name, each) for each in left_out)
            if name in (".", *MERGED, *LINKS) or is_left_out:
                continue
            content = files.extractfile(member) if member.isreg() else None
            if name in COPIES and content:
                _add(root, COPIES[name], data := content.read())
                content = BytesIO(data)
            member.name, member.pax_headers = name, {}
            root.addfile(member, content)


@contextmanager
def _files(package: Path) -> Iterator[tarfile.TarFile]:
    with subprocess.Popen(["dpkg-deb", "--fsys-tarfile", package], stdout=subprocess.PIPE) as process:
        with tarfile.open(fileobj=process.stdout, mode="r|", bufsize=1 << 16) as files:
            yield files
        process.communicate()
    if process.returncode:
        raise SetupError(f"dpkg-deb cannot read {package.name}")


def _write_repository(packages: list[Path], folder: Path) -> None:
    folder.mkdir()
    index = ""
    for package in packages:
        file = package.rename(folder / f"{package.name.partition('_')[0]}.deb")
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        index += f"{_control(file)}Filename: ./{file.name}\nSize: {file.stat().st_size}\nSHA256: {digest}\n\n"
    (folder / "Packages").write_text(index)


def _control(package: Path) -> str:
    return subprocess.check_output(["dpkg-deb", "--field", package], encoding="utf-8")


def _add(
    tar: tarfile.TarFile, name: str, content: bytes = b"", *, kind: bytes = tarfile.REGTYPE, target: str = ""
) -> None:
    member = tarfile.TarInfo(name)
    member.type, member.size, member.linkname = kind, len(content), target
    member.mode = 0o644 if member.isreg() else 0o755
    tar.addfile(member, BytesIO(content))
