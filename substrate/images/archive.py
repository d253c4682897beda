"""An image of format 1: one zstd-compressed tar of `image.json`, then the tree under `rootfs/`.

The default image is one, as is every image that release 0.1.0 pulled. It is unpacked from its archive on the
node that made it too, so all nodes hold the same tree.
"""

import errno
import hashlib
import io
import os
import shutil
import stat
import tarfile
from pathlib import Path
from typing import IO, cast

import msgspec
import zstandard

from substrate.errors import ImageError
from substrate.images import xattrs
from substrate.images.limits import CHUNK_BYTES, Limits, Readable, TarReader
from substrate.images.tree import Node, Tree

FORMAT = 1
CONFIG = "image.json"
ROOTFS = "rootfs"


class Config(msgspec.Struct, frozen=True):
    env: dict[str, str]
    user: str
    cwd: str
    format: int = FORMAT
    # ENTRYPOINT and then CMD. Left out of the default image, and of archives from release 0.1.0.
    command: list[str] | msgspec.UnsetType = msgspec.UNSET


class _Versioned(msgspec.Struct):
    format: int


def read_config(folder: Path) -> Config:
    content = (folder / CONFIG).read_bytes()
    if (found := msgspec.json.decode(content, type=_Versioned).format) != FORMAT:
        raise ImageError(f"its format is {found}, and this release reads {FORMAT}: upgrade ax-substrate")
    return msgspec.json.decode(content, type=Config)


def write(tree: Tree, config: Config, archive: Path) -> str:
    """Write the archive and return its digest, which depends on `tree` and `config` alone."""
    with archive.open("wb") as file, zstandard.ZstdCompressor(threads=2).stream_writer(file) as compressed:
        output = _HashingWriter(compressed)
        with tarfile.open(fileobj=cast(IO[bytes], output), mode="w", encoding="utf-8") as tar:
            content = msgspec.json.encode(config)
            header = tarfile.TarInfo(CONFIG)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
            first_names: dict[Node, str] = {}
            for path, node in tree.root.walk(ROOTFS):
                _add(tar, path, node, first_names)
    return output.hash.hexdigest()


def _add(tar: tarfile.TarFile, name: str, node: Node, first_names: dict[Node, str]) -> None:
    member = tarfile.TarInfo(name)
    member.mode, member.mtime = stat.S_IMODE(node.mode), node.mtime
    member.uid, member.gid = node.uid, node.gid
    if node.source is None:
        member.type, member.linkname = tarfile.DIRTYPE if node.is_dir else tarfile.SYMTYPE, node.target
        tar.addfile(member)
    elif first_names.setdefault(node, name) != name:
        member.type, member.linkname = tarfile.LNKTYPE, first_names[node]
        tar.addfile(member)
    else:
        member.size = node.size
        with node.source.open("rb") as content:
            content.seek(node.offset)
            tar.addfile(member, content)


def digest_of(archive: Path, limits: Limits) -> str:
    with zstandard.open(archive, "rb") as content:
        return limits.digest(content)


def unpack(archive: Path, folder: Path, limits: Limits) -> None:
    """Fill the empty `folder`. No member escapes: each must be new, in a directory that we made."""
    folders: dict[str, tarfile.TarInfo] = {}
    files: set[str] = set()
    with zstandard.open(archive, "rb") as stream:
        for member, content in TarReader(limits).members(cast(Readable, stream)):
            parent, _, name = member.name.rpartition("/")
            at_top = member.name == (CONFIG if content else ROOTFS if member.isdir() else None)
            if not at_top and (parent not in folders or name in ("", ".", "..")):
                raise ImageError(f"{member.name!r} is out of place in the archive")
            path = folder / member.name
            if content:
                with path.open("xb") as file:
                    shutil.copyfileobj(content, file, CHUNK_BYTES)
                files.add(member.name)
                set_attributes(path, member.uid, member.gid, stat.S_IFREG | member.mode, member.mtime)
            elif member.isdir():
                path.mkdir()
                folders[member.name] = member
            elif member.issym():
                path.symlink_to(member.linkname)
                set_attributes(path, member.uid, member.gid, stat.S_IFLNK, member.mtime)
            elif member.islnk() and member.linkname in files:
                path.hardlink_to(folder / member.linkname)
            else:
                raise ImageError(f"{member.name!r} in the archive is not a file, a folder or a link")
    if ROOTFS not in folders:
        raise ImageError("the archive holds no file tree")
    # Last, and children first: a folder may be read-only.
    for name, member in reversed(folders.items()):
        set_attributes(folder / name, member.uid, member.gid, stat.S_IFDIR | member.mode, member.mtime)


def set_attributes(
    path: Path, uid: int, gid: int, mode: int, mtime: float, extended: xattrs.Xattrs = ()
) -> None:
    """Give an unpacked file its owner, permissions, time and extended attributes.

    `mode` includes the type of the file.
    """
    if os.geteuid() == 0:
        try:
            os.lchown(path, uid, gid)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EPERM):  # Root of a namespace that lacks this id.
                raise
    if not stat.S_ISLNK(mode):
        # After the owner, which clears capabilities and setuid. They give no right here: only we can enter
        # the folder.
        xattrs.write(path, extended)
        path.chmod(stat.S_IMODE(mode))
    os.utime(path, (mtime, mtime), follow_symlinks=False)


class _HashingWriter:
    def __init__(self, output: IO[bytes]) -> None:
        self._output = output
        self._size = 0
        self.hash = hashlib.sha256()

    def write(self, data: bytes) -> None:
        self.hash.update(data)
        self._size += len(data)
        self._output.write(data)

    def tell(self) -> int:
        return self._size
