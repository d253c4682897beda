import os
import random
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import getrandbits

import httpx
import numpy as np
import pytest

import substrate
from bench.large_heap import empty_cache
from substrate.worker.sandbox.python.guest import state
from tests.support.programs import eventually

HISTORY = []
NOTHING = object()
total = 0


class Box:
    made = 0

    def __init__(self, **attributes):
        vars(self).update(attributes)
        Box.made += 1

    def run(self, function):
        return function(self)

    def draw(self):
        return random.random(), getrandbits(30), np.random.rand()

    def tally(self, amount=NOTHING):
        global total
        if amount is not NOTHING:
            total += amount
            HISTORY.append(amount)
        return total, HISTORY, Box.made


class Careful(Box):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}


def plain_draws(seed, count):
    random.seed(seed)
    np.random.seed(seed)
    return [Box.draw(None) for _ in range(count)]


def test_files_variables_and_logs_survive_a_wake_from_the_store(cluster, client):
    box = client.spawn(Box)
    box.call.tally(5)
    box.call.run(lambda _: (Path("a").write_text("1"), Path("/tmp/b").write_text("2"), print("hello")))
    box.suspend()
    assert box.logs() == b"hello\n"
    empty_cache(cluster.home)
    assert box.call.tally() == (5, [5], 1)
    assert box.call.run(lambda _: Path("/workspace/a").read_text() + Path("/tmp/b").read_text()) == "12"


def test_a_deleted_variable_stays_deleted(client):
    box = client.spawn(Box)
    box.call.run(lambda self: (delattr(type(self), "made"), self.tally.__globals__.pop("total")))
    for _ in range(2):
        box.suspend()
        assert not box.call.run(lambda self: hasattr(self, "made") or "total" in self.tally.__globals__)


def test_random_generators_survive_suspends_and_forks_get_their_own(client):
    box = client.spawn(Box, seed=7)
    draws = []
    for _ in range(3):
        draws.append(box.call.draw())
        box.suspend()
    assert draws == plain_draws(7, 3)

    chosen = box.fork(2, seeds=[0, 9])
    assert [child.call.draw() for child in chosen] == plain_draws(0, 1) + plain_draws(9, 1)
    fresh = [each.call.draw() for each in (box, *box.fork(2), *chosen[0].fork(2))]
    assert len({number for draw in [*fresh, *draws, *plain_draws(0, 2)] for number in draw}) == 30
    outcomes = box.map(lambda child, _: child.call.draw(), ["a", "b"], seeds=[3, 4])
    assert {each.item: each.value for each in outcomes} == {
        "a": plain_draws(3, 1)[0],
        "b": plain_draws(4, 1)[0],
    }
    with pytest.raises(substrate.InvalidArgument, match="one for each fork"):
        box.fork(2, seeds=[1])


def test_forks_are_independent_know_who_they_are_and_outlive_their_parent(client):
    box = client.spawn(Box, labels={"run": "1"})
    box.call.run(lambda _: Path("a").write_text("parent"))
    first, second = box.fork(2)
    box.delete()
    first.call.run(lambda _: (os.remove("a"), Path("b").write_text("first")))
    first.suspend()
    assert first.call.run(lambda _: os.listdir()) == ["b"]
    assert second.call.run(lambda _: (os.listdir(), os.environ["AX_ACTOR_NAME"])) == (["a"], second.name)
    assert set(client.actors({"run": "1"})) == {first, second}


def test_a_rollback_restores_the_object_its_files_and_its_generators(client):
    box = client.spawn(Box, kwargs={"n": 1})
    mark = box.checkpoint()
    drawn = box.call.draw()
    box.call.run(lambda self: (setattr(self, "n", 2), Path("a").touch()))
    box.rollback(mark)
    assert box.call.run(lambda self: (self.n, os.listdir())) == (1, [])
    assert box.call.draw() == drawn


