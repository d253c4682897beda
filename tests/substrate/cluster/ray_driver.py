"""A driver for test_ray_runtime.py. It runs in a network namespace of its own, so nothing can leave it.

An attempt to reach any address but loopback shows in the kernel's count of packets that had no route.
"""

import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import ray

from substrate.cluster.ray_runtime import RayRuntime

SIOCSIFFLAGS, UP = 0x8914, 0x41

JOINER = """
import pathlib, sys, ray
from substrate.cluster.ray_runtime import RayRuntime
runtime = RayRuntime(pathlib.Path("unused"), sys.argv[1])
try:
    runtime.start()
    print(ray.get(ray.get_actor("probe", namespace="test").facts.remote())["niceness"])
    runtime.stop()
except Exception as error:
    print(type(error).__name__, error)
"""


@ray.remote
class Probe:
    async def facts(self):
        return {
            "niceness": os.nice(0),
            "oom": int(Path("/proc/self/oom_score_adj").read_text()),
            "path": sys.path,
            "home": os.environ["HOME"],
        }

    async def detach(self):
        """Leave a process as runsc does: in its own session, with no parent."""
        return int(subprocess.check_output("setsid sleep 300 >&- 2>&- & echo $!", shell=True))


def unrouted_packets():
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


def miss_a_route():
    """Shows that the count works. The address is reserved for examples, and nothing is sent."""
    with socket.socket() as connection:
        connection.connect_ex(("192.0.2.1", 80))
    return unrouted_packets()


def start():
    runtime.start()
    global probe
    probe = Probe.options(name="probe", namespace="test").remote()
    return ray.get(probe.detach.remote())


def join(**environ):
    command = [sys.executable, "-P", "-c", JOINER, ray.get_runtime_context().gcs_address]
    return subprocess.check_output(command, env=os.environ | environ, text=True).strip()


def say(answer):
    print(json.dumps(answer), flush=True)


with socket.socket() as control:
    fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", UP))
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: os.write(1, b"%d\n" % number))
runtime = RayRuntime(Path(sys.argv[1]))
COMMANDS = {
    "start": start,
    "stop": runtime.stop,
    "facts": lambda: ray.get(probe.facts.remote()),
    "environ": lambda: dict(os.environ),
    "alarm": lambda: signal.alarm(0),
    "unrouted": unrouted_packets,
    "miss a route": miss_a_route,
    "join": join,
    "join with a wrong token": lambda: join(RAY_AUTH_TOKEN="0" * 64),
}
for line in sys.stdin:
    say(COMMANDS[line.strip()]())
