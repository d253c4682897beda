import random
import signal
import termios

import pytest

from ax_api.cli.sandbox.ssh import split_command


@pytest.mark.parametrize(
    ("line", "ours", "theirs"),
    [
        ("box ls -a", "box", "ls -a"),
        ("-a team box -t -- -x -- y", "-a team box -t", "-x -- y"),
        ("actor box -a team ls --server x", "actor box -a team", "ls --server x"),
        ("task -- ls", "task", "ls"),
        ("worker ls", "worker", "ls"),
    ],
)
def test_the_remote_command_keeps_its_own_flags(line, ours, theirs):
    assert split_command(line.split(), {"-a", "--server"}) == (ours.split(), theirs.split())


def test_stdin_both_outputs_and_the_status_pass_through(ax):
    data = random.Random(0).randbytes(5 << 20)
    done = ax.run("ssh", "box", "--", "sh", "-c", 'cat; echo "$0" >&2; exit 7', "$(id) *", input=data)
    assert (done.returncode, done.stderr) == (7, b"$(id) *\n")
    assert done.stdout == data


def test_with_no_command_a_pipe_feeds_a_shell(ax):
    assert ax("ssh", "box", input="pwd\n") == "/workspace\n"
    assert ax.run("ssh", "box", "no-such-program").returncode == 127


def test_a_closed_pipe_is_quiet(ax):
    with ax.background("ssh", "box", "yes") as process:
        assert process.stdout.readline() == b"y\n"
        process.stdout.close()
        assert process.wait(20) != 0
        assert process.stderr.read() == b""


def test_ctrl_c_ends_a_command_that_has_no_terminal(ax):
    with ax.background("ssh", "box", "sh", "-c", "echo $$; exec sleep 600") as process:
        pid = int(process.stdout.readline())
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130
    assert ax("ssh", "box", "sh", "-c", f"while kill -0 {pid}; do sleep 0.1; done; echo gone") == "gone\n"


def test_the_terminal_resizes_takes_ctrl_c_and_is_put_back(ax):
    with ax.terminal("ssh", "box") as terminal:
        settings = termios.tcgetattr(terminal.descriptor)
        terminal.expect(r"[#$] ")
        terminal.type("stty size\r")
        terminal.expect("30 100")
        termios.tcsetwinsize(terminal.descriptor, (41, 133))
        terminal.type("until [ \"$(stty size)\" = '41 133' ]; do sleep 0.1; done; echo resized$((1 + 1))\r")
        terminal.expect("resized2")
        terminal.type("sh -c 'echo asleep$((1 + 1)); exec sleep 600'\r")
        terminal.expect("asleep2")
        terminal.type("\x03")
        terminal.expect(r"[#$] ")
        terminal.type("exit $(($? - 100))\r")
        assert terminal.process.wait(20) == 30
        assert termios.tcgetattr(terminal.descriptor) == settings


def test_logs_are_exact_in_a_pipe_and_harmless_on_a_terminal(ax):
    with ax.terminal("logs", "-f", "box") as terminal:
        assert terminal.expect("z\r\n") == "a\\x1b]0;title\\x07\\xffz\r\n"
    assert ax.run("logs", "box").stdout == b"a\x1b]0;title\x07\xffz\n"
