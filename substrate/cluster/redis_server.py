"""The embedded Redis: reachable only through a private Unix socket, and durable before it replies."""

import contextlib
import shutil
import time
from pathlib import Path
from urllib.parse import quote

import psutil
import redis

from substrate.cluster.home import lock_folder
from substrate.errors import SetupError
from substrate.provision import Report
from substrate.provision.programs import redis_server
from substrate.storage.free_space import disk_problem
from substrate.system.child_process import ChildProcess, wait_for_end
from substrate.system.socket_paths import MAX_SOCKET_PATH, short_folder

START_SECONDS = 120
STOP_SECONDS = 10


class RedisServer:
    """One Redis with its data in `directory`. It never outlives this process."""

    def __init__(self, directory: Path, report: Report | None = None) -> None:
        self._directory = directory.resolve()
        self._report = report
        self._cleanup = contextlib.ExitStack()
        self._process: ChildProcess | None = None

    @property
    def url(self) -> str:
        """The socket's URL, which is the same for every start on this directory."""
        return f"unix://{quote(bytes(self._socket()))}"

    @property
    def pid(self) -> int:
        assert self._process, "Redis is not started"
        return self._process.pid

    def start(self) -> None:
        """Return once Redis has loaded its data and answers."""
        self._cleanup.callback(lock_folder(self._directory, "Redis").release)
        try:
            self.launch()
        except BaseException:
            self.stop()
            raise

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.running()

    def launch(self) -> None:
        """Start the process, in place of any that has died. May raise SetupError or OSError."""
        if self._process:
            self._process.stop(grace=0)
            self._process = None
        if problem := disk_problem(self._directory):
            raise SetupError(problem)
        self._end_leftovers()
        command: list[str | Path] = [redis_server(self._report), *self._options()]
        self._process = ChildProcess(command, log=self._directory / "redis.log", cwd=self._directory)
        self._await_ready(self._process)

    def stop(self) -> None:
        if self._process:
            self._process.stop(STOP_SECONDS)
            self._process = None
            if (folder := self._socket().parent) != self._directory:
                shutil.rmtree(folder)
        self._cleanup.close()

    def _socket(self) -> Path:
        beside_data = self._directory / "redis.sock"
        if len(bytes(beside_data)) <= MAX_SOCKET_PATH:
            return beside_data
        return short_folder(self._directory) / "redis.sock"

    def _options(self) -> list[str]:
        settings = {
            "port": "0",
            "unixsocket": str(self._socket()),
            "unixsocketperm": "600",
            "appendonly": "yes",
            "appendfsync": "always",
            "save": "",
            "locale-collate": "C",  # Redis refuses to start if the user's locale is not installed.
        }
        return [word for name, value in settings.items() for word in (f"--{name}", value)]

    def _end_leftovers(self) -> None:
        """Kill any earlier Redis here: two servers on one append-only file would corrupt it.

        We hold the lock, so a Redis that works in our directory has lost its owner. Every write that it
        acknowledged is on disk, which makes it safe to kill.
        """
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                if process.name() == "redis-server" and process.cwd() == str(self._directory):
                    process.kill()
                    if wait_for_end([process], STOP_SECONDS):
                        raise SetupError(f"an earlier Redis (pid {process.pid}) in {self._directory} runs on")

    def _await_ready(self, process: ChildProcess) -> None:
        deadline = time.monotonic() + START_SECONDS
        with redis.Redis.from_url(self.url) as client:
            while process.running() and time.monotonic() < deadline:
                with contextlib.suppress(redis.ConnectionError, redis.TimeoutError):
                    client.ping()
                    return
                time.sleep(0.01)
        raise SetupError(f"Redis did not start in {self._directory}. Its log ends:\n{process.last_output()}")
