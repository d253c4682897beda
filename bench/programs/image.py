"""The soak's image: the default one, with programs from conda-forge at /opt/programs."""

from __future__ import annotations

import hashlib
import tarfile
from pathlib import Path

from bench.oci_archive import write_oci_archive
from substrate.images import ImageCache, default
from substrate.provision import conda
from substrate.provision.cache import build_once, cache_dir, remove_tree

PREFIX = Path("/opt/programs")
PACKAGES = "python=3.13 jupyterlab websocket-client nodejs=22 caddy redis-server redis-py gcc"
UNWANTED = """
    include conda-meta share/man share/doc lib/node_modules lib/libpython* lib/**/lib*san.* libexec/**/lto1
    lib/gcc/*/*/plugin bin/*lto-dump *-conda-*/sysroot/usr/share *-conda-*/sysroot/usr/lib64/locale
"""
ENVIRONMENT = [f"PATH={PREFIX}/bin:/usr/bin", "LANG=C.UTF-8", "PYTHONDONTWRITEBYTECODE=1"]


def prepare() -> str:
    """Its reference. The first call downloads about 400 MB."""
    base = ImageCache().default(print)
    recipe = hashlib.sha256(repr((base.digest, PACKAGES, UNWANTED, ENVIRONMENT)).encode()).hexdigest()[:16]
    folder = build_once(
        cache_dir() / "bench" / f"programs-{recipe}", lambda draft: _build(draft, base.rootfs)
    )
    return f"oci-archive:{folder / 'image.tar'}"


def _build(folder: Path, base: Path) -> None:
    print(f"Installing {PACKAGES}", flush=True)
    (scratch := folder / "scratch").mkdir()
    programs = scratch / "programs"
    conda.install(PACKAGES.split(), programs, prefix=PREFIX, glibc=default.GLIBC)
    unwanted = {
        str(PREFIX / path.relative_to(programs)) for each in UNWANTED.split() for path in programs.glob(each)
    }

    def keep(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if f"/{member.name}" in unwanted else member.replace(uid=0, gid=0, deep=False)

    with tarfile.open(scratch / "layer", "w") as layer:
        layer.add(base, ".", filter=keep)
        layer.add(programs, PREFIX, filter=keep)
    write_oci_archive(folder / "image.tar", [scratch / "layer"], ENVIRONMENT)
    remove_tree(scratch)
