"""Requests through a router on a node's own loopback. Nothing is sent again."""

from __future__ import annotations

import http.client
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from bench.chaos.history import Violation
from bench.chaos.subject import PATIENCE_SECONDS

Dial = Callable[[], socket.socket]


@contextmanager
def get(dial: Dial, token: str, actor: str, path: str) -> Iterator[http.client.HTTPResponse]:
    with closing(http.client.HTTPConnection("router")) as line:
        line.sock = dial()
        line.sock.settimeout(2 * PATIENCE_SECONDS)
        line.request("GET", path, headers={"ate-target-actor": actor, "ate-token": token})
        with line.getresponse() as reply:
            if reply.status != 200:
                raise Violation(f"a request to {actor} got {reply.status}: {reply.read().decode()}")
            yield reply
