"""E2B's API keys, each of which spells an atespace and one of our tokens. No I/O."""

from __future__ import annotations

import re
from contextlib import suppress

from substrate.errors import Unauthenticated

PREFIX = "e2b_"  # Older SDKs refuse any key but this and lower-case hexadecimal digits.


def encode(atespace: str, token: str) -> str:
    return PREFIX + f"{atespace}/{token}".encode().hex()


def decode(key: str) -> tuple[str, str]:
    """The atespace and the token."""
    with suppress(ValueError):
        text = bytes.fromhex(key.strip().removeprefix(PREFIX)).decode()
        if found := re.fullmatch(r"([-a-z0-9]+)/([!-~]+)", text):
            return found[1], found[2]
    raise Unauthenticated('the API key is not one of this cluster\'s: get one with eval "$(ax e2b env)"')
