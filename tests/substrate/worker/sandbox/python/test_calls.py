import asyncio
import ctypes
import dataclasses
import enum
import math
import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import substrate
from substrate.client import call_streams
from tests.support.programs import eventually


@dataclasses.dataclass
class Point:
    x: int


class Colour(enum.Enum):
    RED = 1


class Refused(Exception):
    def __init__(self, who, why):
        super().__init__(f"{who}: {why}")
        self.why = why


class Ledger:
    def __init__(self, *entries, fail=False):
        if fail:
            raise Refused("ledger", "no")
        self.entries = list(entries)

    def add(self, entry, pause=0):
        self.entries.append(entry)
        time.sleep(pause)
        return len(self.entries)

    async def add_later(self, entry):
        await asyncio.sleep(0.01)
        return self.add(entry)

    def read(self):
        return self.entries

    def moved(self, point, colour):
        assert type(point) is Point and colour is Colour.RED
        return Point(point.x + 1), colour

    def refuse(self):
        raise Refused("ledger", "closed")

    def run(self, function):
        return function()


def spin():
    print("spinning")
    while True:
        pass


def spin_deaf():
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    spin()


def await_log(actor, text):
    eventually(lambda: text in actor.logs())


def test_methods_take_and_return_the_callers_own_types(client):
    ledger = client.spawn(Ledger, args=(1, 2))
    assert ledger.call.add(entry=3) == 3
    assert ledger.call.add_later(4) == 4
    ledger.suspend()
    method = Point.__eq__
    assert ledger.call.moved(Point(1), Colour.RED) == (Point(2), Colour.RED)
    assert Point.__eq__ is method
    assert pickle.loads(pickle.dumps(ledger)).call.read() == [1, 2, 3, 4]
    assert ledger.call["__sizeof__"]() > 0
    assert ledger.info().sandbox_class == "python"


def test_large_values_cross_and_larger_ones_are_refused(client):
    ledger = client.spawn(Ledger, args=(array := np.arange(1_000_000),))
    assert np.array_equal(ledger.call.read()[0], array)
    with pytest.raises(substrate.InvalidArgument, match="over the limit"):
        ledger.call.add(bytes(20 << 20))
    with pytest.raises(substrate.InvalidArgument, match="run ran, but its result is over the limit"):
        ledger.call.run(lambda: bytes(20 << 20))
    with pytest.raises(substrate.InvalidArgument, match="run ran, but its result cannot be pickled"):
        ledger.call.run(lambda: threading.Lock())


def test_a_request_over_the_limit_is_an_invalid_argument(client):
    class Heavy:
        table = os.urandom(20 << 20)

    box, text = client.create(), "x" * (20 << 20)
    for operation in (
        lambda: client.spawn(Heavy),
        lambda: client.spawn(Ledger, env={"A": text}),
        lambda: client.create(command=["echo", text]),
        lambda: box.exec(["echo", text]),
        lambda: box.start(["echo", text]),
        lambda: box.write_file(text, b""),
        lambda: box.read_file(text),
    ):
        with pytest.raises(substrate.InvalidArgument, match="over the limit"):
            operation()


def test_a_value_that_cannot_be_unpickled_is_not_taken_for_the_methods_error(client):
    ledger = client.spawn(Ledger)
    with pytest.raises(substrate.InvalidArgument, match=r"cannot unpickle the arguments \(TypeError"):
        ledger.call.add(Refused("ledger", "no"))
    with pytest.raises(substrate.InvalidArgument, match="ran, but its result cannot be unpickled here"):
        ledger.call.run(lambda: Refused("ledger", "no"))
    assert ledger.call.read() == []


def test_an_exception_keeps_its_type_and_traceback(client):
    ledger = client.spawn(Ledger)
    with pytest.raises(Refused, match=r"^ledger: closed$") as caught:
        ledger.call.refuse()
    assert caught.value.why == "closed"
    assert 'in refuse\n    raise Refused("ledger", "closed")' in str(caught.value.__cause__)
    with pytest.raises(AttributeError, match="missing"):
        ledger.call.missing()
    with pytest.raises(substrate.RemoteError, match="SystemExit: 3"):
        ledger.call.run(lambda: sys.exit(3))

    def raise_a_lock():
        raise ValueError(threading.Lock())

    with pytest.raises(substrate.RemoteError, match="ValueError: <unlocked"):
        ledger.call.run(raise_a_lock)
    assert ledger.call.add(1) == 1


def test_a_spawn_that_fails_leaves_no_actor(client):
    with pytest.raises(Refused, match="ledger: no"):
        client.spawn(Ledger, kwargs={"fail": True})

    class Unstorable:
        def __init__(self):
            self.lock = threading.Lock()

    with pytest.raises(substrate.SuspendFailed, match=r"self\.lock cannot be pickled"):
        client.spawn(Unstorable)
    with pytest.raises(substrate.InvalidArgument, match="takes a class"):
        client.spawn(Ledger())
    with pytest.raises(substrate.InvalidArgument, match=r"args=\(value,\)"):
        client.spawn(Ledger, args="abc")
    assert client.actors() == []


