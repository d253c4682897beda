"""How an actor is laid out in Redis.

A record is a header (format, epoch, revision), two digests, and the remaining fields as a MessagePack
array. The digests name blobs, stored once however many actors share them: the spec, and the traits:
the fields that forks and clones have in common, such as the sandbox class and the checkpoints.
"""

from __future__ import annotations

import functools
import hashlib
import struct

import msgspec
from msgspec.structs import replace

from scheduler.actor import Actor, Checkpoint
from scheduler.errors import NewerRecords

FORMAT = 1
_HEADER = struct.Struct(">BQQ")
_DIGEST = 16
_BODY = _HEADER.size + 2 * _DIGEST

_Traits = tuple[str, frozenset[str], frozenset[str], tuple[str, ...], tuple[Checkpoint, ...]]
_encode = msgspec.msgpack.Encoder(order="deterministic").encode
_decode_actor = msgspec.msgpack.Decoder(Actor).decode
_decode_traits = functools.lru_cache(256)(msgspec.msgpack.Decoder(_Traits).decode)


def require_known(found: int) -> None:
    if found > FORMAT:
        raise NewerRecords(
            f"the records in Redis have format {found} and this release reads up to {FORMAT}: upgrade it"
        )


@functools.lru_cache(256)
def digest(blob: bytes) -> bytes:
    return hashlib.blake2b(blob, digest_size=_DIGEST).digest()


@functools.lru_cache(256)
def _encode_traits(traits: _Traits) -> bytes:
    return _encode(traits)


def blobs(actor: Actor) -> tuple[bytes, bytes]:
    return actor.spec, _encode_traits(
        (actor.kind, actor.needs, actor.ram_needs, actor.pins, actor.checkpoints)
    )


def header(actor: Actor) -> bytes:
    return _HEADER.pack(FORMAT, actor.epoch, actor.revision)


def encode(actor: Actor) -> bytes:
    spec, traits = blobs(actor)
    rest = replace(
        actor, id="", epoch=0, revision=0, spec=b"", kind="", needs=(), ram_needs=(), pins=(), checkpoints=()
    )
    return header(actor) + digest(spec) + digest(traits) + _encode(rest)


def digests(record: bytes) -> tuple[bytes, bytes]:
    require_known(record[0])
    return record[_HEADER.size : _HEADER.size + _DIGEST], record[_HEADER.size + _DIGEST : _BODY]


def decode(id: str, record: bytes, spec: bytes, traits: bytes) -> Actor:
    _, epoch, revision = _HEADER.unpack_from(record)
    kind, needs, ram_needs, pins, checkpoints = _decode_traits(traits)
    return replace(
        _decode_actor(record[_BODY:]),
        id=id,
        epoch=epoch,
        revision=revision,
        spec=spec,
        kind=kind,
        needs=needs,
        ram_needs=ram_needs,
        pins=pins,
        checkpoints=checkpoints,
    )


def name_key(*parts: str) -> bytes:
    """An index entry, or a prefix of some. NUL sorts first, so entries sort by atespace, then name."""
    return "".join(f"{part}\0" for part in parts).encode()


def label_key(label: tuple[str, str]) -> bytes:
    """Labels that share a key only cost a wasted read, since the records are filtered again."""
    return hashlib.blake2b(_encode(label), digest_size=6).digest()
