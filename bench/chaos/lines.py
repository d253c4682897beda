"""Held connections to an actor, inbound and outbound, on which it numbers and answers commands."""

from __future__ import annotations

import itertools
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil

from bench.chaos.history import Violation
from bench.chaos.rig import BaseRig, Router
from bench.chaos.subject import PATIENCE_SECONDS

PORT = 8081
# The start of an actor's program. A call's text ends with a number that is drawn once it has its connection,
# so that a call which a rolled-back actor makes afresh is told from one that we sent twice.
PROLOGUE = f"""
import _thread, json, os, socket
calls = {{}}
def ask(word, ended):
    host, _, path = os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://").partition("/")
    try:
        with socket.create_connection((host.partition(":")[0], int(host.partition(":")[2] or 80))) as line:
            body = json.dumps(dict(model="m", max_tokens=9, text=word + "-" + os.urandom(4).hex()))
            head = "POST /%s/v1/messages HTTP/1.1\\r\\nHost: %s\\r\\nConnection: close\\r\\n" % (path, host)
            line.sendall((head + "Content-Length: %d\\r\\n\\r\\n%s" % (len(body), body)).encode())
            reply = b"".join(iter(lambda: line.recv(9999), b""))
        ended.append("answered" if b"output_tokens" in reply else repr(reply[-300:]))
    except OSError as error:
        ended.append(repr(error))
    ended[0].release()
def obey(verb, word, *address):
    if verb == "ask":
        calls[word] = [_thread.allocate_lock()]
        calls[word][0].acquire()
        _thread.start_new_thread(ask, (word, calls[word]))
    elif verb == "result":
        return calls[word][0].acquire() and calls.pop(word)[1] if word in calls else "unknown"
    elif verb == "dial":
        _thread.start_new_thread(converse, (socket.create_connection((address[0], int(address[1]))), False))
    return word
def converse(line, inbound):
    try:
        with line, line.makefile("rb") as texts:
            if inbound:
                list(iter(lambda: texts.readline().strip(), b""))
                line.sendall(b"HTTP/1.1 101 OK\\r\\nConnection: upgrade\\r\\nUpgrade: lines\\r\\n\\r\\n")
            for number, text in enumerate(texts):
                line.sendall(("%d %s\\n" % (number, obey(*text.decode().split()))).encode())
    except OSError:
        pass
def keep_accepting(door):
    while True:
        _thread.start_new_thread(converse, (door.accept()[0], True))
_thread.start_new_thread(keep_accepting, (socket.create_server(("127.0.0.1", {PORT})),))
"""

_numbers = itertools.count()


def new_word() -> str:
    return f"x{next(_numbers)}"


def send_request(line: socket.socket, actor: str, token: str, *headers: str) -> int:
    """The reply's status. It reads no further than the head's end."""
    head = ("GET / HTTP/1.1", "Host: chaos", f"ate-target-actor: {actor}", f"ate-token: {token}", *headers)
    line.sendall("\r\n".join((*head, "", "")).encode())
    reply = b""
    while not reply.endswith(b"\r\n\r\n"):
        if not (more := line.recv(1)):
            raise ConnectionResetError
        reply += more
    return int(reply.split()[1])


class Line:
    """`owner` is the process that holds its outer end."""

    def __init__(self, name: str, owner: psutil.Process, connection: socket.socket) -> None:
        self.name, self.owner, self._connection = name, owner, connection
        connection.settimeout(PATIENCE_SECONDS)
        self._replies, self._count = connection.makefile("rb"), 0

    @classmethod
    def through(cls, router: Router, actor: str, token: str) -> Line | None:
        """None if the router refuses for now."""
        with ExitStack() as on_failure, suppress(ConnectionError):
            connection = on_failure.enter_context(router.dial())
            connection.settimeout(PATIENCE_SECONDS)
            upgrade = f"ate-target-port: {PORT}", "Connection: upgrade", "Upgrade: lines"
            if send_request(connection, actor, token, *upgrade) == 101:
                on_failure.pop_all()
                return cls(f"the connection through {router.name}", router.process, connection)
        return None

    def send(self, *words: object) -> None:
        with suppress(ConnectionError):  # `reply` tells.
            self._connection.sendall(" ".join(map(str, words)).encode() + b"\n")

    def reply(self) -> str | None:
        """None if the connection has ended."""
        try:
            text = self._replies.readline().decode()
        except ConnectionError:
            return None
        except TimeoutError:
            raise Violation(f"{self.name} was neither answered nor reset") from None
        if not text.endswith("\n"):
            return None
        number, _, reply = text.strip().partition(" ")
        if number != str(self._count):
            raise Violation(f"{self.name} lost or repeated bytes: reply {self._count} was {text!r}")
        self._count += 1
        return reply

    def ask(self, *words: object) -> str | None:
        self.send(*words)
        return self.reply()

    def echoes(self) -> bool:
        if (reply := self.ask("echo", word := new_word())) not in (word, None):
            raise Violation(f"{self.name} answered {word} with {reply}")
        return reply is not None

    def close(self) -> None:
        self._replies.close()
        self._connection.close()


class Destination:
    """A new port outside the cluster. `rule` is the egress rule that allows it."""

    def __init__(self, listener: socket.socket, host: str, port: int) -> None:
        self.listener, self.host, self.port, self.rule = listener, host, port, f"{host}:{port}"

    def called_by(self, inbound: Line, owner: psutil.Process) -> Line:
        """Have the actor at the other end of `inbound` connect here."""
        inbound.ask("dial", "-", self.host, self.port)
        try:
            return Line("the outbound connection", owner, self.listener.accept()[0])
        except TimeoutError:
            raise Violation("an actor did not reach what its rules allow") from None


@contextmanager
def destination(rig: BaseRig) -> Iterator[Destination]:
    with socket.create_server(("127.0.0.1", 0)) as listener, rig.offered(listener.getsockname()[1]) as at:
        listener.settimeout(PATIENCE_SECONDS)
        yield Destination(listener, *at)
