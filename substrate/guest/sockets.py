"""Joins streams to loopback sockets: the host's connections inward, and the sandbox's outward."""

from __future__ import annotations

import errno
import os
import socket
import struct
from functools import partial

from . import descriptors, loop, raw, time_wait
from .channel import Channel, Request, Stream
from .flow import Reset

CONNECT_PATIENCE = 0.25
CONNECT_DEADLINE = 30.0
CLOSE_PATIENCE = 0.5
LOOPBACKS = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))


async def connect(port: int) -> socket.socket | None:
    """Connect to a loopback port. Returns None if nothing listens."""
    for family, address in LOOPBACKS:
        deadline = loop.now() + CONNECT_DEADLINE
        code = errno.EINPROGRESS
        # An attempt hangs if the backlog is full or it meets a restored TIME_WAIT socket; a new port helps.
        while code == errno.EINPROGRESS:
            if loop.now() > deadline:
                raise Reset(f"the server on port {port} accepts no connections", "Timeout")
            sock = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            try:
                code = sock.connect_ex((address, port))
                if code == errno.EINPROGRESS and await loop.writable(sock.fileno(), CONNECT_PATIENCE):
                    code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                if code == 0 and sock.getsockname()[1] == port:
                    code = errno.ECONNREFUSED  # With no listener, a socket can connect to itself.
            finally:
                if code:
                    abort(sock)
        if code == 0:
            return sock
    return None


def abort(sock: socket.socket) -> None:
    """Close with a reset, which leaves no TIME_WAIT socket in the next snapshot."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


async def hang_up(sock: socket.socket) -> None:
    """End a connection that said nothing. A reset would make some servers print an error."""
    sock.shutdown(socket.SHUT_WR)
    await _abort_after_close(sock, 0.05)


async def relay(stream: Stream, sock: socket.socket) -> None:
    """Copy both ways until both have ended. Closes the socket."""
    await _copy(stream, sock)
    sock.close()


async def _copy(stream: Stream, sock: socket.socket) -> bool:
    """Returns whether our side ended first. After a failure, it closes the socket."""
    delivered = False

    async def undelivered() -> bytes:
        stream.flow.outlet = partial(descriptors.offer, sock.fileno())
        try:
            return await stream.read()
        finally:
            stream.flow.outlet = None

    async def deliver() -> None:
        nonlocal delivered
        try:
            while data := await undelivered():
                await descriptors.write(sock.fileno(), data)
            sock.shutdown(socket.SHUT_WR)
            delivered = True
        except (OSError, Reset):
            pass  # The program may still have a reply to give.

    inward = loop.Task(deliver())
    try:  # gVisor's sockets have TCP_NODELAY from the start.
        while data := await descriptors.read(sock.fileno()):
            await stream.write(data)
        ended_first = delivered
        stream.end()
        await inward.join()
        if not delivered:
            raise Reset("the program closed the connection")
    except BaseException:
        inward.cancel()
        released = stream.flow.error is not None and not str(stream.flow.error)
        loop.Task(_abort_after_close(sock, CLOSE_PATIENCE if released and not stream.flow.ended else 0))
        raise
    return ended_first


async def _abort_after_close(sock: socket.socket, patience: float) -> None:
    """Reset the socket, after a moment in which a program that has finished its reply can close first."""
    deadline = loop.now() + patience
    try:
        while loop.now() < deadline and await loop.readable(sock.fileno(), deadline - loop.now()):
            if not os.read(sock.fileno(), 65536):
                break
    except OSError:
        pass
    abort(sock)


def listen(channel: Channel, address: str, port: int, request: Request) -> loop.Task:
    """Turn each connection into a stream to the host, opened with `request`, until the task is cancelled."""
    listener = socket.create_server((address, port), family=raw.family_of(address), backlog=1024)
    listener.setblocking(False)
    return loop.Task(_accept(channel, listener, request))


async def _accept(channel: Channel, listener: socket.socket, request: Request) -> None:
    with listener:
        while True:
            await loop.readable(listener.fileno())
            try:
                sock, _ = listener.accept()
            except OSError:
                await loop.sleep(0.01)
                continue
            sock.setblocking(False)
            if not channel.open(request, partial(_relay_outward, sock)):
                abort(sock)


async def _relay_outward(sock: socket.socket, stream: Stream, _: Request) -> None:
    ended_first = await _copy(stream, sock)
    with sock:
        if ended_first:
            await time_wait.clear(sock)
