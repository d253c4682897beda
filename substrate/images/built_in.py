"""The built-in images that lie on the default one. Each is made on first use.

`base` adds the account `user`, with sudo. `dev` adds to that a C and C++ compiler, ssh and Node.
"""

import io
import json
import tarfile
from pathlib import Path

import msgspec

from substrate.images import default, layers
from substrate.images.cache import ImageCache, failing_as
from substrate.images.image import Image
from substrate.images.manifest import Layer, Manifest
from substrate.provision import conda
from substrate.provision.cache import Report, announce, build_once, remove_tree

# Raise this with any change to what `dev` holds, so that caches build it again.
DEV_RECIPE = 1

USER_ID = 1000
ETC = {
    "passwd": default.ETC["passwd"] + f"user:x:{USER_ID}:{USER_ID}::/home/user:/bin/bash\n",
    "group": default.ETC["group"] + f"user:x:{USER_ID}:\n",
}
SUDO = '#!/bin/sh\nexec /usr/bin/sudo-env /usr/bin/python3 -I -S -B /usr/libexec/sudo.py "$@"\n'
SHARED_FOLDERS = ("code", "usr/local", "usr/local/bin")

DEV_PREFIX = Path("/opt/dev")
# Python is there for its headers alone.
DEV_PACKAGES = f"gcc gxx binutils pkg-config openssh nodejs=22 python={default.PYTHON.removeprefix('python')}"
DEV_UNWANTED = """
    conda-meta man share/man share/doc share/info share/locale lib/python* lib/libpython* lib/**/lib*san.*
    lib/gcc/*/*/plugin bin/*lto-dump *-conda-*/sysroot/usr/share *-conda-*/sysroot/usr/lib64/locale
"""
DEV_PROGRAMS = """
    gcc cc g++ c++ cpp as ld ar nm ranlib strip objdump readelf pkg-config node npm npx
    ssh scp sftp ssh-add ssh-agent ssh-keygen ssh-keyscan
"""


def base(cache: ImageCache, user: str = "") -> Image:
    return _stacked(cache, None, user)


def dev(cache: ImageCache, report: Report | None = None, user: str = "") -> Image:
    def build(draft: Path) -> None:
        announce(report, "Building the image ax.internal/dev from conda-forge")
        _write_dev_layer(draft / "tar", draft / "files")
        remove_tree(draft / "files")
        (draft / "layer.json").write_bytes(msgspec.json.encode(_compressed(cache, draft)))

    # The archive stays, so that a cluster with a new store need not download the packages again.
    with failing_as("cannot build the image ax.internal/dev"):
        folder = build_once(cache.directory / "built-in" / f"dev-{DEV_RECIPE}", build)
    return _stacked(cache, folder, user)


def _stacked(cache: ImageCache, dev_folder: Path | None, user: str) -> Image:
    runtime = cache.default()
    with failing_as("cannot build a built-in image"), cache.scratch() as scratch:
        _write_account_layer(scratch / "tar", runtime)
        archives = {_compressed(cache, scratch): scratch / "archive"}
        env = dict(runtime.env)
        if dev_folder:
            layer = msgspec.json.decode((dev_folder / "layer.json").read_bytes(), type=Layer)
            archives[layer] = dev_folder / "archive"
            env["PATH"] += f":{DEV_PREFIX}/bin"
        config = msgspec.structs.replace(runtime.config, env=env, user=user)
        return cache.add(Manifest(config, tuple(archives), runtime.digest), archives)


def _compressed(cache: ImageCache, folder: Path) -> Layer:
    """Replace `tar` in the folder with `archive`."""
    with (folder / "tar").open("rb") as content:
        layer = layers.compress(content, folder / "archive", cache.limits)
    (folder / "tar").unlink()
    return layer


def _write_account_layer(path: Path, runtime: Image) -> None:
    with tarfile.open(path, "w") as tar:
        for name, content in ETC.items():
            _add(tar, f"etc/{name}", 0o644, content.encode())
        _add(tar, "home/user", 0o755, uid=USER_ID, gid=USER_ID)
        for name in SHARED_FOLDERS:
            _add(tar, name, 0o777)
        _add(tar, "usr/bin/sudo", 0o755, SUDO.encode())
        _add(tar, "usr/bin/sudo-env", 0o4750, (runtime.rootfs / "usr/bin/env").read_bytes(), gid=USER_ID)
        _add(tar, "usr/libexec/sudo.py", 0o644, Path(__file__).with_name("sudo.py").read_bytes())


def _write_dev_layer(path: Path, files: Path) -> None:
    conda.install(DEV_PACKAGES.split(), files, prefix=DEV_PREFIX, glibc=default.GLIBC)
    unwanted = {found for pattern in DEV_UNWANTED.split() for found in files.glob(pattern)}
    for record in files.glob("conda-meta/*.json"):
        if (package := json.loads(record.read_bytes()))["name"] in ("python", "pip", "tk"):
            unwanted |= {files / name for name in package["files"] if not name.startswith("include/python")}

    def wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if files / Path("/", member.name).relative_to(DEV_PREFIX) in unwanted:
            return None
        mode = 0o755 if member.isdir() or member.mode & 0o100 else 0o644
        return member.replace(uid=0, gid=0, uname="", gname="", mode=mode, mtime=default.MTIME, deep=False)

    with tarfile.open(path, "w") as tar:
        tar.add(files, DEV_PREFIX, filter=wanted)
        # A script that resets PATH must still find these.
        for name in (*(f"bin/{each}" for each in DEV_PROGRAMS.split()), f"include/{default.PYTHON}"):
            link = tarfile.TarInfo(f"usr/{name}")
            link.type, link.linkname, link.mtime = tarfile.SYMTYPE, f"{DEV_PREFIX}/{name}", default.MTIME
            tar.addfile(link)


def _add(
    tar: tarfile.TarFile, name: str, mode: int, content: bytes | None = None, uid: int = 0, gid: int = 0
) -> None:
    """Add a file, or with no `content` a folder."""
    member = tarfile.TarInfo(name)
    member.type = tarfile.DIRTYPE if content is None else tarfile.REGTYPE
    member.mode, member.uid, member.gid, member.mtime = mode, uid, gid, default.MTIME
    member.size = len(content or b"")
    tar.addfile(member, io.BytesIO(content or b""))
