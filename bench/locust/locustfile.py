"""`locust -f bench/locust/locustfile.py`, from the repository's root. See docs/guides/load-tests.md."""

from __future__ import annotations

import os

os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # `--processes` forks before any channel is open.

import argparse
import json
import logging
import random
import secrets
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import grpc
from locust import User, events, runners, task
from locust.exception import RescheduleTask

from bench.locust.programs import SHELL_VISIT, Expected, Tally, WrongState, heap_command
from bench.locust.target import TIMEOUT, Target
from substrate import Error, NoCapacity
from substrate.client.blocking import Actor
from substrate.client.endpoint import translate

PAUSE_AFTER_FAILURE = 0.5
HEADROOM_MIB = 256
HEARTBEATS_MISSED = 60  # A process may share its cores with the cluster that it loads.

logging.getLogger("httpx").setLevel(logging.WARNING)  # It would log every request.

_targets: list[Target] = []  # This process's, while a test runs.


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


@events.init_command_line_parser.add_listener
def add_options(parser: Any) -> None:
    add = parser.add_argument
    add("--atespace", default="locust", help="Where the actors are made")
    add("--period", type=float, default=0.0, help="Seconds from one round of a user to its next, at least")
    add("--jitter", type=float, default=0.0, help="Seconds by which each period varies, either way")
    add("--actors-per-user", type=_positive, default=8, help="For WakeByRequest")
    add("--suspend-after-reply", action="store_true", help="For WakeByRequest: do not wait for eviction")
    add("--heap-mib", type=_positive, default=256, help="For MemoryHeavy: its size")
    add("--churn-mib", type=_positive, default=16, help="For MemoryHeavy: rewritten in each round")
    add("--samples", default="", include_in_web_ui=False, help="A file to append each timing to, as JSON")
    # Whoever reaches either port can load the cluster with our token.
    parser.set_defaults(web_host="127.0.0.1", master_bind_host="127.0.0.1")
    # Users end their round, so that nothing is made after the clean-up.
    parser.set_defaults(stop_timeout=str(TIMEOUT))


@events.test_stop.add_listener
@events.quit.add_listener  # In case a signal cut the first try short.
def clean_up(**_: Any) -> None:
    while _targets:
        _targets[-1].delete_all()
        _targets.pop()


@events.init.add_listener
def stop_before_quitting(environment: Any, **_: Any) -> None:
    """A master that quits does not wait for its processes, and one that stops does."""
    if isinstance(runner := environment.runner, runners.MasterRunner):
        runners.HEARTBEAT_LIVENESS = HEARTBEATS_MISSED
        quit_at_once = runner.quit

        def stop_and_quit() -> None:
            runner.stop()
            quit_at_once()

        runner.quit = stop_and_quit  # type: ignore[method-assign]


@dataclass
class Row:
    tier: str
    seconds: float | None = None  # Set where the check takes long, and is not to be timed.


@dataclass
class Subject:
    actor: Actor
    expected: Expected


class ClusterUser(User):
    abstract = True
    sandbox_class = "gvisor"

    def on_start(self) -> None:
        self.options: Any = self.environment.parsed_options
        self._subjects: deque[Subject] = deque()
        self._began = time.monotonic()

    def wait_time(self) -> float:
        period: float = self.options.period + random.uniform(-self.options.jitter, self.options.jitter)
        return max(0.0, period - (time.monotonic() - self._began))

    @property
    def target(self) -> Target:
        if not _targets:
            _targets.append(Target(self.host, self.options.atespace))
        return _targets[0]

    def new_actor(self) -> Actor:
        return self.target.new_counter()

    @contextmanager
    def round(self, actors: int = 1) -> Iterator[Subject]:
        """Lends this user's actors in turn. One whose state is in doubt after a failure is replaced."""
        self._began = time.monotonic()
        if len(self._subjects) < actors:
            with self.timed("create", "new"):
                self._subjects.appendleft(Subject(self.new_actor(), Expected()))
        subject = self._subjects.popleft()
        try:
            yield subject
        except RescheduleTask as failure:
            if isinstance(failure.__cause__, NoCapacity):  # Refused, so nothing ran.
                self._subjects.append(subject)
            else:
                with suppress(Error):
                    subject.actor.delete()
            raise
        self._subjects.append(subject)

    @contextmanager
    def timed(self, operation: str, tier: str = "failed") -> Iterator[Row]:
        """Reports one row's sample. A failure ends the round."""
        row, failure, began = Row(tier), None, time.perf_counter()
        try:
            yield row
        except grpc.RpcError as error:
            failure = translate(error)
        except (Error, WrongState, RuntimeError, ValueError) as error:
            failure = error  # type: ignore[assignment]
        milliseconds = 1000 * (row.seconds or time.perf_counter() - began)
        tier = "refused" if isinstance(failure, NoCapacity) else row.tier
        name = f"{type(self).__name__}: {self.sandbox_class}, {tier}"
        events.request.fire(
            request_type=operation,
            name=name,
            response_time=milliseconds,
            response_length=0,
            exception=failure,
        )
        if self.options.samples:
            sample = {"time": time.time(), "user": type(self).__name__, "operation": operation, "tier": tier}
            sample |= {"milliseconds": milliseconds, "failure": repr(failure) if failure else ""}
            with open(self.options.samples, "a") as samples:
                samples.write(json.dumps(sample) + "\n")
        if failure:
            time.sleep(PAUSE_AFTER_FAILURE)
            raise RescheduleTask from failure

    def visit(self, subject: Subject) -> None:
        word = secrets.token_hex(1)
        with self.timed("request") as row:
            reply = subject.actor.request("POST", "/", content=word.encode())
            row.tier = reply.headers.get("ate-tier", row.tier)
            subject.expected.check(reply.json(), word)

    def suspend(self, subject: Subject) -> None:
        with self.timed("suspend", "running"):
            subject.actor.suspend()

    def resume(self, subject: Subject) -> None:
        with self.timed("resume") as row:
            row.tier = self.target.resume(subject.actor)


