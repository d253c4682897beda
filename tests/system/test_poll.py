"""libevent is kept from `poll` exactly where that call is faulty."""

from tests.support.runsc import is_oldest_runsc

PROGRAM = """
import ctypes, os, select
wanted = (ctypes.c_short * 4)(1, 0, select.POLLIN, 0)  # A `struct pollfd` for stdout.
ctypes.CDLL(None).poll(wanted, 1, 0)
print(wanted[2] != select.POLLIN, "EVENT_NOPOLL" in os.environ)
"""


def test_libevent_avoids_a_poll_that_alters_its_events(client):
    printed = client.create().exec(["python3", "-c", PROGRAM]).stdout.decode()
    assert printed.split() == [str(is_oldest_runsc())] * 2
