"""The default image: conda-forge packages at /usr, pruned to what a shell session and Python need."""

import json
import os
import platform
import shutil
import stat
import subprocess
from collections.abc import Sequence
from pathlib import Path

from substrate.errors import SetupError
from substrate.images.archive import Config
from substrate.images.limits import Limits
from substrate.images.tree import Change, Node, Tree
from substrate.provision import conda

# Raise this with any change to what the image holds, so that caches build it again.
RECIPE = 3
SOURCE = f"default {RECIPE}"  # Its name in the cache.

PYTHON = "python3.13"  # The guest calls this version's private `_posixsubprocess.fork_exec`.
GLIBC = "2.34"
CONFIG = Config(env={"PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin", "LANG": "C.UTF-8"}, user="", cwd="/")
MTIME = 1_700_000_000

# By machine: conda's name for it, and its dynamic loader.
MACHINES = {
    "x86_64": ("linux-64", "ld-linux-x86-64.so.2"),
    "aarch64": ("linux-aarch64", "ld-linux-aarch64.so.1"),
}

# An earlier Python maps and unmaps its stack thousands of times in a large import, which gVisor makes dear.
PACKAGES = """
    python>=3.13.13,<3.14 pip git curl ca-certificates bash coreutils grep sed findutils gawk tar gzip
    diffutils patch make procps-ng which
"""
UNWANTED_PACKAGES = ("perl", "tk", "libpython", "binutils_impl_", "ld_impl_", "kernel-headers_", "sysroot_")
# Others need their libraries, but nobody needs their programs.
LIBRARY_PACKAGES = ("c-ares", "icu", "keyutils", "krb5", "libnghttp2", "pcre2")
UNWANTED_FILES = """
    conda-meta include man *-conda-* etc/conda etc/profile.d etc/request-key.conf ssl/misc CACHEDIR.TAG
    share/doc share/info share/man share/locale share/examples share/et share/icu share/perl5
    share/bash-completion share/git-gui share/gitk share/gitweb bin/*-conda-* bin/*-config
    bin/idle* bin/python3.1 bin/c_rehash bin/gawk-* bin/gitk bin/scalar bin/git-cvsserver bin/git-shell
    lib/*.a lib/cmake lib/pkgconfig lib/icu lib/bash lib/krb5 lib/python3.1 lib/libpython* lib/libicuio*
    lib/libicut* lib/libkadm5* lib/libkdb5* lib/libpcre2-16* lib/libpcre2-32* lib/libitm*
    lib/python3.13/test lib/python3.13/idlelib lib/python3.13/tkinter lib/python3.13/turtle*
    lib/python3.13/config-*/*.[ao] lib/python3.13/lib-dynload/_tkinter*
    lib/python3.13/lib-dynload/*test* lib/python3.13/**/__pycache__ lib/python3.13/site-packages/**/*.exe
    lib/python3.13/site-packages/**/tests libexec/git-core/scalar libexec/git-core/git-shell
    libexec/git-core/git-cvs* libexec/git-core/git-gui* libexec/git-core/git-citool libexec/git-core/git-svn
    libexec/git-core/git-send-email libexec/git-core/git-archimport libexec/git-core/git-instaweb
    libexec/git-core/git-imap-send libexec/git-core/git-http-push libexec/git-core/git-p4
"""
GLIBC_PARTS = {
    "lib64/*": "lib",
    "usr/bin/getconf": "bin",
    "usr/bin/getent": "bin",
    "usr/bin/ldd": "bin",
    "usr/bin/locale": "bin",
}

FOLDERS = {"tmp": 0o1777, "var/tmp": 0o1777, "root": 0o700} | dict.fromkeys(
    ("dev", "proc", "sys", "run", "home", "opt", "workspace", "usr/local/bin"), 0o755
)
LINKS = {
    "bin": "usr/bin",
    "sbin": "usr/sbin",
    "lib": "usr/lib",
    "lib64": "usr/lib",
    "usr/lib64": "lib",
    "usr/bin/sh": "bash",
    "usr/libexec/git-core/git": "../../bin/git",
    "etc/mtab": "../proc/mounts",
    "etc/ssl/cert.pem": "../../usr/ssl/cacert.pem",
    "etc/ssl/certs/ca-certificates.crt": "../../../usr/ssl/cacert.pem",
}
ETC = {
    "passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "hosts": "127.0.0.1 localhost\n::1 localhost\n",
    "resolv.conf": "nameserver 127.0.0.1\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "os-release": 'ID=ax-substrate\nNAME="ax-substrate default image"\n',
}


def runtime_command(mount: str) -> list[str]:
    """The start of a command that runs the default image's Python, when that image is at `mount`.

    It takes no library from the root that it runs in, and needs no environment variable.
    """
    _, loader = _machine()
    usr = f"{mount}/usr"
    return [f"{usr}/lib/{loader}", "--inhibit-cache", "--library-path", f"{usr}/lib", f"{usr}/bin/{PYTHON}"]


