"""Rewrites a preview's headers, so that its server sees itself as `http://localhost:PORT`. No I/O.

That keeps the URL's seal out of the sandbox, and passes the Host and Origin checks of Jupyter and Vite.
Another site's Origin stays foreign, so those checks still refuse it.
"""

from __future__ import annotations

import re

from substrate.model.previews import SEALED_NAME, Seals
from substrate.proxy.http.messages import Headers, values

_COOKIE_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)
_LOCAL_URL = re.compile(rb"(?:https?:)?//(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\]):([0-9]+)(?=[/?#]|$)")


class LocalOrigin:
    """For one request, whose headers were `sent` to the host `authority`."""

    def __init__(self, authority: bytes, port: int, sent: Headers, seals: Seals | None = None) -> None:
        self._authority, self._port, self._seals, self._sent = authority, b"%d" % port, seals, sent

    def request_headers(self) -> Headers:
        return [
            (name, self._inward(value.lower() if name.lower() == b"host" else value))
            for name, value in self._sent
        ]

    def reply_headers(self, headers: Headers) -> Headers:
        # By default a browser tells every site that a page links to, or loads from, the page's origin.
        is_stricter = values(headers, b"referrer-policy")[-1:] == [b"no-referrer"]
        policy = [] if is_stricter else [(b"referrer-policy", b"same-origin")]
        return [(name, self._outward(name.lower(), value)) for name, value in headers] + policy

    def _inward(self, value: bytes) -> bytes:
        value = value.replace(b"https://" + self._authority, b"http://" + self._authority)
        return SEALED_NAME.sub(self._hidden, value.replace(self._authority, b"localhost:" + self._port))

    def _hidden(self, found: re.Match[bytes]) -> bytes:
        """Any preview's name without its seal. Its first digits may belong to an escape such as `%22`."""
        digits, seal = found.groups()
        ports = (int(digits[start:]) for start in range(len(digits)))
        is_ours = self._seals and any(self._seals.open(seal, port) for port in ports)
        return digits + b"-preview" if is_ours else found[0]

    def _outward(self, name: bytes, value: bytes) -> bytes:
        if name == b"set-cookie":  # One for the whole domain would reach other previews.
            return _COOKIE_DOMAIN.sub(b"", value)
        if name == b"location" and (found := _LOCAL_URL.match(value)) and found[1] == self._port:
            return b"//" + self._authority + value[found.end() :]
        if name == b"access-control-allow-origin":
            return next(
                (sent for sent in values(self._sent, b"origin") if self._inward(sent) == value), value
            )
        return value
