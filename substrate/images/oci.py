"""Read an OCI image layout, and merge its layers into one tree."""

import gzip
import hashlib
import platform
import posixpath
import re
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from io import BufferedReader
from pathlib import Path
from typing import IO, cast

import msgspec
import zstandard

from substrate.errors import ImageError
from substrate.images.archive import Config
from substrate.images.image import MAX_ID
from substrate.images.limits import CHUNK_BYTES, Limits, Readable, TarReader
from substrate.images.tree import Change, Node, Tree

MAX_DOCUMENT_BYTES = 4 << 20
MAX_INDEX_DEPTH = 4
MAX_LAYERS = 512
MAX_MTIME = 2**33
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TAG = "org.opencontainers.image.ref.name"
GZIP_MAGIC = b"\x1f\x8b"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class _Platform(msgspec.Struct):
    os: str = ""
    architecture: str = ""

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"


class Descriptor(msgspec.Struct):
    digest: str
    size: int = 0
    platform: _Platform | None = None
    annotations: dict[str, str] | None = None


class Manifest(msgspec.Struct):
    """An image's manifest, or an index of `manifests`."""

    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None


class _Process(msgspec.Struct, rename="pascal"):
    env: list[str] | None = None
    user: str | None = None
    working_dir: str | None = None
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None


class _ImageConfig(_Platform):
    config: _Process | None = None


def platform_name() -> str:
    return "linux/" + {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())


def descend(digest: str, read: Callable[[str], bytes]) -> tuple[str, Manifest]:
    """Follow indexes from `digest` down to the manifest for this machine, and give its digest too."""
    for _ in range(MAX_INDEX_DEPTH):
        manifest = msgspec.json.decode(read(checked_digest(digest)), type=Manifest)
        if manifest.manifests is None:
            return digest, manifest
        digest = for_this_machine(manifest.manifests)[0].digest
    raise ImageError("its indexes nest too deeply")


def for_this_machine(entries: list[Descriptor]) -> list[Descriptor]:
    if fitting := [each for each in entries if not each.platform or str(each.platform) == platform_name()]:
        return fitting
    offered = sorted({str(entry.platform) for entry in entries})
    raise ImageError(f"it has no build for {platform_name()}, only {offered}")


def checked_digest(digest: str) -> str:
    if not re.fullmatch(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}", digest):
        raise ImageError(f"{digest[:80]!r} is not a digest")
    return digest


class Layout:
    def __init__(self, open_file: Callable[[str], IO[bytes]]) -> None:
        self._open = open_file

    def entries(self) -> list[Descriptor]:
        with self._open("index.json") as file:
            return msgspec.json.decode(read_document(file), type=Manifest).manifests or []

    def flatten(self, digest: str, scratch: Path, limits: Limits) -> tuple[Tree, Config]:
        _, manifest = descend(digest, self._read)
        if manifest.config is None:
            raise ImageError("its manifest names no configuration")
        layers = [self._blob(layer.digest) for layer in manifest.layers or []]
        return merge(self._read(manifest.config.digest), layers, scratch, limits)

    def _read(self, digest: str) -> bytes:
        with self._blob(digest) as blob:
            return read_document(blob)

    @contextmanager
    def _blob(self, digest: str) -> Iterator[IO[bytes]]:
        algorithm, _, expected = checked_digest(digest).partition(":")
        with self._open(f"blobs/{algorithm}/{expected}") as blob:
            if hashlib.file_digest(cast(BufferedReader, blob), algorithm).hexdigest() != expected:
                raise ImageError(f"its blob {digest} is damaged")
            blob.seek(0)
            yield blob


def merge(
    config_document: bytes, layers: Sequence[AbstractContextManager[IO[bytes]]], scratch: Path, limits: Limits
) -> tuple[Tree, Config]:
    """Merge an image's layers. The tree reads its files' content from `scratch`."""
    config = _config(config_document)
    if len(layers) > MAX_LAYERS:
        raise ImageError(f"it has more than the limit of {MAX_LAYERS} layers")
    tree, reader, spool_path = Tree(limits), TarReader(limits), scratch / "content"
    with spool_path.open("wb") as spool:
        for layer in layers:
            with layer as blob:
                members = reader.members(decompressed(blob))
                tree.apply([_change(member, content, spool, spool_path) for member, content in members])
    return tree, config


def read_document(file: IO[bytes]) -> bytes:
    content = file.read(MAX_DOCUMENT_BYTES + 1)
    if len(content) > MAX_DOCUMENT_BYTES:
        raise ImageError(f"a JSON document in it is over {MAX_DOCUMENT_BYTES >> 20} MiB")
    return content


def _config(document: bytes) -> Config:
    image = msgspec.json.decode(document, type=_ImageConfig)
    if str(image) != platform_name():
        raise ImageError(f"it is built for {str(image)!r}, and this machine runs {platform_name()}")
    process = image.config or _Process()
    env = {name: value for name, _, value in (item.partition("=") for item in process.env or []) if name}
    entrypoint = [] if process.entrypoint == [""] else process.entrypoint or []  # As Docker clears one.
    return Config(
        {"PATH": DEFAULT_PATH} | env,
        process.user or "",
        posixpath.join("/", process.working_dir or ""),
        command=[*entrypoint, *(process.cmd or [])],
    )


def decompressed(blob: IO[bytes]) -> Readable:
    # By content: `docker save` labels plain layers as compressed, and the reverse.
    magic = blob.read(4)
    blob.seek(0)
    if magic.startswith(GZIP_MAGIC):
        return gzip.GzipFile(fileobj=blob)
    if magic == ZSTD_MAGIC:
        return zstandard.ZstdDecompressor().stream_reader(blob, read_across_frames=True, closefd=False)
    return blob


def _change(member: tarfile.TarInfo, content: IO[bytes] | None, spool: IO[bytes], spool_path: Path) -> Change:
    if member.islnk():
        return Change(member.name, link_to=member.linkname)
    if not (0 <= member.uid <= MAX_ID and 0 <= member.gid <= MAX_ID):
        raise ImageError(f"{member.name!r} has an owner that Linux cannot hold")
    node = Node(stat.S_IMODE(member.mode), member.uid, member.gid, int(min(max(member.mtime, 0), MAX_MTIME)))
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
