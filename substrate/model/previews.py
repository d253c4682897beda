"""The host names of preview URLs, each of which leads to one port of one actor. No I/O.

A preview URL's host is `PORT-SEAL.DOMAIN`. The seal is the actor's id, an expiry and the start of a token's
hash, encrypted with a key of the cluster, so nothing is stored and every server can check it.
"""

from __future__ import annotations

import hmac
import itertools
import re
from base64 import b32decode, b32encode
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from substrate.errors import InvalidArgument, PermissionDenied
from substrate.model import access, specs
from substrate.proto.control_pb2 import ActorSpec

DEFAULT_TTL, MAX_TTL = 3600, 30 * 86400
# With its port, a seal just fits the 63 characters of a DNS label.
SEALED_NAME = re.compile(rb"([1-9][0-9]{0,4})-([a-z2-7]{56})", re.IGNORECASE)
MAKER_BYTES = 3


class Grant(NamedTuple):
    actor_id: str
    expires_at: float
    maker: bytes  # The start of the hash of the token that asked for it.


class Seals:
    def __init__(self, cluster_key: bytes) -> None:
        self._cipher = AESSIV(hmac.digest(cluster_key, b"preview urls", "sha256"))
        self._count = itertools.count()

    def make(self, actor_id: str, port: int, expires_at: float, token_digest: bytes) -> str:
        """A new seal. The count gives URLs that expire in the same 10 ms an origin each."""
        plain = b32decode(actor_id.upper()) + int(expires_at * 100).to_bytes(5)
        plain += token_digest[:MAKER_BYTES] + bytes([next(self._count) % 256])
        return b32encode(self._cipher.encrypt(plain, [b"%d" % port])).decode().lower()

    def open(self, seal: bytes, port: int) -> Grant | None:
        """None unless this cluster made the seal, for that port."""
        try:
            plain = self._cipher.decrypt(b32decode(seal.upper()), [b"%d" % port])
        except InvalidTag:
            return None
        return Grant(b32encode(plain[:10]).decode().lower(), int.from_bytes(plain[10:15]) / 100, plain[15:-1])


def check_port(spec: ActorSpec, port: int) -> None:
    """Refuse the ports on which the sandbox reaches us, where a visitor could act as the actor."""
    if not 0 < port <= 65535:
        raise InvalidArgument(f"{port} is not a port: use 1 to 65535")
    if port in (specs.metadata_port(spec), access.credentials_port(spec)):
        raise PermissionDenied(f"port {port} is the actor's metadata or Model address, which no URL opens")