class SuspendResume(ClusterUser):
    """Resumes a small server over gRPC, checks its RAM and its file, and suspends it."""

    @task
    def cycle(self) -> None:
        with self.round() as subject:
            self.resume(subject)
            self.visit(subject)
            self.suspend(subject)


class WakeByRequest(ClusterUser):
    """Sends requests to its actors in turn. If they do not all fit, each evicts another."""

    @task
    def cycle(self) -> None:
        with self.round(self.options.actors_per_user) as subject:
            self.visit(subject)
            if self.options.suspend_after_reply:
                self.suspend(subject)


class MemoryHeavy(ClusterUser):
    """Wakes an actor with a random heap, checks every page, rewrites some, and suspends it."""

    def new_actor(self) -> Actor:
        heap, churn = self.options.heap_mib, self.options.churn_mib
        return self.target.client.create(
            command=heap_command(heap, churn),
            port=8080,
            memory=f"{heap + HEADROOM_MIB}Mi",
            labels=self.target.labels,
        )

    @task
    def cycle(self) -> None:
        with self.round() as subject:
            with self.timed("request") as row:
                began = time.perf_counter()
                reply = subject.actor.request("POST", "/ping", content=b"-")
                row.tier, row.seconds = reply.headers.get("ate-tier", row.tier), time.perf_counter() - began
                subject.actor.request("POST", "/moving", content=b"-")
                subject.expected.count += 1  # Now, since the next request may be refused.
                subject.expected.compare(subject.actor.request("POST", "/verify", content=b"-").json())
            self.suspend(subject)


class PythonActor(ClusterUser):
    """Resumes a Python object, calls it, and suspends it. This class keeps no RAM image."""

    sandbox_class = "python"

    def new_actor(self) -> Actor:
        return self.target.client.spawn(Tally, labels=self.target.labels)

    @task
    def cycle(self) -> None:
        with self.round() as subject:
            self.resume(subject)
            word = secrets.token_hex(1)
            with self.timed("call", "running"):
                subject.expected.check(subject.actor.call.visit(word), word)
            self.suspend(subject)


class TaskLifeCycle(ClusterUser):
    """Applies an AX Task, suspends and resumes it, checks a shell's RAM and file in it, and deletes it."""

    @task
    def cycle(self) -> None:
        self._began = time.monotonic()
        name, expected = f"locust-{secrets.token_hex(6)}", Expected()
        try:
            with self.timed("apply", "new"):
                self.target.start_task(name)
            self._check(name, expected)
            with self.timed("suspend", "running"):
                self.target.suspend_task(name)
            with self.timed("resume", "suspended"):  # The AX API does not tell the tier.
                self.target.resume_task(name)
            self._check(name, expected)
        except RescheduleTask:
            self._delete(name)
            raise
        self._delete(name)

    def _check(self, name: str, expected: Expected) -> None:
        word = secrets.token_hex(1)
        with self.timed("shell", "running"):
            done = self.target.client.get(name).shell().run(SHELL_VISIT.replace("WORD", word))
            expected.check(json.loads(done.stdout), word)

    def _delete(self, name: str) -> None:
        with self.timed("delete", "running"):
            self.target.delete_task(name)
