"""The server's handle on its Ray driver, and so on the workers."""

from __future__ import annotations

import asyncio
import logging
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from substrate.worker.config import WorkerConfig

log = logging.getLogger(__name__)

RESTART_SECONDS = 1
STOP_SECONDS = 40


class Report(msgspec.Struct):
    name: str
    ended: str  # The id of a worker that is known to have ended.
    reason: str


class Workers:
    """Ray starts at once, since that is slow. Workers follow when `run` has their configuration."""

    def __init__(self, home: Path, ray_address: str) -> None:
        self.on_ended: Callable[[str], None] = lambda _: None
        self.failure = ""  # Why Ray or a worker last gave up.
        self._home, self._ray_address = home, ray_address
        self._driver = self._start_driver()

    async def run(self, config: WorkerConfig) -> None:
        while True:
            assert self._driver.stdin and self._driver.stdout
            with suppress(BrokenPipeError):
                self._driver.stdin.write(msgspec.json.encode(config) + b"\n")
            while line := await asyncio.to_thread(self._driver.stdout.readline):
                report = msgspec.json.decode(line, type=Report)
                log.warning(
                    "%s ended: %s",
                    report.name,
                    report.reason or "no reason given",
                    extra={"worker": report.name},
                )
                self.failure = report.reason and f"{report.name}: {report.reason}"
                if report.ended:
                    self.on_ended(report.ended)
            self.failure = (
                self.failure or f"the Ray driver ended; see {self._home / 'logs' / 'ray-driver.log'}"
            )
            await asyncio.to_thread(self.stop)
            await asyncio.sleep(RESTART_SECONDS)
            self._driver = self._start_driver()

    def stop(self) -> None:
        """A private Ray ends, with its workers. Those on a joined cluster go on."""
        assert self._driver.stdin
        self._driver.stdin.close()
        try:
            self._driver.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._driver.kill()
            self._driver.wait()

    def _start_driver(self) -> subprocess.Popen[bytes]:
        with (self._home / "logs" / "ray-driver.log").open("ab") as errors:
            return subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "substrate.cluster.ray_driver",
                    self._home / "ray",
                    self._ray_address,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                cwd="/",
                start_new_session=True,  # A terminal's Ctrl-C is for the server, which must suspend first.
            )