async def test_calls_run_once_and_in_order_across_evictions(cluster, client):
    endpoint = cluster.endpoint
    async with substrate.aio.connect(endpoint.server, token=endpoint.token, atespace=client.atespace) as aio:
        ledgers = [await aio.spawn(Ledger) for _ in range(8)]
        padding = bytes(300_000)  # More than a stream's window, so that a call takes several exchanges.

        async def disturb(ledger):
            for _ in range(5):
                await ledger.suspend()
                await ledger.checkpoint()

        calls = [each.call.add((n, padding[: n % 2 * 300_000])) for n in range(12) for each in ledgers]
        counts = await asyncio.gather(*calls, *map(disturb, ledgers))
        assert counts[: len(calls)] == [n + 1 for n in range(12) for _ in ledgers]
        for ledger in ledgers:
            assert [n for n, _ in await ledger.call.read()] == list(range(12))


def test_calls_on_a_stream_run_once_though_an_error_or_silence_ends_it(client, monkeypatch):
    monkeypatch.setattr(call_streams, "CLOSELY_SECONDS", math.inf)
    monkeypatch.setattr(call_streams, "USE_SECONDS", math.inf)
    ledger, deleted = client.spawn(Ledger), client.spawn(Ledger)
    deleted.delete()
    assert [ledger.call.add(n) for n in range(3)] == [1, 2, 3]
    with pytest.raises(substrate.NotFound):
        deleted.call.read()
    assert ledger.call.add(3) == 4

    idle = ledger._link.transport._call_streams._idle
    eventually(lambda: idle and all(stream.call.done() for stream in idle))
    monkeypatch.setattr(idle[-1].call, "done", lambda: False)  # As if its end were still on its way.
    assert ledger.call.add(4) == 5
    assert ledger.call.read() == [0, 1, 2, 3, 4]


def test_a_suspend_waits_for_the_running_call(client):
    ledger = client.spawn(Ledger)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(ledger.call.run, lambda: print("begun") or time.sleep(0.3) or "done")
        await_log(ledger, b"begun")
        assert ledger.suspend().state == "Suspended"
        assert slow.result() == "done"


def test_a_timeout_interrupts_the_method_and_keeps_the_state(client):
    ledger = client.spawn(Ledger)
    ledger.call.add(1)
    with pytest.raises(substrate.Timeout, match=r"run was interrupted after 0\.1 s"):
        ledger.call(timeout=0.1).run(spin)
    with pytest.raises(substrate.Timeout):
        ledger.call(timeout=0.1).run(lambda: asyncio.sleep(60))
    assert ledger.call(timeout="1m").add_later(2) == 2


def test_a_method_that_ignores_its_timeout_ends_with_its_process(client):
    ledger = client.spawn(Ledger, args=(1,))
    with pytest.raises(substrate.RolledBack, match="did not stop"):
        ledger.call(timeout=0.1).run(spin_deaf)
    assert ledger.call.read() == [1]


def test_an_endless_loop_costs_only_its_actor_and_can_be_deleted(client):
    stuck, other = client.spawn(Ledger), client.spawn(Ledger)
    with ThreadPoolExecutor() as threads:
        endless = threads.submit(stuck.call.run, spin)
        await_log(stuck, b"spinning")
        suspending = threads.submit(stuck.suspend)
        assert other.call.add(1) == 1
        stuck.delete()
        assert isinstance(endless.exception(), substrate.ConnectionLost)
        assert isinstance(suspending.exception(), substrate.NotFound)


def test_a_crash_rolls_back_to_what_was_durable_and_says_so_once(client):
    ledger = client.spawn(Ledger)
    ledger.call(durable=True).add("kept")
    ledger.call.add("lost")
    with pytest.raises(substrate.RolledBack, match="Segmentation fault"):
        ledger.call.run(lambda: ctypes.string_at(0))
    assert ledger.call.read() == ["kept"]
    assert ledger.info().rollbacks == 1

    durable = client.spawn(Ledger, durable=True)
    durable.call.add("kept")
    with pytest.raises(substrate.RolledBack):
        durable.call.run(lambda: os._exit(0))
    assert durable.call.read() == ["kept"]


def test_the_memory_limit_ends_a_hog(client):
    ledger = client.spawn(Ledger, memory="64Mi")
    with pytest.raises(substrate.RolledBack, match="OOMKilled"):
        ledger.call.run(lambda: (b"x" * (100 << 20), time.sleep(30)))


def test_what_makes_no_sense_for_a_class_is_refused(client):
    ledger, box = client.spawn(Ledger, args=(1,)), client.create()
    for operation in (
        lambda: ledger.exec(["true"]),
        lambda: ledger.write_file("a", b""),
        lambda: ledger.request("GET"),
        lambda: ledger.resume(boot=True),
    ):
        with pytest.raises(substrate.InvalidArgument, match="is a Python object"):
            operation()
    with pytest.raises(substrate.InvalidArgument, match="has no methods"):
        box.call.read()
    with pytest.raises(substrate.InvalidArgument, match="forks of a Python actor"):
        box.fork(1, seeds=[1])
    assert ledger.call.read() == [1]
