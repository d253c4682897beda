"""Namespaces of our own, so that mounts and networks never touch the machine's. They need no root."""

from __future__ import annotations

import socket
import subprocess
import sys
from pathlib import Path

# It hands out sockets of its network, one for each byte that it is sent, and ends when we do.
_HOLDER = """
import socket
channel = socket.socket(fileno=0)
while channel.recv(1):
    with socket.socket() as made:
        socket.send_fds(channel, [b"."], [made.fileno()])
"""


class Namespace:
    """With `beside`, it shares that one's user namespace, so that the two can be linked."""

    def __init__(self, *, network: bool, beside: Namespace | None = None) -> None:
        self._kinds = ["--mount", *["--net"] * network]
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        user = [*beside._enter("--user"), "unshare"] if beside else ["unshare", "--map-root-user"]
        with theirs:
            command = [*user, *self._kinds, sys.executable, "-IS", "-c", _HOLDER]
            self._holder = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
        self.pid = self._holder.pid
        self.socket().close()

    def command(self, *words: object) -> list[str]:
        return [*self._enter("--user", *self._kinds), *map(str, words)]

    def run(self, *words: object) -> str:
        return subprocess.run(self.command(*words), check=True, stdout=subprocess.PIPE, text=True).stdout

    def path(self, inside: Path) -> Path:
        return Path(f"/proc/{self.pid}/root{inside}")

    def close(self) -> None:
        self._channel.close()
        self._holder.wait()

    def _enter(self, *kinds: str) -> list[str]:
        return ["nsenter", f"--target={self.pid}", "--preserve-credentials", *kinds]

    def socket(self) -> socket.socket:
        self._channel.send(b".")
        return socket.socket(fileno=socket.recv_fds(self._channel, 1, 1)[1][0])
