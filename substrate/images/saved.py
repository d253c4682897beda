"""Reads the tar files that `docker save` and `podman save` write, in place.

There are two formats: an OCI layout, with `index.json`, and Docker's own, with only `manifest.json`.
"""

import hashlib
import os
import posixpath
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, TypeVar

import msgspec

from substrate.errors import ImageError, InvalidArgument
from substrate.images import oci
from substrate.images.layers import decompressed
from substrate.images.limits import Limits
from substrate.images.registry import parse_reference

PREFIXES = ("oci-archive:", "docker-archive:")  # Either opens either format.
FULL_NAME = "io.containerd.image.name"  # Docker puts only the tag in the standard annotation.
ATTACHED_TO = "io.containerd.manifest.subject"  # On a signature or an attestation.

Entry = TypeVar("Entry")
OpenFile = Callable[[str], IO[bytes]]


@dataclass(frozen=True)
class SavedImage:
    id: str  # Names its content. Reading fails unless the content matches.
    contents: Callable[[Limits], oci.Contents]


class _DockerEntry(msgspec.Struct, rename="pascal"):
    config: str
    layers: list[str] | None = None
    repo_tags: list[str] | None = None


class _RootFs(msgspec.Struct):
    diff_ids: list[str] | None = None


class _DockerConfig(msgspec.Struct):
    rootfs: _RootFs


def is_archive(reference: str) -> bool:
    return reference.strip().startswith(PREFIXES)


@contextmanager
def open_saved(location: str) -> Iterator[SavedImage]:
    """The image in `PATH`, or the one of several that `PATH:NAME` names."""
    location = os.path.expanduser(location)
    path, _, name = (location, "", "") if os.path.exists(location) else location.partition(":")
    if not os.path.isfile(path):
        raise ImageError(f"there is no file at {path!r}")
    if not tarfile.is_tarfile(path):
        raise ImageError("it is not a tar file")
    with tarfile.open(path) as tar:
        files = {posixpath.normpath(member.name): member for member in tar}

        def open_file(name: str) -> IO[bytes]:
            # Docker writes a layer that it has written before as a link, which `extractfile` follows.
            with suppress(KeyError):
                if file := tar.extractfile(files[posixpath.normpath(name)]):
                    return file
            raise ImageError(f"it lacks {name[:200]}. Write it with `docker save` or `podman save`")

        layout = oci.Layout(open_file)
        # Docker 25 can leave the index empty.
        if "manifest.json" in files and not ("index.json" in files and layout.entries()):
            yield _from_docker_manifest(open_file, name)
        else:
            yield _from_index(layout, name)


def _from_index(layout: oci.Layout, name: str) -> SavedImage:
    images = [
        (entry, [annotations[key] for key in (FULL_NAME, oci.TAG) if key in annotations])
        for entry in layout.entries()
        if ATTACHED_TO not in (annotations := entry.annotations or {})
    ]
    digests = {entry.digest for entry in oci.for_this_machine(_named(images, name))}
    digest = oci.checked_digest(_only(digests, images))
    return SavedImage(digest, lambda _: layout.contents(digest))


def _from_docker_manifest(open_file: OpenFile, name: str) -> SavedImage:
    with open_file("manifest.json") as file:
        entries = msgspec.json.decode(oci.read_document(file), type=list[_DockerEntry])
    images = [(entry, entry.repo_tags or []) for entry in entries]
    by_config = {entry.config: entry for entry in _named(images, name)}
    entry = by_config[_only(set(by_config), images)]
    with open_file(entry.config) as file:
        config = oci.read_document(file)
    paths, digests = entry.layers or [], msgspec.json.decode(config, type=_DockerConfig).rootfs.diff_ids or []
    if len(paths) != len(digests):
        raise ImageError("its manifest and its configuration name different layers")

    def contents(limits: Limits) -> oci.Contents:
        layers = zip(paths, digests, strict=True)
        return oci.contents(
            config, [oci.Blob(id, _checked_layer(open_file, at, id, limits)) for at, id in layers]
        )

    return SavedImage(f"config sha256:{hashlib.sha256(config).hexdigest()}", contents)


@contextmanager
def _checked_layer(open_file: OpenFile, path: str, digest: str, limits: Limits) -> Iterator[IO[bytes]]:
    """In Docker's format, a layer's digest is that of its uncompressed content."""
    with open_file(path) as file:
        if f"sha256:{limits.digest(decompressed(file))}" != digest:
            raise ImageError(f"its layer {path[:200]} is damaged")
        file.seek(0)
        yield file


def _named(images: Sequence[tuple[Entry, list[str]]], wanted: str) -> list[Entry]:
    """The images that go by `wanted`, as a whole reference or else as a tag. With no name, all."""
    if not wanted:
        return [entry for entry, _ in images]
    for matches in (_is_reference, lambda name, tag: name.endswith(f":{tag}")):
        if found := [entry for entry, names in images if any(matches(name, wanted) for name in names)]:
            return found
    raise ImageError(f"it has no image tagged {wanted!r}, only {_names(images)}")


def _is_reference(name: str, wanted: str) -> bool:
    with suppress(InvalidArgument):
        return name == wanted or (":" in name and parse_reference(name) == parse_reference(wanted))
    return False


def _only(ids: set[str], images: Sequence[tuple[Entry, list[str]]]) -> str:
    if len(ids) > 1:
        raise ImageError(f"it holds several images: add :NAME, one of {_names(images)}")
    if not ids:
        raise ImageError("it holds no image")
    return ids.pop()


def _names(images: Sequence[tuple[Entry, list[str]]]) -> list[str]:
    return [names[0] for _, names in images if names]