def compile_command(root: Path) -> list[str]:
    """The start of a command that compiles Python files for the default image, whose tree is at `root`."""
    return [*runtime_command(str(root)), "-I", "-S", "-B", "-m", "compileall", "-q"]


def build(scratch: Path) -> Tree:
    """Assemble the image in `scratch`, which the returned tree reads its files from."""
    subdir, _ = _machine()
    root = scratch / "root"
    usr = root / "usr"
    usr.mkdir(parents=True)
    specs = [*PACKAGES.split(), f"sysroot_{subdir}={GLIBC}", f"binutils_impl_{subdir}"]
    conda.install(specs, usr, prefix=Path("/usr"), glibc=GLIBC)
    # Installed files are hard links into the package cache: replace them, never edit them.
    _strip(usr)
    _add_glibc(usr)
    _add_locale(root)
    _prune(usr)
    _quicken_imports(usr)
    _compile_python(root)
    (root / "etc").mkdir()
    for name, content in ETC.items():
        (root / "etc" / name).write_text(content)
    tree = Tree(Limits())
    tree.apply([Change(str(path.relative_to(root)), _node(path)) for path in root.rglob("*")])
    tree.apply([Change(path, Node(stat.S_IFDIR | mode, mtime=MTIME)) for path, mode in FOLDERS.items()])
    tree.apply(
        [Change(path, Node(stat.S_IFLNK | 0o777, mtime=MTIME, target=to)) for path, to in LINKS.items()]
    )
    return tree


def _machine() -> tuple[str, str]:
    if platform.machine() not in MACHINES:
        raise SetupError(f"gVisor runs on {' and '.join(MACHINES)}, not on {platform.machine()}")
    return MACHINES[platform.machine()]


def _strip(usr: Path) -> None:
    """Remove debugging data, which is three quarters of these files."""
    strip = next(usr.glob("bin/*-conda-*-strip"))
    libraries = [*usr.glob("lib/lib*.so.*"), *usr.glob(f"lib/{PYTHON}/lib-dynload/*.so")]
    for path in (usr / "bin" / PYTHON, *libraries):
        if not path.is_symlink() and path.name.startswith((PYTHON, "libstdc++", "libg", "libquadmath", "_")):
            stripped = path.with_name("stripped")
            _run([strip, "--strip-unneeded", "-o", stripped, path])
            stripped.replace(path)


def _add_glibc(usr: Path) -> None:
    sysroot = next(usr.glob("*-conda-*/sysroot"))
    for pattern, folder in GLIBC_PARTS.items():
        (usr / folder).mkdir(exist_ok=True)
        for path in list(sysroot.glob(pattern)):
            path.rename(usr / folder / path.name)


def _add_locale(root: Path) -> None:
    """As one archive. Loading it from its twelve files takes half of a small program's system calls."""
    sysroot = next(root.glob("usr/*-conda-*/sysroot"))
    (root / "usr/lib/locale").mkdir(exist_ok=True)
    localedef = [*runtime_command(str(root))[:-1], f"{sysroot}/usr/bin/localedef", f"--prefix={root}"]
    _run([*localedef, "--add-to-archive", sysroot / "usr/lib64/locale/C.utf8"])


def _quicken_imports(usr: Path) -> None:
    module = usr / "lib" / PYTHON / "encodings/__init__.py"
    text = module.read_text() + "\n" + Path(__file__).with_name("quick_imports.py").read_text()
    module.unlink()
    module.write_text(text)


def _prune(usr: Path) -> None:
    for record in usr.glob("conda-meta/*.json"):
        package = json.loads(record.read_bytes())
        for name in package["files"]:
            is_program = name.startswith(("bin/", "sbin/"))
            if package["name"].startswith(UNWANTED_PACKAGES) or (
                is_program and package["name"] in LIBRARY_PACKAGES
            ):
                (usr / name).unlink(missing_ok=True)
    for pattern in UNWANTED_FILES.split():
        for path in sorted(usr.glob(pattern), reverse=True):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
    for path in sorted(usr.glob("lib/**/*"), reverse=True):
        if path.is_symlink():
            if not path.exists():
                path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()


def _compile_python(root: Path) -> None:
    """Bytecode that is valid whatever the files' times, and wherever the image is mounted."""
    options = ["-f", "--invalidation-mode", "unchecked-hash", "-s", str(root), "-p", "/"]
    _run([*compile_command(root), *options, root / "usr/lib" / PYTHON])


def _node(path: Path) -> Node:
    info = path.lstat()
    if stat.S_ISLNK(info.st_mode):
        return Node(info.st_mode, mtime=MTIME, target=os.readlink(path))
    if stat.S_ISDIR(info.st_mode):
        return Node(stat.S_IFDIR | 0o755, mtime=MTIME)
    mode = 0o755 if info.st_mode & stat.S_IXUSR else 0o644
    return Node(stat.S_IFREG | mode, mtime=MTIME, source=path, size=info.st_size)


def _run(command: Sequence[str | Path]) -> None:
    done = subprocess.run(command, env={}, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SetupError(
            f"cannot build the default image: {command[0]} failed: {(done.stdout + done.stderr)[-2000:]}"
        )
