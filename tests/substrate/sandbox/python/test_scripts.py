"""Whole programs: their classes come from `__main__` and from modules beside it."""

import subprocess
import sys

import pytest

import substrate
from substrate.settings import Settings
from tests.support.cluster import Cluster

HELPER = """
import dataclasses

@dataclasses.dataclass
class Move:
    size: int

def double(n):
    return 2 * n
"""
SCRIPT = """
import sys, substrate, helper
from helper import Move

class Walker:
    def __init__(self):
        self.moves = []

    def walk(self, move):
        assert type(move) is Move
        self.moves.append(Move(helper.double(move.size)))
        return self.moves

client = substrate.connect()
walker = client.spawn(Walker, name="walker") if sys.argv[1] == "first" else client.get("walker")
moves = walker.call.walk(Move(len(sys.argv[1])))
assert all(type(move) is Move for move in moves)
print([move.size for move in moves])
"""


def run(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_scripts_actor_outlives_the_script_its_files_and_the_cluster(tmp_path):
    (tmp_path / "helper.py").write_text(HELPER)
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with Cluster(tmp_path / "home", workers=1) as cluster:
        assert run(script, "first", env=cluster.environ) == "[10]\n"
    with Cluster(tmp_path / "home", workers=1, python_actors=False) as cluster, cluster.connect() as client:
        for operation in (lambda: client.spawn(dict), client.get("walker").resume):
            with pytest.raises(substrate.PermissionDenied, match="--python-actors on"):
                operation()
    with Cluster(tmp_path / "home", workers=1) as cluster, cluster.connect() as client:
        assert run(script, "second", env=cluster.environ) == "[10, 12]\n"
        script.unlink()
        (tmp_path / "helper.py").unlink()
        moves = client.get("walker").call["__getattribute__"]("moves")
        assert [(type(move).__name__, move.size) for move in moves] == [("Move", 10), ("Move", 12)]


def test_the_class_is_on_by_default_only_for_an_embedded_cluster_on_loopback():
    assert Settings("home").runs_python_actors
    for wider in ({"ray": "auto"}, {"listen": "0.0.0.0:8080"}, {"tls_in_front": True}):
        assert not Settings("home", **wider).runs_python_actors
        assert Settings("home", **wider, python_actors=True).runs_python_actors
