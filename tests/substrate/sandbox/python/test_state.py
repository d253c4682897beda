import os
import random
import struct
import threading
from pathlib import Path
from random import getrandbits

import numpy as np
import pytest

import substrate
from substrate.provision.cache import remove_tree
from substrate.sandbox.python.guest import state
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
    for entry in (cluster.home / "cache").glob("*/items/*"):
        remove_tree(entry)
    assert box.call.tally() == (5, [5], 1)
    assert box.call.run(lambda _: Path("/workspace/a").read_text() + Path("/tmp/b").read_text()) == "12"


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


def test_state_that_cannot_be_unpickled_fails_the_wake_with_the_cause(client):
    class Brittle(Box):
        def __setstate__(self, state):
            raise OSError("no such device")

    brittle = client.spawn(Brittle, kwargs={"n": 1})
    brittle.suspend()
    with pytest.raises(substrate.StartFailed, match="OSError: no such device"):
        brittle.call.draw()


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
