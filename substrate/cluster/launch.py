"""Starts a server as another process, and stops one. Loads none of the server's own code."""

from __future__ import annotations

import json
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from substrate import errors
from substrate.cluster.home import Home
from substrate.cluster.remembered import with_remembered
from substrate.cluster.stopping import describe, read_answer, stop_local
from substrate.model.settings import Settings
from substrate.model.units import parse_duration, parse_size
from substrate.proto.control_pb2 import ShutdownReport, ShutdownRequest
from substrate.provision.cache import cache_dir, remove_tree

log = logging.getLogger(__name__)

ANY_PORTS = dict.fromkeys(("listen", "router_listen", "metrics_listen"), "127.0.0.1:0")
STALE_SECONDS = 90


def _absolute(path: str | Path) -> str:
    return str(path) if not path or "://" in str(path) else str(Path(path).expanduser().absolute())


_PARSERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("home", "store", "tls_cert", "tls_key", "key_file", "secrets_dir"), _absolute),
    **dict.fromkeys(("memory", "cache_size", "disk_limit"), parse_size),
    **dict.fromkeys(
        ("idle_timeout", "checkpoint_every", "trace_retention", "idle_node_timeout"), parse_duration
    ),
}


@dataclass(frozen=True)
class Launched:
    process: subprocess.Popen[bytes]
    addresses: dict[str, str]  # api, router and metrics


def make_settings(**given: Any) -> Settings:
    """Build checked settings. Sizes and durations may have units, and the home supplies what it remembers."""
    if unknown := given.keys() - {field.name for field in fields(Settings)}:
        raise errors.InvalidArgument(f"a cluster has no setting {min(unknown)!r}")
    values = {name: value for name, value in given.items() if value is not None}
    values |= {name: parse(values[name]) for name, parse in _PARSERS.items() if name in values}
    settings = with_remembered(Settings(**values))
    settings.validate()
    if settings.secrets_dir and not Path(settings.secrets_dir).is_dir():
        raise errors.InvalidArgument(f"--secrets-dir {settings.secrets_dir} is not a folder")
    return settings


def launch(settings: Settings, report: Callable[[str], None] = lambda _: None, *, detached: bool) -> Launched:
    """Start a server and wait until it serves. Unless it is `detached`, it dies with this process."""
    home = Home(Path(settings.home))
    home.create()
    crashes = home.log_file.with_name("server-output.log")
    with crashes.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "substrate.cluster"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            start_new_session=True,
        )
    assert process.stdin and process.stdout
    try:
        process.stdin.write(json.dumps({"settings": asdict(settings), "detached": detached}).encode() + b"\n")
        process.stdin.flush()
        if addresses := read_answer(process.stdout, "ready", report):
            return Launched(process, addresses)
        last_line = crashes.read_text(errors="replace").strip().rpartition("\n")[2]
        raise errors.SetupError(f"the server ended while it was starting: {last_line} (see {crashes})")
    except BaseException:
        process.terminate()
        process.wait()
        process.stdin.close()
        raise
    finally:
        process.stdout.close()


@contextmanager
def throwaway_home() -> Iterator[Path]:
    """Make a home in the user's cache, since /tmp is often in RAM, and remove abandoned ones."""
    parent = cache_dir() / "throwaway"
    parent.mkdir(parents=True, exist_ok=True)
    for home in parent.iterdir():
        with suppress(OSError):
            if time.time() - home.stat().st_mtime > STALE_SECONDS and not Home(home).is_claimed():
                remove_tree(home)
    made = Path(tempfile.mkdtemp(dir=parent))
    try:
        yield made
    finally:
        remove_tree(made)


class ThrowawayCluster:
    """A private cluster on free ports. Unless it is given a `home`, all its state goes when it stops."""

    def __init__(self, report: Callable[[str], None] = lambda _: None, **settings: Any) -> None:
        self._given, self._report = settings, report
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            home = (kept := self._given.get("home")) or cleanup.enter_context(throwaway_home())
            settings = make_settings(**ANY_PORTS | self._given | {"home": home})
            self.home = Path(settings.home)
            launched = launch(settings, self._report, detached=False)
            self.process, self.addresses = launched.process, launched.addresses
            cleanup.callback(self._stop, keep=bool(kept))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _stop(self, *, keep: bool) -> None:
        """Stop the server, even if an actor cannot be saved: it cannot outlive this process."""
        with self.process:  # Leaving closes its input, which ends it, and waits for it.
            if self.process.poll() is not None:
                return
            outcome = self._ask_to_stop(force=not keep)
        if keep and outcome.lost:
            raise errors.SuspendFailed("the cluster is down. " + ". ".join(describe(outcome)))
        for line in describe(outcome) if keep else ():
            log.warning("%s", line)

    def _ask_to_stop(self, *, force: bool) -> ShutdownReport:
        if not force:
            with suppress(errors.Error):
                return stop_local(Home(self.home), ShutdownRequest(), self._report)
        return stop_local(Home(self.home), ShutdownRequest(force=True), self._report)
