"""The workload of `ax demo`: many counters in little memory, with every reply checked."""

from __future__ import annotations

import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.resources import files
from random import Random

import grpc

from ax_api.demo.checker import ReplyChecker, visits
from substrate.client.blocking import Client
from substrate.errors import Error
from substrate.proto import control_pb2 as pb
from substrate.proto.control_pb2_grpc import ControlStub

COUNTER = ["python3", "-c", files(__package__).joinpath("counter.py").read_text()]
COUNTER_PORT = 8080
CALLERS = 2
REFRESH_SECONDS = 0.2


@dataclass
class Outcome:
    planned: int
    checker: ReplyChecker = field(default_factory=ReplyChecker)
    # Seconds, by tier.
    requests: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    wakes: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    done: int = 0
    held_bytes: int = 0


def run_job(
    client: Client, actors: int, rounds: int, show: Callable[[Outcome, list[pb.Worker]], None]
) -> Outcome:
    client.create_template("counter", command=COUNTER, port=COUNTER_PORT, golden=True)
    handles = [client.create(f"counter-{number}", template="counter") for number in range(actors)]
    locks = [threading.Lock() for _ in handles]
    order = visits(actors, rounds, Random())
    outcome, recording = Outcome(len(order)), threading.Lock()

    def visit(number: int) -> None:
        handle, word = handles[number], secrets.token_hex(4)
        with locks[number]:
            began = time.perf_counter()
            try:
                reply = handle.request("POST", "/", content=word.encode())
                outcome.requests[reply.headers["ate-tier"]].append(time.perf_counter() - began)
                content = reply.content
            except Error as error:
                content = str(error).encode()
            with recording:
                outcome.checker.check(handle.name, word, content)
                outcome.done += 1

    with client.endpoint.channel() as channel:
        watch = pb.ListRequest(atespace=client.atespace)
        events = ControlStub(channel).WatchActors(watch, metadata=client.endpoint.metadata)
        next(events)

        def time_wakes() -> None:
            with suppress(grpc.RpcError):  # Closing the channel ends the watch.
                for event in events:
                    if event.kind == "woke":
                        outcome.wakes[event.tier].append(event.seconds)

        threading.Thread(target=time_wakes, daemon=True).start()
        callers = ThreadPoolExecutor(CALLERS)
        try:
            calls = [callers.submit(visit, number) for number in order]
            while wait(calls, REFRESH_SECONDS).not_done:
                show(outcome, client.workers())
        finally:
            callers.shutdown(cancel_futures=True)
        for call in calls:
            call.result()
        show(outcome, client.workers())
    for handle in handles:
        handle.suspend()
        outcome.held_bytes += handle.info().held_bytes
    return outcome
