"""runsc cannot restore an image that holds a half-open TCP connection, so none may be taken."""

import socket

import pytest

import substrate
from tests.substrate.egress.rig import HOST, eventually, output, serving

UNANSWERED = """
import socket, time
listener, callers = socket.create_server(("127.0.0.1", 0), backlog=1), [socket.socket() for _ in range(8)]
for caller in callers:
    caller.setblocking(False)
    caller.connect_ex(listener.getsockname())
    time.sleep(0.02)
print("ready", flush=True)
time.sleep(600)
"""
BOTH_CLOSE_AT_ONCE = """
import socket, sys
for _ in range(20):
    with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as connection:
        assert connection.recv(10) == b"bye"
"""


def test_a_suspend_is_refused_while_a_connect_goes_unanswered(client):
    actor = client.create()
    process = actor.start(["python3", "-c", UNANSWERED])
    eventually(lambda: process.read().stdout)
    with pytest.raises(substrate.SuspendFailed, match="opening a TCP connection"):
        actor.suspend()
    process.signal()
    process.wait()
    actor.suspend()
    assert output(actor, "echo", "woke") == "woke\n"


def test_an_actor_wakes_after_connections_that_both_ends_closed_at_once(rig):
    def say_goodbye(connection):
        connection.sendall(b"bye")
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)

    actor = rig.create(access={"egress": [HOST]})
    with serving(say_goodbye) as port:
        for _ in range(3):
            output(actor, "python3", "-c", BOTH_CLOSE_AT_ONCE, HOST, str(port))
            actor.suspend()
    assert output(actor, "echo", "woke") == "woke\n"
