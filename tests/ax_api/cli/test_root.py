import os
import socket
import subprocess
import sys

import click
import pytest

from ax_api.cli.root import COMMANDS, ax


@pytest.fixture
def run(tmp_path):
    """Runs `ax` against a port of ours on which nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        (tmp_path / "server").write_text(f"127.0.0.1:{unused.getsockname()[1]}")
        environ = {key: value for key, value in os.environ.items() if not key.startswith("AX_")}

        def run(*args, python=(), **variables):
            return subprocess.run(
                [sys.executable, *python, "-m", "ax_api", *args],
                env=environ | {"AX_HOME": str(tmp_path)} | variables,
                capture_output=True,
                text=True,
            )

        yield run


@pytest.mark.parametrize("name", [name for name, (path, _) in COMMANDS.items() if "cluster." not in path])
def test_help_has_examples_and_the_global_flags(name):
    command = ax.get_command(click.Context(ax), name)
    text = command.get_help(click.Context(command))
    assert f"ax {name}" in text.partition("Examples:")[2]
    assert "--atespace" in text


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["gett"], "did you mean 'get'?"),
        (["get", "taks"], "did you mean 'tasks'?"),
        (["get", "tasks"], "no cluster at 127.0.0.1:"),
        (["-a", "Bad", "get", "tasks"], "atespace 'Bad' is not valid"),
        (["delete", "tasks", "--all", "-a", ""], "it is empty"),
        (["delete", "tasks"], "give either names, -l or --all"),
        (["get", "tasks", "-n", "team"], "did you mean -a team?"),
        (["--context=prod", "get", "tasks"], "--server or AX_SERVER"),
        (["get", "task", b"\xff"], "is not valid"),
        (["apply", "-f", "missing.yaml"], "missing.yaml: No such file"),
    ],
)
def test_a_failure_is_one_message_and_status_1(run, args, cause):
    done = run(*args)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("Error: ") and cause in done.stderr


def test_get_loads_nothing_heavy(run):
    lines = run("get", "tasks", python=["-X", "importtime"]).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert "grpc" in loaded
    assert loaded.isdisjoint({"rich", "yaml", "httpx", "redis", "ray", "boto3", "numpy"})


def test_a_dry_run_needs_no_cluster(run):
    done = run("apply", "--dry-run", "-f", "examples/manifests/hello.yaml")
    assert (done.returncode, done.stdout) == (0, "task.ax.io/hello valid (dry run)\n")


def test_ctx_says_where_the_server_came_from(run, tmp_path):
    text = run("context").stdout
    assert f"(from {tmp_path}/server)" in text and "no cluster at" in text


def test_completion(run):
    assert "_AX_COMPLETE=zsh_complete" in run("completion", "zsh").stdout
    done = run(_AX_COMPLETE="bash_complete", COMP_WORDS="ax de", COMP_CWORD="1")
    assert done.stdout.split() == ["plain,describe", "plain,delete", "plain,deny", "plain,demo"]
