"""How a token is named where the token itself must not be kept. No I/O."""

from __future__ import annotations

import hashlib
import re

_STAND_IN = re.compile(r"(.+)~([0-9a-f]{64})")


def digest_of(token: str) -> bytes:
    """The hash under which a token is kept. A token is 256 random bits, so it needs no slow one."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def stand_in(administrators_token: str, digest: bytes) -> str:
    """A credential with which the administrator acts as the token of that hash, for as long as it lasts."""
    return f"{administrators_token}~{digest.hex()}"


def parse_stand_in(token: str) -> tuple[str, bytes] | None:
    found = _STAND_IN.fullmatch(token)
    return (found[1], bytes.fromhex(found[2])) if found else None
