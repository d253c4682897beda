"""The benchmarks keep up with the client's calls and the commands."""

import inspect
import re

import pytest

from ax_api.cli.root import COMMANDS
from bench import client, command
from substrate.client.blocking import Actor, Client, Process, Shell, Watcher

ONLY_MAKE_A_HANDLE = {"process", "watcher", "unless_suspended"}


@pytest.mark.parametrize("kind", [Client, Actor, Process, Shell, Watcher])
def test_every_call_of_the_client_is_in_its_benchmark(kind):
    public = {name for name in vars(kind) if not name.startswith("_")}
    assert public - set(re.findall(r"\.(\w+)", inspect.getsource(client))) <= ONLY_MAKE_A_HANDLE


def test_every_command_is_in_its_benchmark():
    in_tables = {line.split()[0] for line in command._lines(command.SMALL)}
    assert set(COMMANDS) - in_tables == {"up", "down", "restore", "drain", "doctor", "setup", "demo"}
