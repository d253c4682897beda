"""Layers: OCI tars, which are stored compressed, and unpacked into folders that an overlay stacks.

A layer is first applied in memory to the tree below it, where every link and `..` stays inside the image.
Only the difference touches the disk, so a path in a layer's folder never passes through a link.
"""

import gzip
import hashlib
import os
import shutil
import stat
import tarfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import msgspec
import zstandard

from substrate.errors import ImageError
from substrate.images import xattrs
from substrate.images.archive import set_attributes
from substrate.images.limits import CHUNK_BYTES, Limits, Readable, TarReader
from substrate.images.manifest import Layer
from substrate.images.stack import StackedFolder
from substrate.images.tree import Change, Node, Tree

FILES = "files"
TOTALS = "totals.json"
MAX_ID = 2**32 - 2
MAX_MTIME = 2**33
GZIP_MAGIC = b"\x1f\x8b"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

Difference = list[tuple[str, Node | None]]  # By path, parents first. None is a whiteout.


class Totals(msgspec.Struct):
    """What an unpacked layer and those below it count against an image's limits."""

    size: int = 0
    entries: int = 0
    is_empty: bool = False  # Of this folder alone.


def decompressed(blob: IO[bytes]) -> Readable:
    # By content: `docker save` labels plain layers as compressed, and the reverse.
    magic = blob.read(4)
    blob.seek(0)
    if magic.startswith(GZIP_MAGIC):
        return gzip.GzipFile(fileobj=blob)
    if magic == ZSTD_MAGIC:
        return zstandard.ZstdDecompressor().stream_reader(blob, read_across_frames=True, closefd=False)
    return blob


def compress(blob: IO[bytes], archive: Path, limits: Limits) -> Layer:
    """Write a plain, gzip or zstd tar as it is stored."""
    digest, size, content = hashlib.sha256(), 0, decompressed(blob)
    with archive.open("wb") as file, zstandard.ZstdCompressor(threads=2).stream_writer(file) as output:
        while chunk := content.read(CHUNK_BYTES):
            limits.check(size := size + len(chunk))
            digest.update(chunk)
            output.write(chunk)
    return Layer(digest.hexdigest(), size)


def is_whole(folder: Path) -> bool:
    """Whether an unpacked layer is there, and has not been emptied since."""
    try:
        return _totals(folder).is_empty != any((folder / FILES).iterdir())
    except (OSError, msgspec.MsgspecError):
        return False


def unpack(archives: Sequence[Path], lowers: Sequence[Path], folder: Path, limits: Limits) -> None:
    """Fill the empty `folder`, so that its FILES, stacked on `lowers`, shows them with the layers applied."""
    below = _totals(lowers[0].parent) if lowers and lowers[0].name == FILES else Totals()
    tree, reader, spool_path = Tree(limits), TarReader(limits, below.size, below.entries), folder / "content"
    tree.root.children = StackedFolder(lowers)
    with spool_path.open("wb") as spool:
        for archive in archives:
            with archive.open("rb") as blob:
                members = reader.members(decompressed(blob))
                tree.apply([_change(member, content, spool, spool_path) for member, content in members])
    difference = list(_changes_in(tree.root, tree.root, FILES, ()))
    # A hard link cannot cross layers, so a lower file that gains a name is copied up under its old one too.
    if linked := {node for _, node in difference if node and node.source not in (None, spool_path)}:
        difference = list(_changes_in(tree.root, tree.root, FILES, linked))
    _write([(FILES, tree.root), *difference], folder)
    spool_path.unlink()
    (folder / TOTALS).write_bytes(msgspec.json.encode(Totals(reader.size, reader.entries, not difference)))


def _totals(folder: Path) -> Totals:
    return msgspec.json.decode((folder / TOTALS).read_bytes(), type=Totals)


def _change(member: tarfile.TarInfo, content: IO[bytes] | None, spool: IO[bytes], spool_path: Path) -> Change:
    if member.islnk():
        return Change(member.name, link_to=member.linkname)
    if not (0 <= member.uid <= MAX_ID and 0 <= member.gid <= MAX_ID):
        raise ImageError(f"{member.name!r} has an owner that Linux cannot hold")
    node = Node(stat.S_IMODE(member.mode), member.uid, member.gid, int(min(max(member.mtime, 0), MAX_MTIME)))
    node.xattrs = xattrs.of_member(member.pax_headers)
    if content:
        node.mode |= stat.S_IFREG
        node.source, node.offset, node.size = spool_path, spool.tell(), member.size
        shutil.copyfileobj(content, spool, CHUNK_BYTES)
    elif member.isdir():
        node.mode |= stat.S_IFDIR
    elif member.issym():
        node.mode |= stat.S_IFLNK
        node.target = member.linkname
    else:
        return Change(member.name)
    return Change(member.name, node)


def _changes_in(
    folder: Node, old: Node | None, path: str, copied_up: Collection[Node]
) -> Iterator[tuple[str, Node | None]]:
    """How what is in `folder` differs from what is in `old`, which the lower layers have at its path."""
    children = folder.children
    if isinstance(children, StackedFolder) and not children.may_have_changed:
        return
    before: Mapping[str, Node] = (
        old.children.on_disk if old and isinstance(old.children, StackedFolder) else {}
    )
    for name in sorted(before.keys() - children.keys()):
        yield f"{path}/{name}", None
    for name, node in sorted(children.items()):
        inside = list(_changes_in(node, before.get(name), f"{path}/{name}", copied_up)) if node.is_dir else []
        if inside or node is not before.get(name) or node in copied_up:
            yield f"{path}/{name}", node
            yield from inside


def _write(difference: Difference, folder: Path) -> None:
    first_names: dict[Node, Path] = {}
    for name, node in difference:
        path = folder / name
        if node is None:
            _write_whiteout(path)
        elif node.is_dir:
            path.mkdir()
        elif node.source is None:
            path.symlink_to(node.target)
        elif first_names.setdefault(node, path) is path:
            _copy(node.source, node.offset, node.size, path)
        else:
            path.hardlink_to(first_names[node])
    # Last, and children first: a folder may be read-only.
    for name, node in reversed(difference):
        if node:
            set_attributes(folder / name, node.uid, node.gid, node.mode, node.mtime, node.xattrs)


def _write_whiteout(path: Path) -> None:
    try:
        os.mknod(path, stat.S_IFCHR, 0)
    except PermissionError:
        raise ImageError(
            "a layer deletes a file, and the cache's file system cannot record that. "
            "Put AX_CACHE on ext4, xfs or btrfs, not on an overlay"
        ) from None


def _copy(source: Path, offset: int, size: int, target: Path) -> None:
    with open(source, "rb", 0) as content, open(target, "xb", 0) as file:
        end = offset + size
        while offset < end:
            if not (sent := os.sendfile(file.fileno(), content.fileno(), offset, end - offset)):
                raise EOFError(f"{source} is cut off")
            offset += sent