def test_a_small_change_to_a_large_array_uploads_little_and_none_uploads_nothing(client):
    box = client.spawn(Box, kwargs={"name": "name", "tags": {f"t{n}" for n in range(50)}})
    box.call.run(lambda self: setattr(self, "array", np.random.default_rng(0).random(12_500_000)))
    assert box.suspend().uploaded_bytes > 80_000_000
    box.call.run(lambda self: (self.array.put(5_000_000, 0.5), setattr(self, "shifts_the_rest", "x" * 5000)))
    changed = box.suspend()
    assert changed.uploaded_bytes < 100_000
    assert box.call.run(lambda self: self.array[5_000_000]) == 0.5
    assert box.suspend().generation == changed.generation


def test_state_that_cannot_be_pickled_is_named_and_the_actor_runs_on(client):
    box = client.spawn(Box)
    box.call.run(lambda self: setattr(self, "parts", {"a": [1, Box(lock=threading.Lock())]}))
    with pytest.raises(substrate.SuspendFailed, match=r"self\.parts\['a'\]\[1\]\.lock cannot be pickled"):
        box.suspend()
    assert box.call.run(lambda self: self.parts.pop("a")[0]) == 1
    box.suspend()

    careful = client.spawn(Careful)
    careful.call.run(lambda self: setattr(self, "lock", threading.Lock()))
    assert careful.suspend().state == "Suspended"


def test_state_that_would_not_load_is_named_and_never_stored(client):
    def keep_an_error(self):
        request = httpx.Request("GET", "http://example.test")
        self.errors = [httpx.HTTPStatusError("no", request=request, response=httpx.Response(500))]

    box = client.spawn(Box, kwargs={"n": 1})
    box.call.run(keep_an_error)
    for save in (box.suspend, box.fork, lambda: box.call(durable=True).draw()):
        with pytest.raises(
            substrate.SuspendFailed, match=r"self\.errors\[0\] cannot be unpickled \(TypeError"
        ):
            save()
    assert "self.errors[0]" in box.info().unsaveable
    assert box.call.run(lambda self: str(self.errors.pop())) == "no"
    box.suspend()
    assert box.call.run(lambda self: (self.n, self.errors)) == (1, [])

    class Brittle(Box):
        def __setstate__(self, state):
            raise OSError("no such device")

    with pytest.raises(substrate.SuspendFailed, match=r"self cannot be unpickled \(OSError: no such device"):
        client.spawn(Brittle, kwargs={"n": 1})
    assert client.actors() == [box]


class Journal(Box):
    """Loading it and dropping it both leave marks."""

    def __setstate__(self, state):
        vars(self).update(state)
        Path("needed").read_text()
        print("loaded")
        for folder in ("/workspace", "/tmp"):
            with open(f"{folder}/marks", "a") as marks:
                marks.write("loaded ")

    def __del__(self):
        Path("dropped").touch()


def test_the_trial_wake_sees_the_files_and_leaves_no_mark(client):
    def marks(_):
        return [
            path.read_text() for path in (Path("marks"), Path("/tmp/marks"), Path("dropped")) if path.exists()
        ]

    box = client.spawn(Box)
    box.call.run(lambda _: Path("needed").touch())
    (child,) = box.fork()  # Its files are an overlay, and its parent's are not.
    for actor in (box, child):
        actor.call(durable=True).run(lambda self: setattr(self, "journal", Journal(n=1)))
        assert actor.call.run(marks) == [] and actor.logs() == b""
        actor.suspend()
        assert actor.call.run(marks) == ["loaded "] * 2
        actor.call.run(lambda _: os.remove("needed"))
        with pytest.raises(
            substrate.SuspendFailed, match=r"self\.journal cannot be unpickled \(FileNotFound"
        ):
            actor.suspend()


