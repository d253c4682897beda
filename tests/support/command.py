"""Runs `ax` in one atespace of the test cluster: to its end, in the background, or on a terminal."""

import json
import os
import re
import select
import subprocess
import sys
import termios
import time
from contextlib import contextmanager, suppress

from ax_api.cli.resources.kinds import TASK
from ax_api.cli.resources.labels import Selector
from ax_api.cli.session import Session
from substrate import NotFound

PROGRAM = [sys.executable, "-P", "-m", "ax_api"]


def task(name, *command, labels=None, **spec):
    metadata = {"name": name, "labels": labels}
    return json.dumps({"kind": "Task", "metadata": metadata, "spec": {"command": command, **spec}}) + "\n"


class Command:
    def __init__(self, cluster, atespace):
        self.cluster, self.atespace = cluster, atespace
        self._program = [*PROGRAM, "-a", atespace]

    def __enter__(self):
        self.session = Session()
        self.session.endpoint = self.cluster.endpoint
        return self

    def __exit__(self, *_):
        """Tasks that were left would keep taking room on the workers."""
        for left in TASK.select(self.session, self.atespace, Selector()):
            with suppress(NotFound), self.session.calls():
                TASK.delete(self.session, self.atespace, left.metadata.name)

    def run(self, *args, input=b"", cwd=None):
        """The finished process, with bytes for output."""
        data = input.encode() if isinstance(input, str) else input
        command = [*self._program, *map(str, args)]
        return subprocess.run(
            command, input=data, cwd=cwd, env=self.cluster.environ, capture_output=True, timeout=120
        )

    def __call__(self, *args, **options):
        """What a command that must succeed printed."""
        done = self.run(*args, **options)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    def fails(self, *args, **options):
        done = self.run(*args, **options)
        assert done.returncode == 1 and b"Traceback" not in done.stderr, done
        return done.stderr.decode()

    def json(self, *args):
        return json.loads(self(*args, "-o", "json"))

    @contextmanager
    def background(self, *args):
        pipe = subprocess.PIPE
        command = [*self._program, *args]
        with subprocess.Popen(
            command, env=self.cluster.environ, stdin=pipe, stdout=pipe, stderr=pipe
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextmanager
    def terminal(self, *args):
        ours, theirs = os.openpty()
        termios.tcsetwinsize(ours, (30, 100))
        environ = self.cluster.environ | {"TERM": "xterm"}
        command = ["setsid", "--ctty", *self._program, *args]
        with subprocess.Popen(command, env=environ, stdin=theirs, stdout=theirs, stderr=theirs) as process:
            try:
                yield Terminal(ours, process)
            finally:
                process.kill()
                os.close(ours)
                os.close(theirs)


class Terminal:
    def __init__(self, descriptor, process):
        self.descriptor, self.process = descriptor, process
        self._unread = b""

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def expect(self, pattern):
        """What was shown up to and including the pattern."""
        deadline = time.monotonic() + 60
        while not (match := re.search(pattern.encode(), self._unread)):
            assert time.monotonic() < deadline, f"no {pattern!r} in {self._unread[-2000:]!r}"
            if select.select([self.descriptor], [], [], 0.2)[0]:
                self._unread += os.read(self.descriptor, 65536)
        shown, self._unread = self._unread[: match.end()], self._unread[match.end() :]
        return shown.decode()
