"""An actor whose every reply is checked against its history. One thread uses it at a time."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

import substrate
from bench.chaos.history import History, Violation
from substrate.client.blocking import Actor, Client

PATIENCE_SECONDS = 120
PORT = 8080
PROGRAM = f"""
import json, os, socket
words, file = [], os.open("/workspace/words", os.O_RDWR | os.O_CREAT)
listener = socket.create_server(("127.0.0.1", {PORT}))
while True:
    with listener.accept()[0] as caller, caller.makefile("rb") as request:
        try:
            head = list(iter(lambda: request.readline().strip(), b""))
            word, size = head[0].split()[1][1:], os.fstat(file).st_size
            if os.pwrite(file, word + b" ", size) <= len(word):
                os.ftruncate(file, size)
                continue
            words.append(word.decode())
            body = json.dumps([words, os.pread(file, 1 << 20, 0).decode().split()]).encode()
            caller.sendall(b"HTTP/1.0 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n%s" % (len(body), body))
        except (OSError, IndexError):
            pass
"""

Result = TypeVar("Result")
_numbers = itertools.count()


def retry(attempt: Callable[[], Result], goal: str) -> Result:
    """Repeat until the answer is true. Errors of the platform are expected meanwhile, but not `Corrupt`."""
    deadline, last = time.monotonic() + PATIENCE_SECONDS, None
    while time.monotonic() < deadline:
        try:
            if result := attempt():
                return result
        except substrate.Corrupt as error:
            raise Violation(f"a snapshot is damaged: {error}") from error
        except substrate.Error as error:
            last = error
        time.sleep(0.1)
    raise Violation(f"not so after {PATIENCE_SECONDS} s: {goal}. The last error was {last!r}")


class Subject:
    def __init__(self, actor: Actor, history: History) -> None:
        self.actor, self.history = actor, history

    @classmethod
    def create(cls, client: Client, name: str, prologue: str = "") -> Self:
        """`prologue` runs before the program, in its process."""
        command = ["python3", "-S", "-c", prologue + PROGRAM]
        return cls(client.create(name, command=command, port=PORT), History(name))

    def call(self, operation: Callable[[], Result]) -> Result:
        try:
            return operation()
        except substrate.RolledBack:
            self.history.warned()
            raise

    def try_visit(self, durable: bool = False) -> bool:
        word = f"w{next(_numbers)}"
        self.history.sent(word)
        reply = self.call(lambda: self.actor.request("POST", f"/{word}", timeout=PATIENCE_SECONDS))
        ram, file = reply.json()
        self.history.seen(word, ram, file, int(reply.headers["ate-rollbacks"]))
        return True

    def visit(self, durable: bool = False) -> None:
        """Only a Python actor has durable calls."""
        retry(lambda: self.try_visit(durable), f"{self.actor.name} answers")

    def suspend(self) -> bool:
        self.call(self.actor.suspend)
        self.history.saved()
        return True

    def fork(self) -> Self:
        (child,) = self.call(self.actor.fork)
        self.history.saved()
        return type(self)(child, self.history.forked(child.name))


class Words:
    """What PROGRAM is, as a Python actor."""

    def __init__(self) -> None:
        self.words: list[str] = []

    def add(self, word: str) -> tuple[list[str], list[str]] | None:
        """None if the disk is full."""
        try:
            with open("words", "a+b", buffering=0) as file:
                size = file.tell()
                if file.write(f"{word} ".encode()) <= len(word):
                    file.truncate(size)
                    return None
                self.words.append(word)
                return self.words, os.pread(file.fileno(), 1 << 20, 0).decode().split()
        except OSError:
            return None


class TriedWords(Words):
    """Its own way of loading costs each of its saves a trial wake."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class PythonSubject(Subject):
    _classes = itertools.cycle((TriedWords, Words))

    @classmethod
    def create(cls, client: Client, name: str, prologue: str = "") -> Self:
        return cls(client.spawn(next(cls._classes), name=name), History(name))

    def try_visit(self, durable: bool = False) -> bool:
        word = f"w{next(_numbers)}"
        self.history.sent(word)
        if not (reply := self.call(lambda: self.actor.call(durable=durable).add(word))):
            return False
        ram, file = reply
        self.history.seen(word, ram, file, self.actor._link.rollbacks)  # A call has no header with the count.
        if durable:
            self.history.saved()
        return True


SUBJECTS = {"gvisor": Subject, "python": PythonSubject}