def test_a_trial_wake_that_hangs_does_not_delay_a_delete(cluster, client):
    class Stuck(Box):
        def __setstate__(self, state):
            threading.Event().wait()

    box = client.spawn(Box)
    box.call.run(lambda self: setattr(self, "stuck", Stuck(n=1)))
    with ThreadPoolExecutor() as threads:
        suspending = threads.submit(box.suspend)
        eventually(lambda: list((cluster.home / "cache").glob("**/ram-*/trial")))
        threads.submit(box.delete).result(60)  # The trial itself gives up after 120 s.
        assert isinstance(suspending.exception(), substrate.NotFound)


def test_state_that_loads_only_in_the_process_that_made_it_is_refused(client):
    def use_a_private_package(self):
        Path("site-packages").mkdir()
        Path("site-packages/private.py").write_text("class Thing: pass")
        sys.path.append("/workspace/site-packages")
        self.thing = __import__("private").Thing()

    box = client.spawn(Box)
    box.call.run(use_a_private_package)
    with pytest.raises(substrate.SuspendFailed, match=r"self\.thing cannot be unpickled \(ModuleNotFound"):
        box.suspend()


@pytest.mark.parametrize("path", ["/workspace/numbers", "/tmp/numbers"])
def test_a_memmap_stays_attached_to_its_file_in_each_fork(client, path):
    def write(number):
        def run(self):
            self.tail[0] = number
            return np.fromfile(path, "u1").tolist(), self.array.tolist(), self.reader.tolist()

        return run

    def attach(self):
        self.reader = None  # So that it is the first to be mapped again.
        self.array = np.memmap(path, "u1", "w+", shape=3)
        self.tail, self.reader = self.array[1:], np.memmap(path, "u1", "r")
        self.array[0] = 7

    box = client.spawn(Box)
    box.call.run(attach)
    box.suspend()
    (child,) = box.fork()
    assert box.call.run(write(1)) == ([7, 1, 0],) * 3
    assert child.call.run(write(2)) == ([7, 2, 0],) * 3
    for actor, number in ((box, 1), (child, 2)):
        (grandchild,) = actor.fork()
        assert grandchild.call.run(lambda self: self.array.tolist()) == [7, number, 0]


def test_a_file_in_tmp_that_cannot_be_stored_is_named(client):
    box = client.spawn(Box)
    box.call.run(lambda _: Path("/tmp/secret").touch(0))
    with pytest.raises(substrate.SuspendFailed, match=r": /tmp/secret cannot be read \(Permission denied"):
        box.suspend()
    box.call.run(lambda _: (os.chmod("/tmp/secret", 0o600), os.truncate("/tmp/secret", 1 << 40)))
    with pytest.raises(substrate.SuspendFailed, match="with /tmp/secret, the files in /tmp are larger"):
        box.suspend()


def test_an_actor_expires(client):
    client.spawn(Box, ttl=2)
    eventually(lambda: not client.actors())


# Format 1 as it was first written: an instance of the code's first definition, holding one buffer.
FORMAT_1 = (
    b"AXPY\x01\0\0\0\x02\0\0\0"
    + struct.pack("<2Q", 80, 3)
    + b"\x80\x05csubstrate.sandbox.python.guest.state\ndefinition\nK\x00\x85R)\x81}Vdata\n\x97sb.".ljust(
        4068, b"\0"
    )
    + b"abc"
)


def test_format_1_opens_and_a_newer_one_is_refused(tmp_path):
    (file := tmp_path / "state").write_bytes(FORMAT_1)
    with file.open("rb") as opened:
        box = state.load(state.read(opened.fileno()), state.Code(Box, [Box]))
    assert (type(box), box.data) == (Box, b"abc")
    file.write_bytes(FORMAT_1.replace(b"AXPY\x01", b"AXPY\x02"))
    with file.open("rb") as opened, pytest.raises(state.NewerState, match="upgrade"):
        state.read(opened.fileno())


def test_stop_iteration_comes_back_as_itself(client):
    with pytest.raises(StopIteration):
        client.spawn(Box).call.run(lambda _: next(iter(())))
