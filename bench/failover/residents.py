"""One actor on each node that stays in memory, and requests and streams to them through every process."""

from __future__ import annotations

import itertools
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import substrate
from bench.chaos.history import Violation
from bench.chaos.subject import retry
from bench.failover.requests import Dial, get
from bench.joined.node import Node
from bench.joined.site import PROXY_PORT, Site
from substrate.client.blocking import Actor, Client

PORT, REQUEST_SECONDS = 8080, 0.1
# It answers `/` at once, and `/count` with a stream that never ends.
PROGRAM = f"""
import itertools, socket, threading, time
def count(caller):
    with caller:
        try:
            for number in itertools.count():
                caller.sendall(b"%d\\n" % number)
                time.sleep(0.25)
        except OSError:
            pass
listener = socket.create_server(("127.0.0.1", {PORT}))
while caller := listener.accept()[0]:
    if request := caller.recv(9999):
        caller.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
    threading.Thread(target=count, args=[caller]).start() if b" /count " in request else caller.close()
"""


class Residents:
    def __init__(self, client: Client, site: Site, token: str) -> None:
        self._site, self._token = site, token
        retry(lambda: len(client.workers()) == len(site.nodes), "each node has a worker")
        self._names = [f"resident-{number}" for number in range(len(site.nodes))]
        for name, worker in zip(self._names, client.workers(), strict=True):
            # With a priority above the agents', it is they that make room for each other.
            command = ["python3", "-S", "-c", PROGRAM]
            client.create(name, command=command, port=PORT, priority=1).resume(worker=worker.name)

    @contextmanager
    def in_use(self, *, but: Node | None) -> Iterator[list[float]]:
        """Use every proxy, and every other server, throughout the block. Gives each request's seconds."""
        waits: list[float] = []
        servers = [node for node in self._site.nodes if node is not but]
        routers = [partial(node.dial, PROXY_PORT) for node in self._site.nodes]
        routers += [partial(node.dial, self._site.router_port) for node in servers]
        over = threading.Event()
        with ThreadPoolExecutor(2 * len(routers) + len(servers)) as threads, ExitStack() as opened:
            for node, name in zip(servers, self._names, strict=False):
                client = opened.enter_context(substrate.connect(node.api, token=self._token))
                opened.enter_context(_command_in_progress(client.get(name), threads))
            streams = [
                opened.enter_context(get(dial, self._token, name, "/count"))
                for dial, name in zip(routers, itertools.cycle(reversed(self._names)))
            ]
            opened.callback(over.set)
            uses = [threads.submit(_follow_count, iter(stream), over) for stream in streams]
            uses += [threads.submit(self._keep_asking, dial, over, waits) for dial in routers]
            yield waits
            over.set()
            for use in uses:
                use.result()

    def require_no_rollback(self, client: Client) -> None:
        if lost := [name for name in self._names if client.get(name).info().rollbacks]:
            raise Violation(f"these lost their state: {lost}")

    def _keep_asking(self, dial: Dial, over: threading.Event, waits: list[float]) -> None:
        for name in itertools.cycle(self._names):
            began = time.monotonic()
            with get(dial, self._token, name, "/") as reply:
                reply.read()
            waits.append(time.monotonic() - began)
            if over.wait(REQUEST_SECONDS):
                return


def _follow_count(lines: Iterator[bytes], over: threading.Event) -> None:
    for number in itertools.count():
        if (line := next(lines, b"")) != b"%d\n" % number:
            raise Violation(f"a stream had {line!r} in place of {number}")
        if over.is_set():
            return


@contextmanager
def _command_in_progress(actor: Actor, threads: ThreadPoolExecutor) -> Iterator[None]:
    pipe = f"/tmp/{secrets.token_hex(4)}"
    # Opened for writing too, since in gVisor a save interrupts an `open` that waits for the other end.
    command = threads.submit(actor.exec, ["sh", "-c", f"mkfifo {pipe} && head -n 1 <> {pipe}"])
    retry(lambda: actor.stat(pipe), "the command has begun")
    yield
    actor.exec(["sh", "-c", f"echo done > {pipe}"], timeout=30)
    if (result := command.result()).stdout != b"done\n":
        raise Violation(f"a command that was in progress gave {result}")
