"""TCP in memory, for the real links on a virtual loop. A process's cable can be cut, and bytes then wait."""

import asyncio
import contextvars
import itertools
import socket
from collections import deque
from types import SimpleNamespace

from tests.scheduler.fakes.clock import now

HOST = "127.0.0.1"  # Links to it need no TLS.
_process = contextvars.ContextVar("process")


class Process:
    """What `run` starts, and all that this starts in turn, uses this process's cable."""

    def __init__(self):
        self.cut_until = 0.0
        self.sockets = []
        self.is_dead = False

    def run(self, work):
        context = contextvars.copy_context()
        context.run(_process.set, self)
        return asyncio.create_task(work, context=context)

    def kill(self):
        self.is_dead = True
        for each in self.sockets:
            each.abort()


class _Socket(asyncio.Transport):
    def __init__(self, protocol, context, latency):
        super().__init__({"socket": SimpleNamespace(family=socket.AF_UNIX)})
        self.protocol, self.context, self.latency = protocol, context, latency
        self.process, self.other = context[_process], None
        self.process.sockets.append(self)
        self._on_the_way, self._is_closed = deque(), False  # None stands for the end.

    def set_write_buffer_limits(self, high=None, low=None):
        pass

    def is_closing(self):
        return self._is_closed

    def write(self, data):
        if not self._is_closed:
            self.other.arrive(bytes(data))

    def abort(self):
        if not self._is_closed:
            self._is_closed = True
            self.other.arrive(None)
            asyncio.get_running_loop().call_soon(self.protocol.connection_lost, None, context=self.context)

    def arrive(self, data):
        self._on_the_way.append(data)
        if len(self._on_the_way) == 1:
            self._deliver_after(self.latency)

    def _deliver_after(self, seconds):
        asyncio.get_running_loop().call_later(seconds, self._deliver, context=self.context)

    def _deliver(self):
        if (wait := max(self.process.cut_until, self.other.process.cut_until) - now()) > 0:
            self._deliver_after(wait)
            return
        data = self._on_the_way.popleft()
        if self._on_the_way:  # One write at a time, so that others get their turn in between.
            self._deliver_after(self.latency)
        if data is None:
            self.abort()
        elif self._is_closed:
            pass
        elif isinstance(self.protocol, asyncio.BufferedProtocol):
            asyncio.protocols._feed_data_to_buffered_proto(self.protocol, data)
        else:
            self.protocol.data_received(data)


class Network:
    def __init__(self, random):
        self._random, self._ports, self._listeners = random, itertools.count(1), {}

    def install(self):
        loop = asyncio.get_running_loop()
        loop.create_server, loop.create_connection = self.create_server, self.create_connection

    def free_port(self):
        return next(self._ports)

    async def create_server(self, accept, host, port, ssl=None):
        port = port or self.free_port()
        self._listeners[port] = accept, contextvars.copy_context()
        listener = SimpleNamespace(getsockname=lambda: (host, port))
        return SimpleNamespace(sockets=[listener], close=lambda: self._listeners.pop(port))

    async def create_connection(self, build, host, port, ssl=None):
        latency = self._random.choice([0.0002, 0.002, 0.02])
        await asyncio.sleep(max(latency, _process.get().cut_until - now()))
        accept, context = self._listeners.get(port, (None, None))
        if not accept or context[_process].is_dead or _process.get().is_dead:
            raise ConnectionRefusedError("nothing listens there")
        context = context.copy()
        near, far = _Socket(build(), contextvars.copy_context(), latency), _Socket(None, context, latency)
        near.other, far.other = far, near
        far.protocol = context.run(accept)
        context.run(far.protocol.connection_made, far)
        near.protocol.connection_made(near)
        return near, near.protocol
