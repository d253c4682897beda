"""Make this process a Ray driver: of a private Ray that it starts, or of a cluster that it is given."""

import contextlib
import logging
import os
import secrets
import select
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from substrate.cluster.home import lock_folder
from substrate.errors import Error, InvalidArgument, SetupError
from substrate.provision import cache_dir
from substrate.system.socket_paths import short_folder

START_SECONDS = 120
STOP_SECONDS = 30
CONNECT_SECONDS = 5

DRIVER_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the working directory and rebuild the environment for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It aborts the process 3 s after a SIGTERM.
    "PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", "pdb.set_trace"),  # Or Ray sets its own.
}
PRIVATE_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this is what binds Ray to loopback.
    "RAY_AUTH_MODE": "token",
    # Sandboxes inherit both from their worker.
    "RAY_worker_niceness": "0",
    "RAY_worker_oom_score_adjustment": "0",
    # We pack by memory ourselves. Ray would kill a whole worker for what one sandbox uses.
    "RAY_memory_monitor_refresh_ms": "0",
    # Otherwise one idle worker starts for each core.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Nothing would read these.
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_ray_event": "0",
    "RAY_enable_core_worker_ray_event_to_aggregator": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_ROTATION_MAX_BYTES": str(16 << 20),
    "RAY_ROTATION_BACKUP_COUNT": "2",
}


class RayRuntime:
    """With no `address`, a Ray on loopback that keeps its token and logs in `directory` and ends when we do.

    Otherwise `address` is `HOST:PORT` or `auto`, and this machine must be a node of that cluster.
    """

    def __init__(self, directory: Path, address: str | None = None) -> None:
        self._directory = directory.resolve()
        self._address = address
        self._cleanup = contextlib.ExitStack()

    def start(self) -> None:
        """Return once this process can create Ray actors. A failure leaves nothing running."""
        with contextlib.ExitStack() as cleanup:
            try:
                if self._address:
                    _require_reachable(self._address)
                    cleanup.enter_context(_environment(os.environ | DRIVER_SETTINGS))
                    cleanup.enter_context(_driver(self._address))
                else:
                    self._start_private(cleanup)
            except Error:
                raise
            except Exception as error:  # Ray raises many types, and plain Exception too.
                goal = f"join the Ray cluster at {self._address}" if self._address else "start Ray"
                raise SetupError(f"cannot {goal}: {error}") from error
            self._cleanup = cleanup.pop_all()

    def stop(self) -> None:
        """Disconnect. A private Ray ends, with every process that its workers started."""
        self._cleanup.close()

    def _start_private(self, cleanup: contextlib.ExitStack) -> None:
        cleanup.callback(lock_folder(self._directory, "Ray").release)
        token = self._directory / "token"
        token.touch(0o600)
        token.write_text(secrets.token_hex(32))
        # The user's own RAY_ variables describe some other cluster.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        settings = inherited | DRIVER_SETTINGS | PRIVATE_SETTINGS | {"RAY_AUTH_TOKEN_PATH": str(token)}
        cleanup.enter_context(_environment(settings))
        head = cleanup.enter_context(_head(self._directory))
        import ray  # noqa: F401  # It is slow, so let it overlap with the head's start.

        cleanup.enter_context(_driver(self._await_address(head)))

    def _await_address(self, head: subprocess.Popen[bytes]) -> str:
        assert head.stdout
        output = select.poll()
        output.register(head.stdout, select.POLLIN)
        if output.poll(START_SECONDS * 1000) and (address := head.stdout.readline().strip()):
            return address.decode()
        log = (self._directory / "head.log").read_text(errors="replace").strip()
        reason = log.splitlines()[-1] if log else f"no answer in {START_SECONDS} s"
        raise SetupError(f"cannot start Ray: {reason}. Its logs are in {self._directory}.")


@contextlib.contextmanager
def _head(directory: Path) -> Iterator[subprocess.Popen[bytes]]:
    sessions = directory / "sessions"
    for old in sorted(sessions.glob("session_2*"))[:-1]:
        shutil.rmtree(old, ignore_errors=True)
    # The dashboard never starts. Should it ever, this file in HOME keeps it from probing cloud metadata.
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    # One level down, because Ray opens the folder of its sockets to everyone.
    sockets = short_folder(directory) / "ray"
    shutil.rmtree(sockets, ignore_errors=True)
    with (directory / "head.log").open("wb") as log:
        head = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("ray_head.py"), sessions, sockets, Path.home()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=directory,
            env=os.environ
            | {"HOME": str(directory), "AX_CACHE": str(cache_dir()), "GRPC_ENABLE_FORK_SUPPORT": "0"},
            start_new_session=True,
        )
    try:
        yield head
    finally:
        head.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            head.communicate(timeout=STOP_SECONDS)
        if head.returncode != 0:  # It was killed or is stuck, so it did not finish its sweep.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(head.pid, signal.SIGKILL)
        shutil.rmtree(sockets.parent, ignore_errors=True)


@contextlib.contextmanager
def _driver(address: str) -> Iterator[None]:
    import ray
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]
    from ray.job_config import JobConfig

    class JobWithoutDriverPath(JobConfig):
        def _serialize(self) -> str:
            # Ray adds our working directory, where the user's `scheduler.py` would shadow ours.
            self._py_driver_sys_path.clear()
            return super()._serialize()

    # Ray reads these once, and may have been imported before we set them.
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
    ray_constants.ENABLE_RAY_CLUSTER = os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0"
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        # Only on the main thread does Ray replace the SIGTERM handler.
        with ThreadPoolExecutor(1) as thread:
            job = JobWithoutDriverPath()
            thread.submit(
                ray.init, address, job_config=job, log_to_driver=False, logging_level=logging.ERROR
            ).result()
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    def replace(values: Mapping[str, str]) -> None:
        for name in os.environ.keys() - values.keys():
            del os.environ[name]
        os.environ.update(values)

    before = dict(os.environ)
    replace(variables)
    try:
        yield
    finally:
        replace(before)


def _require_reachable(address: str) -> None:
    """Fail quickly on a wrong address, which Ray itself would retry for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InvalidArgument(f"a Ray address is HOST:PORT of the cluster's head, or auto, not {address!r}")
    try:
        socket.create_connection((host, port), CONNECT_SECONDS).close()
    except OSError as error:
        raise SetupError(
            f"cannot reach Ray at {address}: {error}. Check the address with `ray status`."
        ) from None
