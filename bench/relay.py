"""The leader's own CPU time for traffic through the router to a resident actor, against release 0.1.0."""

from __future__ import annotations

import time
from collections.abc import Callable

import httpx
import psutil

from bench import released
from bench.harness import Bench
from bench.usage import MIB
from substrate.client.endpoint import Endpoint

TARGET = 1 / 20
REQUESTS, MEGABYTES = 3000, 500
SERVER = f"""
import socket
listener, block = socket.create_server(("", 8080)), bytes({MIB})
while True:
    with listener.accept()[0] as caller:
        if words := caller.recv(65536).split():
            blocks = int(words[1][1:])
            caller.sendall(b"HTTP/1.0 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n" % (blocks * len(block)))
            for _ in range(blocks):
                caller.sendall(block)
"""
COMMAND = ["python3", "-S", "-c", SERVER]
_CREATE = f"import substrate; substrate.connect().create('server', command={COMMAND!r}, port=8080)"


def run(bench: Bench) -> None:
    with released.cluster(bench) as release:
        release.python(_CREATE)
        theirs = costs(bench, release.pid, release.addresses["router"], release.endpoint)
    with bench.cluster() as (cluster, client):
        client.create("server", command=COMMAND, port=8080)
        ours = costs(bench, cluster.process.pid, cluster.addresses["router"], client.endpoint)
        (proxy,) = (
            each
            for each in psutil.Process(cluster.process.pid).children()
            if "substrate.cluster.proxy" in each.cmdline()
        )
        proxys = costs(bench, proxy.pid, cluster.addresses["router"], client.endpoint)
    for name, own, other, relayed in zip(("a request", "a megabyte"), ours, theirs, proxys, strict=True):
        figure = f"The leader's CPU for {name}, above its idle use"
        bench.compare(figure, "µs", 1e6 * own, 1e6 * other, released.COMMIT, at_most=TARGET)
        bench.compare(f"The proxy's CPU for {name}", "µs", 1e6 * relayed)


def costs(bench: Bench, pid: int, router: str, endpoint: Endpoint) -> tuple[float, float]:
    headers = {"ate-token": endpoint.token, "ate-target-actor": "default/server"}
    requests, megabytes = bench.rounds(REQUESTS), bench.rounds(MEGABYTES)

    def cpu_for(work: Callable[[], object], idle_rate: float = 0.0) -> float:
        process, began = psutil.Process(pid), time.monotonic()
        before = sum(process.cpu_times()[:2])
        work()
        return max(sum(process.cpu_times()[:2]) - before - idle_rate * (time.monotonic() - began), 0.0)

    with httpx.Client(base_url=f"http://{router}", headers=headers, trust_env=False, timeout=120) as http:

        def get(blocks: int) -> None:
            with http.stream("GET", f"/{blocks}") as reply:
                if sum(map(len, reply.raise_for_status().iter_raw())) != blocks * MIB:
                    raise RuntimeError("a reply was cut short")

        def get_many() -> None:
            for _ in range(requests):
                get(0)

        get(0)
        pause = bench.rounds(10)
        idle = cpu_for(lambda: time.sleep(pause)) / pause
        return cpu_for(get_many, idle) / requests, cpu_for(lambda: get(megabytes), idle) / megabytes
