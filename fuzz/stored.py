"""A snapshot's parsers, fed as if the bytes had passed authentication. Only SnapshotError may come out."""

from __future__ import annotations

import stat
from contextlib import suppress

import msgspec

from snapshot import SnapshotError
from snapshot.format import packs, records
from snapshot.format.records import Attributes, Chunk, Frame, Manifest, Node, Ram, RamFile, Space, StoredLayer


def manifest(data: bytes) -> None:
    with suppress(SnapshotError):
        parsed = records.decode_manifest(data)
        assert records.decode_manifest(records.encode_manifest(parsed)) == parsed


def listing(data: bytes) -> None:
    """Every entry lies inside the tree."""
    with suppress(SnapshotError):
        folders: list[bytes] = []
        for node in records.decode_listing([data]):
            assert 0 <= node.depth <= len(folders) and node.name not in (b"", b"..") and b"/" not in node.name
            folders[node.depth :] = [node.name] if node.is_directory else []


def pack(data: bytes) -> None:
    """A repacked pack's table is the one part that is read before anything is authenticated."""
    whole = packs.WholePack(data)
    kept = packs.WholePack(whole.keeping({4: 3, 7: 5}))
    assert bytes(kept.sealed(7, 5)) == bytes(whole.sealed(7, 5))
    with suppress(SnapshotError):
        packs.decompress(data)


_FILE, _FOLDER = Attributes(stat.S_IFREG, 0, 0, 1, ((b"user.a", b"b"),)), Attributes(stat.S_IFDIR, 0, 0, 1)
_SPACE, _CHUNK = Space([Frame(0, 9, b"p" * 12, 4, 30, 9)], 9), Chunk(0, 9, b"d" * 16)
_MANIFEST = Manifest(
    "id",
    b"meta",
    Ram(_SPACE, {b"ram": RamFile(9, [_CHUNK])}),
    {"/w": StoredLayer(_SPACE, [], [_CHUNK], _FOLDER)},
)
TARGETS = {
    "manifest": (manifest, [records.encode_manifest(_MANIFEST)]),
    "listing": (
        listing,
        [msgspec.msgpack.encode([Node(0, b"a", _FOLDER), Node(1, b"b", _FILE, 1, b"", (_CHUNK,))])],
    ),
    "pack": (pack, [packs.WholePack(b"AXP1abcdefgh").keeping({4: 3, 7: 5}), packs.compress(b"text" * 99)]),
}
