"""Seals text under the cluster's key, so that tokens handed to clients need no record. No I/O."""

from __future__ import annotations

import base64

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV


class Keys:
    """The same purpose and text always seal alike, on every server of a cluster."""

    def __init__(self, key: bytes) -> None:
        self._cipher = AESSIV(key)

    def seal(self, purpose: str, text: str) -> str:
        sealed = self._cipher.encrypt(text.encode(), [purpose.encode()])
        return base64.urlsafe_b64encode(sealed).rstrip(b"=").decode()

    def unseal(self, purpose: str, sealed: str) -> str | None:
        """None unless `sealed` was sealed for this purpose."""
        try:
            return self._cipher.decrypt(base64.urlsafe_b64decode(sealed + "=="), [purpose.encode()]).decode()
        except (InvalidTag, ValueError):
            return None
