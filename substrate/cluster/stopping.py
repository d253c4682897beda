"""Asks a server to stop, and sees that it has. Loads none of the server's own code."""

from __future__ import annotations

import json
import shutil
import signal
import socket
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
import psutil
from google.protobuf import json_format

from substrate import errors
from substrate.client.endpoint import Endpoint
from substrate.cluster.home import Home
from substrate.proto import control_pb2 as pb
from substrate.proto import control_pb2_grpc
from substrate.provision import Report
from substrate.system.child_process import signal_all, wait_for_end
from substrate.system.socket_paths import short_folder

SILENCE_SECONDS, FORCED_SILENCE_SECONDS = 60, 20  # A server that works reports twice a second.
EXIT_SECONDS, FORCED_EXIT_SECONDS = 90, 15
PROGRESS_SECONDS = 2
POLL_SECONDS = 0.05


class Throttle:
    """Passes on a line of progress when it has changed: at once for a new step, else every few seconds."""

    def __init__(self, report: Report) -> None:
        self._report, self._last, self._shown_at = report, "", 0.0

    def __call__(self, line: str) -> None:
        is_new_step = line.split()[:1] != self._last.split()[:1]
        is_due = is_new_step or time.monotonic() > self._shown_at + PROGRESS_SECONDS
        if line and line != self._last and is_due:
            self._report(line)
            self._last, self._shown_at = line, time.monotonic()


def describe(report: pb.ShutdownReport) -> Iterator[str]:
    yield from (f"Cut: {line}" for line in report.cut_calls)
    yield from (f"Lost unsaved work: {line}" for line in report.lost)


def read_answer(lines: Iterable[bytes], key: str, progress: Report) -> Any:
    """Pass on a server's progress, and return its answer or raise its error. None if it gave neither."""
    for message in map(json.loads, lines):
        if key in message:
            return message[key]
        if "error" in message:
            raise errors.by_name(message["kind"])(message["error"])
        progress(message["progress"])
    return None


def socket_path(home: Path, *, embedded: bool) -> Path:
    """The shutdown socket. Its name tells whether the workers end with a server that cannot answer."""
    return short_folder(home / "shutdown") / ("embedded" if embedded else "joined")


def stop_through_api(endpoint: Endpoint, request: pb.ShutdownRequest, report: Report) -> pb.ShutdownReport:
    """Ask the leader to stop, and wait until it has agreed."""
    progress = Throttle(report)
    with endpoint.channel() as channel:
        control = control_pb2_grpc.ControlStub(channel)
        try:
            cluster = control.GetCluster(pb.Empty(), metadata=endpoint.metadata, timeout=SILENCE_SECONDS)
            call = control.Shutdown.future(request, metadata=endpoint.metadata)
            while True:
                with suppress(grpc.FutureTimeoutError):
                    outcome: pb.ShutdownReport = call.result(timeout=1)
                    outcome.embedded = cluster.embedded
                    return outcome
                try:
                    now = control.GetCluster(pb.Empty(), metadata=endpoint.metadata, timeout=SILENCE_SECONDS)
                    progress(now.shutdown_progress)
                except grpc.RpcError as error:
                    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                        raise errors.Timeout(
                            f"the server at {endpoint.server} stopped answering, and may still be running: "
                            "run `ax down --force` on its machine"
                        ) from None
        except grpc.RpcError as error:
            raise endpoint.translate(error) from None


def stop_local(home: Home, request: pb.ShutdownRequest, report: Report) -> pb.ShutdownReport:
    """Stop the server in `home`, and wait for all that it started to end. Raises if it stays up."""
    embedded = not socket_path(home.path, embedded=False).exists()
    path = socket_path(home.path, embedded=embedded)
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(str(path))
        except (FileNotFoundError, ConnectionRefusedError):  # It has another /tmp, or its socket was removed.
            outcome = pb.ShutdownReport(embedded=embedded)
            if home.is_claimed():
                outcome = stop_through_api(Endpoint.of_home(home.path), request, report)
            _wait_until_free(home)
            return outcome
        pid = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        tree = _process_tree(pid)
        if request.force:  # One that was stopped, by Ctrl-Z for one, can still save its actors.
            signal_all(tree, signal.SIGCONT)
        connection.settimeout(FORCED_SILENCE_SECONDS if request.force else SILENCE_SECONDS)
        try:
            outcome = _ask(connection, request, Throttle(report), embedded=embedded)
        except TimeoutError:
            if not (request.force and tree):
                raise errors.Timeout(
                    f"the server in {home.path} does not answer, and is still running: "
                    "`ax down --force` ends it"
                ) from None
            outcome = _unknown_outcome("did not answer, and was killed", embedded=embedded)
            signal_all(tree := [*tree, *_process_tree(pid)], signal.SIGKILL)
    if not tree:
        _wait_until_free(home)
        return outcome
    _wait_then_kill(tree, FORCED_EXIT_SECONDS if request.force else EXIT_SECONDS)
    if home.server_file.exists():  # It was killed, or the next server has already started.
        with suppress(errors.SetupError), home.claimed():
            shutil.rmtree(path.parent, ignore_errors=True)
    return outcome


def _ask(
    connection: socket.socket, request: pb.ShutdownRequest, progress: Report, *, embedded: bool
) -> pb.ShutdownReport:
    heard = False
    with suppress(ConnectionError), connection.makefile("rb") as lines:
        if heard := bool(lines.readline()):
            connection.sendall(json_format.MessageToJson(request, indent=None).encode() + b"\n")
        if (report := read_answer(lines, "report", progress)) is not None:
            return json_format.ParseDict(report, pb.ShutdownReport(), ignore_unknown_fields=True)
    if not heard:  # It was on its way out already.
        return pb.ShutdownReport(embedded=embedded)
    return _unknown_outcome("ended before it could report", embedded=embedded)


def _unknown_outcome(what: str, *, embedded: bool) -> pb.ShutdownReport:
    return pb.ShutdownReport(
        embedded=embedded,
        cut_calls=[f"any model call that was in flight: the server {what}"],
        lost=[f"any actor that was still running: the server {what}"] * embedded,
    )


def _wait_then_kill(tree: list[psutil.Process], seconds: float) -> None:
    """Give the server this long to end, and then kill whatever is left."""
    server = tree[0]
    tree = tree + (_process_tree(server.pid) if server.is_running() else [])
    wait_for_end([server], seconds)
    signal_all(tree, signal.SIGKILL)
    if left := wait_for_end(tree, EXIT_SECONDS):
        raise errors.Timeout(f"the server has stopped, but its process {left[0].pid} cannot be killed")


def _process_tree(pid: int) -> list[psutil.Process]:
    """The process, and then all below it. The id is 0 for one in a PID namespace that we cannot see."""
    with suppress(psutil.NoSuchProcess):
        if pid:
            server = psutil.Process(pid)
            return [server, *server.children(recursive=True)]
    return []


def _wait_until_free(home: Home) -> None:
    """Wait for the home's lock, which a server keeps until all that it started has ended."""
    deadline = time.monotonic() + EXIT_SECONDS
    while home.is_claimed():
        if time.monotonic() > deadline:
            raise errors.Timeout(f"the server in {home.path} has not stopped after {EXIT_SECONDS} s")
        time.sleep(POLL_SECONDS)
