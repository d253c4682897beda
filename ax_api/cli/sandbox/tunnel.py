"""`ax tunnel`."""

from __future__ import annotations

import os
import re
import selectors
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

import click

from ax_api.cli.resources.arguments import words_argument
from ax_api.cli.resources.kinds import ACTOR, TASK, find_kind
from ax_api.cli.sandbox import tunnel_records
from ax_api.cli.sandbox.target import Target
from ax_api.cli.session import Session, pass_session
from ax_api.cli.text import printable, since, table
from substrate.errors import Error, InvalidArgument, NotFound, Timeout
from substrate.proto import control_pb2 as pb

LOOPBACK = "127.0.0.1"
READ_SIZE = 1 << 16
STOP_TIMEOUT = 5


class Forward(NamedTuple):
    local: int | None  # None: the same number if it is free, else any.
    remote: int

    @classmethod
    def parse(cls, text: str) -> Forward:
        match = re.fullmatch(r"(?:(\d{0,5}):)?(\d{1,5})", text, re.ASCII)
        if not match or not 0 < int(match[2]) < 65536 or int(match[1] or 0) >= 65536:
            raise click.UsageError(f"{text[:80]!r} is not a port: write REMOTE, LOCAL:REMOTE or :REMOTE")
        return cls(None if match[1] is None else int(match[1] or 0), int(match[2]))


@click.command()
@words_argument("[task|actor] NAME [[LOCAL:]REMOTE]... | list | stop [NAME]", (TASK, ACTOR))
@pass_session
def tunnel(session: Session, words: Sequence[str]) -> None:
    """Forward ports on 127.0.0.1 to a sandbox until Ctrl-C. A connection wakes it.

    By default these are the listeners of a Task's Gateway, or an actor's own port. A Task's other ports need
    `debug: true`. `list` and `stop` work on the tunnels that were started with this AX_HOME.

    \b
    Examples:
      ax tunnel task web
      ax tunnel actor c1 9000:8080
      ax tunnel stop web
    """
    match list(words):
        case ["list"]:
            _list()
        case ["stop", *names]:
            _stop(names)
        case _:
            naming = 2 if words and find_kind(words[0]) else 1
            _start(session, words[:naming], [Forward.parse(word) for word in words[naming:]])


def _start(session: Session, words: Sequence[str], forwards: list[Forward]) -> NoReturn:
    target = Target.find(session, words)
    declared = target.require_ports(session, [forward.remote for forward in forwards])
    if not forwards and not declared:
        lack = "has no Gateway with listeners" if target.task else "has no port"
        raise InvalidArgument(f'"{target.actor.name}" {lack}; name a port, as in `ax tunnel NAME 8000`')
    listeners = {_listen(one): one.remote for one in forwards or [Forward(None, port) for port in declared]}
    ports = [(listener.getsockname()[1], remote) for listener, remote in listeners.items()]
    actor = target.actor
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    record = tunnel_records.Record(
        session.endpoint.server, actor.atespace, actor.name, ports, os.getpid(), time.time()
    )
    with tunnel_records.registered(record), selectors.DefaultSelector() as selector:
        for listener in listeners:
            selector.register(listener, selectors.EVENT_READ, listener)
        for local, remote in ports:
            click.echo(f"Forwarding from {LOOPBACK}:{local} -> {actor.name}:{remote}")
        while True:
            for key, _ in selector.select():
                request = pb.ConnectRequest(actor=actor, port=listeners[key.data])
                connection, _ = key.data.accept()
                threading.Thread(target=_relay, args=(session, request, connection), daemon=True).start()


def _listen(forward: Forward) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, forward.remote if forward.local is None else forward.local))
    except OSError as error:
        if forward.local is None:
            return socket.create_server((LOOPBACK, 0))
        raise InvalidArgument(
            f"cannot listen on port {forward.local}: {os.strerror(error.errno or 0)}"
        ) from None


def _relay(session: Session, request: pb.ConnectRequest, connection: socket.socket) -> None:
    started, client_gone = threading.Event(), threading.Event()

    def requests() -> Iterator[pb.ConnectRequest]:
        try:
            yield request
            while data := connection.recv(READ_SIZE):
                yield pb.ConnectRequest(data=data)
        except OSError:  # A reset must not look like the end of the input.
            client_gone.set()
            started.wait()
            call.cancel()

    with connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        call = session.control.Connect(requests())
        started.set()
        try:
            with session.calls():
                for chunk in call:
                    connection.sendall(chunk.data)
        except (Error, OSError) as error:
            if isinstance(error, Error) and not client_gone.is_set():
                click.echo(f"Connection to port {request.port} failed: {printable(str(error))}", err=True)
            # Reset, so that the client does not take half a reply for the whole.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        finally:
            call.cancel()
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RD)  # Ends the reading thread's wait.


def _list() -> None:
    rows: list[Sequence[object]] = [("CONTEXT", "LOCAL PORT", "REMOTE SERVICE", "PID", "STATUS", "CREATED")]
    for path, one in tunnel_records.records().items():
        state = "Active" if tunnel_records.is_active(path) else "Stale"
        actor, created = f"{one.atespace}/{one.name}", f"{since(one.created_at)} ago"
        rows += [(one.server, local, f"{actor}:{port}", one.pid, state, created) for local, port in one.ports]
    click.echo("\n".join(table(rows, gap=2)))


def _stop(names: Sequence[str]) -> None:
    records = tunnel_records.records()
    for name in set(names) - {word for one in records.values() for word in (one.name, one.server)}:
        raise NotFound(f'there is no tunnel to "{name}"')
    if not records:
        click.echo("No tunnels are open.")
    for path, one in records.items():
        if names and one.name not in names and one.server not in names:
            continue
        if tunnel_records.is_active(path):
            with suppress(ProcessLookupError):
                os.kill(one.pid, signal.SIGTERM)
        deadline = time.monotonic() + STOP_TIMEOUT
        while tunnel_records.is_active(path):
            if time.monotonic() > deadline:
                raise Timeout(f"the tunnel's process {one.pid} did not end; it may be stopped by Ctrl-Z")
            time.sleep(0.02)
        path.unlink(missing_ok=True)
        click.echo(f"Stopped the tunnel to {one.atespace}/{one.name}.")
