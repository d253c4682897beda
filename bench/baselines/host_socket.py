"""The least that bytes from the host cost in a bare sandbox, whose only way in is a socket.

Run as a module, in namespaces like a worker's. It prints the seconds that the bytes take.
"""

from __future__ import annotations

import json
import socket
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from bench.baselines.runsc_only import Job, Sandbox
from bench.usage import MIB
from substrate.worker.sandbox.namespaces import in_namespaces

# Asked for /SIZE/read, it reads stdin. For /SIZE/relay, it also passes the bytes to a process over loopback.
PROGRAM = r"""
server, buffer = socket.create_server(("127.0.0.1", 8080)), memoryview(bytearray(1 << 20))
listener = socket.create_server(("127.0.0.1", 0))
onward = socket.create_connection(listener.getsockname())
with listener.accept()[0] as inner:
    if not os.fork():
        while inner.recv_into(buffer):
            pass
        os._exit(0)
while True:
    with server.accept()[0] as caller:
        _, size, mode = caller.recv(1000).split()[1].split(b"/")
        os.write(1, b"{}\n")
        left = int(size)
        while left:
            left -= (count := os.readv(0, [buffer]))
            if mode == b"relay":
                onward.sendall(buffer[:count])
        caller.sendall(b"\r\n\r\n{}")
"""


def measure(folder: Path, size: int, rounds: int) -> tuple[float, float]:
    """Seconds for a program to read `size` bytes, and for it to relay them to another."""
    command = in_namespaces([sys.executable, "-m", __spec__.name, str(folder), str(size), str(rounds)])
    read, relayed = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    return read, relayed


class _Receiver(Sandbox):
    def seconds(self, size: int, mode: str) -> float:
        self._channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MIB)
        self.request(f"/{size}/{mode}")
        block, began = memoryview(bytes(MIB)), time.perf_counter()
        for start in range(0, size, MIB):
            self._channel.sendall(block[: size - start])
        self._channel.recv(100)
        return time.perf_counter() - began


def main(folder: str, size: str, rounds: str) -> None:
    sandbox = _Receiver(Job(folder, PROGRAM, 0))
    sandbox.runsc("create", new=True)
    sandbox.attach()
    sandbox.runsc("start")
    modes = "read", "relay"
    print([median(sandbox.seconds(int(size), mode) for _ in range(int(rounds))) for mode in modes])
    sandbox.remove()


if __name__ == "__main__":
    main(*sys.argv[1:])
