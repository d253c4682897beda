"""Runs in place of a setuid program, as its caller. It passes on its descriptors, signals and exit status.

It sends one byte with its credentials, one for each descriptor, the request, and then one for each signal.
The answer is `exit CODE`, or why the program could not run.

It starts anew for each run, so it does without `socket`, `signal` and `json`, whose imports take longer than
Python's own start.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import _socket as socket
import os
import struct
import sys

from ..paths import SETUID_SOCKET

CREDENTIALS = struct.Struct("iII")
PASSED_ON = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH")
CANNOT_RUN = 126


def main() -> None:
    held = [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]
    with open("/proc/self/environ", "rb") as file:  # Python has added to `os.environ`.
        env = [os.fsdecode(entry) for entry in file.read().split(b"\0") if entry]
    numbers = [getattr(signal, f"SIG{name}") for name in PASSED_ON]
    ignored = [number for number in numbers if signal.getsignal(number) == signal.SIG_IGN]
    launcher = socket.socket(socket.AF_UNIX)
    launcher.connect(SETUID_SOCKET)
    ours = CREDENTIALS.pack(os.getpid(), os.getuid(), os.getgid())
    launcher.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_CREDENTIALS, ours)])
    for descriptor in held:
        launcher.sendmsg([b"+"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))])
    # A line for each part of the request, with its words in hexadecimal and a comma after each.
    parts = (sys.argv[1:], env, held, [os.umask(0)], ignored)
    lines = ["".join(f"{os.fsencode(str(word)).hex()}," for word in part) + "\n" for part in parts]
    launcher.sendall(f".{''.join(lines)}".encode())
    for number in set(numbers) - set(ignored):
        signal.signal(number, lambda number, _: launcher.send(bytes([number])))
    answer = launcher.recv(4096).decode(errors="replace")
    if not answer.startswith("exit "):
        print(f"{sys.argv[1]}: {answer.strip() or 'it could not be started'}", file=sys.stderr)
        sys.exit(CANNOT_RUN)
    if (code := int(answer.split()[1])) < 0:
        if -code != signal.SIGKILL:  # It has no handler to reset.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code if code >= 0 else 128 - code)
