"""The same tour of the API on each official package that we support."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import e2b as packages

PROGRAMS = Path(__file__).parent / "programs"


def run(command, **env):
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("oldest", [True, False])
def test_python(e2b_env, oldest):
    env = {"PYTHONPATH": str(packages.oldest_python_package())} if oldest else {}
    assert (run([sys.executable, PROGRAMS / "tour.py"], **env) == packages.OLDEST_PYTHON) == oldest


def test_npm(e2b_env, tmp_path):
    node, folder = packages.npm_package()
    (tmp_path / "node_modules").symlink_to(folder / "node_modules")
    assert run([node, shutil.copy(PROGRAMS / "tour.mjs", tmp_path)]) == "done"
