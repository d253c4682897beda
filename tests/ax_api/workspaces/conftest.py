import pytest

from bench.git_server import git_server
from tests.ax_api.controller.rig import rig  # noqa: F401


@pytest.fixture
def git(tmp_path):
    with git_server(tmp_path) as server:
        yield server
