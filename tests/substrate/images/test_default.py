import json
import os
import subprocess

import pytest

from substrate.images import ImageCache, runtime_command
from substrate.provision.programs import runsc


@pytest.fixture(scope="module")
def image():
    return ImageCache().default()


def in_sandbox(bundle, rootfs, command, env=(), mounts=()):
    spec = {
        "ociVersion": "1.0.2",
        "root": {"path": str(rootfs)},
        "process": {"args": command, "cwd": "/", "env": list(env), "user": {"uid": 0, "gid": 0}},
        "mounts": [{"destination": "/tmp", "type": "tmpfs", "source": "tmpfs"}, *mounts],
        "linux": {"namespaces": [{"type": kind} for kind in ("pid", "network", "ipc", "uts", "mount")]},
    }
    (bundle / "config.json").write_text(json.dumps(spec))
    flags = [f"--root={bundle}/state", "--network=none", "--ignore-cgroups", "--overlay2=root:memory"]
    done = subprocess.run(
        ["unshare", "-Urm", runsc().path, *flags, "run", f"--bundle={bundle}", f"image-{os.getpid()}"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stderr == ""
    return done.stdout.splitlines()


WORKING_SESSION = r"""
set -euo pipefail
cd /tmp
whoami
printf 'é' | wc -m
git init -q -b main origin && echo one > origin/a && git -C origin add a
git -C origin -c user.name=A -c user.email=a@example.com commit -qm first
git -C origin update-server-info
python -m http.server -b 127.0.0.1 8000 2>/dev/null >&2 &
curl -fs --retry 20 --retry-delay 1 --retry-connrefused http://localhost:8000/origin/a
git clone -q http://localhost:8000/origin/.git clone
echo two > b; (diff -u clone/a b || true) | patch -s clone/a
tar czf c.tgz clone/a; tar xzOf c.tgz | grep two | sed s/two/three/ | awk '{print $1}'
printf 'all:\n\t@find b | xargs cat\n' | make -f -
ps -o comm= -p 1
python3 -m venv env
env/bin/pip --version | cut -d' ' -f1
pip --version | cut -d' ' -f1
python3 -c 'import ssl; print(ssl.create_default_context().cert_store_stats()["x509_ca"] > 50)'
"""


def test_a_working_session_in_a_sandbox(image, tmp_path):
    env = [f"{name}={value}" for name, value in image.env.items()]
    output = in_sandbox(tmp_path, image.rootfs, ["/bin/sh", "-c", WORKING_SESSION], env)
    assert output == ["root", "1", "one", "three", "two", "sh", "pip", "pip", "True"]


RUNTIME_PROBE = """
import asyncio, bz2, ctypes, curses, hashlib, json, lzma, pty, readline, sqlite3, ssl, sys, uuid, zlib
print(sys.prefix, sys.getfilesystemencoding())
print(*{line.split()[-1] for line in open("/proc/self/maps") if ".so" in line})
"""


def check_runtime(output, mount):
    assert output[0] == f"{mount}/usr utf-8"
    assert all(library.startswith(f"{mount}/") for library in output[1].split())


def test_the_runtime_runs_in_an_empty_root(image, tmp_path):
    (tmp_path / "empty").mkdir()
    mount = {
        "destination": "/.ax/runtime",
        "type": "bind",
        "source": str(image.rootfs),
        "options": ["rbind", "ro"],
    }
    command = [*runtime_command("/.ax/runtime"), "-I", "-S", "-c", RUNTIME_PROBE]
    check_runtime(in_sandbox(tmp_path, tmp_path / "empty", command, mounts=[mount]), "/.ax/runtime")


def test_the_runtime_runs_on_the_host_from_bytecode(image):
    command = [*runtime_command(str(image.rootfs)), "-I", "-S", "-v", "-c", RUNTIME_PROBE]
    done = subprocess.run(command, env={}, capture_output=True, text=True, check=True)
    check_runtime(done.stdout.splitlines(), image.rootfs)
    loaded = [line for line in done.stderr.splitlines() if line.startswith("# code object from")]
    assert loaded
    assert all(line.endswith(".pyc'") for line in loaded)


def test_bytecode_of_any_size_is_read_whole_and_without_a_file_object(image, tmp_path):
    contents = [os.urandom(size) for size in (0, 1, 1 << 16, 200_000)]
    for content in contents:
        (tmp_path / f"{len(content)}.pyc").write_bytes(content)
    program = """if True:
        import _io, sys
        from importlib.machinery import SourceFileLoader
        _io.open_code = _io.FileIO = None
        sys.stdout.buffer.writelines(SourceFileLoader("", "").get_data(path) for path in sys.argv[1:])
    """
    paths = [tmp_path / f"{len(content)}.pyc" for content in contents]
    command = [*runtime_command(str(image.rootfs)), "-I", "-S", "-B", "-c", program, *paths]
    assert subprocess.check_output(command) == b"".join(contents)


def test_no_program_lost_a_library_to_pruning(image):
    loader = runtime_command(str(image.rootfs))[:-1]
    usr = image.rootfs / "usr"
    for path in (*usr.glob("*bin/*"), *usr.glob("libexec/*/*"), *usr.glob("lib/python*/lib-dynload/*")):
        assert path.exists(), f"{path} is a dangling link"
        if path.is_file() and not path.is_symlink() and path.read_bytes().startswith(b"\x7fELF"):
            listing = subprocess.run([*loader, "--list", path], env={}, capture_output=True, text=True)
            assert listing.returncode == 0, listing.stderr
            assert listing.stdout.count("=> /") == listing.stdout.count(f"=> {usr}"), listing.stdout


def test_it_is_built_once_and_runs_as_root(image):
    assert ImageCache().default(report=pytest.fail) == image
    assert image.user == ""
