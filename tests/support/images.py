"""Looking at images as the kernel stacks them, and a store for them that is a plain folder."""

import hashlib
import json
import os
import shutil
import stat
import subprocess
import sys
import tarfile
import tempfile

import zstandard

from substrate.images import ImageCache, manifest
from tests.support.registry import entry, tar_of

_LIST_MOUNTED = """
import json, os, sys
from pathlib import Path
from substrate.worker.sandbox import mounts
scratch, *lowers = map(Path, sys.argv[1:])
mounts.mount_shared_tmpfs(scratch)
for name in ("merged", "upper"):
    (scratch / name).mkdir()
mounts.mount_overlay(root := scratch / "merged", lowers, scratch / "upper", scratch / "work")
def describe(path):
    return "-> " + os.readlink(path) if path.is_symlink() else None if path.is_dir() else path.read_text()
print(json.dumps({str(path.relative_to(root)): describe(path) for path in root.rglob("*")}))
"""


def link(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=str(target))


def hard_link(name, target):
    return entry(name, type=tarfile.LNKTYPE, linkname=str(target))


def folder(name, **attributes):
    return entry(name, type=tarfile.DIRTYPE, **attributes)


def listing(root):
    def describe(path):
        info = path.lstat()
        content = path.read_bytes() if stat.S_ISREG(info.st_mode) else path.is_symlink() and os.readlink(path)
        mtime = 0 if stat.S_ISCHR(info.st_mode) else info.st_mtime  # Nobody sees that of a whiteout.
        return info.st_mode, info.st_uid, info.st_gid, mtime, info.st_nlink, content

    return {str(path.relative_to(root)): describe(path) for path in (root, *root.rglob("*"))}


def mounted(image):
    """What a real overlay shows: each file's text, "-> TARGET" for a link, and None for a folder."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    with tempfile.TemporaryDirectory() as scratch:
        command = ["unshare", *user, "--mount", sys.executable, "-c", _LIST_MOUNTED, scratch, *image.lowers]
        return json.loads(subprocess.check_output(command))


def format_1(tmp_path, files, env=None, user="", cwd="/"):
    """An image as release 0.1.0 stored one, in a cache of its own."""
    config = json.dumps({"env": env or {}, "user": user, "cwd": cwd, "format": 1}).encode()
    members = [folder("rootfs"), *(entry(f"rootfs/{name}", content) for name, content in files.items())]
    (archive := tmp_path / "format-1").write_bytes(
        zstandard.compress(tar := tar_of({"image.json": config}, *members))
    )
    return ImageCache(tmp_path / "format-1-cache").adopt(hashlib.sha256(tar).hexdigest(), archive)


class FolderStore:
    def __init__(self, path):
        self.path, self.sent, self.fetched = path, [], []
        path.mkdir(exist_ok=True)

    def has(self, name):
        return (self.path / name).exists()

    def parts(self, digest):
        content = (self.path / digest).read_bytes()
        return manifest.decode(content).parts if manifest.is_manifest(content) else ()

    def put(self, name, file):
        self.sent.append(name)
        shutil.copyfile(file, self.path / name)

    def get(self, name, file):
        self.fetched.append(name)
        shutil.copyfile(self.path / name, file)
