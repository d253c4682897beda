"""More unsaved work than the machine can store in an interval, then a killed worker, `ax down` and `ax up`.

Load must slow the cluster down and nothing more: only the killed worker's actors may lose work, once each.
The oldest unsaved work must stay about one interval old.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random

import substrate
from bench.chaos.history import Violation
from bench.chaos.rig import AX_UP, await_up
from bench.chaos.subject import Subject, retry
from bench.harness import percentile, timed
from bench.seaweed import S3Server, free_ports
from bench.usage import sampled
from substrate.client.blocking import Client
from substrate.client.endpoint import Endpoint
from substrate.system.child_process import ChildProcess

WORKERS, CALLERS = 2, 8
RECOVERY_SECONDS = 1800


@dataclass(frozen=True)
class Scale:
    actors: int = 400
    traffic_seconds: float = 300
    checkpoint_every: float = 60
    most_unsaved_seconds: float = 76  # A tenth over the interval, and one slow save.


class Overload:
    def __init__(self, s3: S3Server, folder: Path, scale: Scale, say: Callable[[str], None]) -> None:
        self._folder, self._scale, self._say = folder, scale, say
        listeners = zip(("AX_LISTEN", "AX_ROUTER_LISTEN", "AX_METRICS_LISTEN"), free_ports(3), strict=True)
        self._environment = {
            **os.environ,
            **s3.environ,
            **{name: f"127.0.0.1:{port}" for name, port in listeners},
            "AX_HOME": str(folder / "home"),
            "AX_STORE": s3.url(),
            "AX_WORKERS": str(WORKERS),
            **dict.fromkeys(("AX_SLOTS", "AX_MAX_RESIDENTS"), str(-(-scale.actors // WORKERS))),
            "AX_CHECKPOINT_EVERY": f"{scale.checkpoint_every}s",
        }
        self._subjects: list[Subject] = []
        self._figures: dict[str, float] = {}

    def run(self) -> dict[str, float]:
        """Raises Violation. Returns what it measured."""
        with ExitStack() as cleanup:
            self._up(cleanup)
            endpoint = Endpoint.of_home(self._folder / "home")
            client = cleanup.enter_context(substrate.connect(endpoint.server, token=endpoint.token))
            pids = _pids(client)
            self._subjects = [Subject.create(client, f"a{number}") for number in range(self._scale.actors)]
            self._time("start_seconds", self._visit_all)
            with self._traffic("traffic"), self._watching_saves(client):
                time.sleep(self._scale.traffic_seconds)
            self._require(client, pids, rolled_back=set())

            victim = max(client.workers(), key=lambda worker: len(worker.residents))
            on_victim = {resident.name for resident in victim.residents}
            os.kill(victim.pid, signal.SIGKILL)
            retry(lambda: _pids(client).get(victim.name) not in (None, victim.pid), "the worker is replaced")
            pids[victim.name] = _pids(client)[victim.name]
            with self._traffic("recovery"):
                self._time("recovery_seconds", lambda: _await_resumed(client, on_victim))
            self._visit_all()
            self._require(client, pids, rolled_back=on_victim)

            self._time("down_seconds", self._down)
            for subject in self._subjects:
                subject.history.saved()
            self._up(cleanup)
            pids = retry(lambda: _pids(client), "the cluster answers")
            self._time("wake_all_seconds", self._visit_all)
            self._require(client, pids, rolled_back=on_victim)
        return self._figures | {"rolled_back": len(on_victim)}

    def _up(self, cleanup: ExitStack) -> None:
        log = self._folder / f"output-{len(self._figures)}.log"
        server = ChildProcess(list(AX_UP), log=log, cwd=self._folder, env=self._environment)
        cleanup.callback(server.stop, grace=0)
        await_up(server)

    def _down(self) -> None:
        command = [sys.executable, "-P", "-m", "ax_api", "down"]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        if done.returncode:
            raise Violation(f"`ax down` failed: {done.stderr[-2000:]}")

    def _time(self, figure: str, work: Callable[[], object]) -> None:
        self._record(figure, timed(work))

    def _record(self, figure: str, value: float) -> None:
        self._figures[figure] = round(value, 3)
        self._say(f"{figure}: {value:.3f}")

    def _visit_all(self) -> None:
        with ThreadPoolExecutor(CALLERS) as callers:
            list(callers.map(Subject.visit, self._subjects))

    @contextmanager
    def _traffic(self, phase: str) -> Iterator[None]:
        """Each caller visits its own share of the actors at random, with no pause."""
        over = threading.Event()

        def call(lane: int) -> list[float]:
            random, own = Random(lane), self._subjects[lane::CALLERS]
            seconds: list[float] = []
            while not (seconds and over.is_set()):
                seconds.append(timed(random.choice(own).visit))
            return seconds

        with ThreadPoolExecutor(CALLERS) as callers:
            began, lanes = time.monotonic(), callers.map(call, range(CALLERS))
            try:
                yield
            finally:
                over.set()
            seconds = [each for lane in lanes for each in lane]
        self._record(f"{phase}_requests_a_second", len(seconds) / (time.monotonic() - began))
        self._record(f"{phase}_median_seconds", percentile(seconds, 0.5))
        self._record(f"{phase}_slowest_seconds", max(seconds))

    @contextmanager
    def _watching_saves(self, client: Client) -> Iterator[None]:
        began, before = time.monotonic(), _saves(client)
        with sampled(lambda: max(worker.oldest_unsaved for worker in client.workers()), 1) as ages:
            yield
            retry(lambda: _saves(client) > before, "a periodic save is made")
        self._record("oldest_unsaved_seconds", max(ages))
        if max(ages) > (limit := self._scale.most_unsaved_seconds):
            raise Violation(f"work was unsaved for {max(ages):.0f} s, which is over {limit:.0f} s")
        saves = _saves(client) - before
        self._record("seconds_between_saves", (time.monotonic() - began) * self._scale.actors / saves)

    def _require(self, client: Client, pids: Mapping[str, int], rolled_back: set[str]) -> None:
        if (now := _pids(client)) != pids:
            raise Violation(f"a worker lost its lease: they were {pids}, and are {now}")
        for name, info in _infos(client).items():
            if info.rollbacks != (name in rolled_back):
                raise Violation(f"{name} was rolled back {info.rollbacks} times: {info.last_error}")


def _pids(client: Client) -> dict[str, int]:
    return {worker.name: worker.pid for worker in client.workers()}


def _infos(client: Client) -> dict[str, substrate.ActorInfo]:
    return {actor.name: actor.info() for actor in client.actors()}


def _saves(client: Client) -> int:
    return sum(info.generation for info in _infos(client).values())


def _await_resumed(client: Client, names: set[str]) -> None:
    deadline, waiting = time.monotonic() + RECOVERY_SECONDS, set(names)
    while waiting:
        if time.monotonic() > deadline:
            raise Violation(f"{len(waiting)} actors were not resumed within {RECOVERY_SECONDS} s")
        time.sleep(0.5)
        residents = (resident for worker in client.workers() for resident in worker.residents)
        waiting -= {resident.name for resident in residents if resident.state == "Running"}
