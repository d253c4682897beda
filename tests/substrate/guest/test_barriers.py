import json
import socket
import subprocess
import sys

import pytest

from substrate.guest import frames

PROGRAM = """
from substrate.guest import channel, loop
ours = channel.Channel()
ours.status = lambda: {"turns": False, "exit": None}
loop.run(loop.Task(ours.run()))
"""
ATTACH = frames.encode(frames.ATTACH, 1, json.dumps({"session": "", "sent": 0, "received": 0}).encode())


@pytest.mark.parametrize("end_of_quiet", [frames.encode(frames.PROCEED), ATTACH], ids=["save", "restore"])
def test_a_barrier_right_behind_the_end_of_the_last_one_is_answered(end_of_quiet):
    ours, theirs = socket.socketpair()
    with theirs, subprocess.Popen([sys.executable, "-c", PROGRAM], stdin=theirs, stdout=theirs), ours:
        ours.settimeout(30)
        decoder = frames.Decoder()
        for number, before in enumerate([b"", end_of_quiet], 1):
            ours.sendall(before + frames.encode(frames.BARRIER, number))
            while (frames.STATUS, number) not in [frame[:2] for frame in decoder.feed(ours.recv(9999))]:
                pass
