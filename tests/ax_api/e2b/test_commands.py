"""Commands and terminals, through the official package."""

import hashlib
import re

import e2b
import pytest

from tests.support.programs import eventually


def test_a_command_gets_its_user_folder_and_variables(sandbox):
    def show(**options):
        return sandbox.commands.run('echo "$(id -un) $HOME $PWD $WHOLE $BOTH"', **options).stdout.split()

    assert show() == ["user", "/home/user", "/home/user", "sandbox", "sandbox"]
    assert show(user="root", envs={"BOTH": "own"}) == ["root", "/root", "/root", "sandbox", "own"]
    sandbox.files.make_dir("below")
    assert (show(cwd="/tmp")[2], show(cwd="below")[2]) == ("/tmp", "/home/user/below")
    with pytest.raises(e2b.AuthenticationException, match="no user 'nobody-here'"):
        show(user="nobody-here")
    with pytest.raises(e2b.InvalidArgumentException, match="/absent does not exist"):
        show(cwd="/absent")


@pytest.mark.parametrize(("script", "code"), [("exit 3", 3), ("exit 137", 137), ("kill -KILL $$", -1)])
def test_a_failure_has_its_code_and_output(sandbox, script, code):
    with pytest.raises(e2b.CommandExitException) as failure:
        sandbox.commands.run(f"echo out; echo err >&2; {script}")
    assert (failure.value.exit_code, failure.value.stdout, failure.value.stderr) == (code, "out\n", "err\n")


def test_no_output_is_lost_to_a_reader_that_starts_late(sandbox):
    count = 3_000_000  # Over twice what is kept for a process that has no reader.
    handle = sandbox.commands.run(f"seq {count}", background=True)
    sandbox.commands.run("sleep 0.5")
    expected = "".join(f"{number}\n" for number in range(1, count + 1))
    assert hashlib.md5(handle.wait().stdout.encode()).digest() == hashlib.md5(expected.encode()).digest()


def test_a_background_command_outlives_its_connection_and_is_found_by_its_real_pid(sandbox):
    handle = sandbox.commands.run("echo $$; cat; echo end", background=True, stdin=True, envs={"A": "b"})
    assert next(iter(handle))[0] == f"{handle.pid}\n"
    handle.disconnect()
    (listed,) = [each for each in sandbox.commands.list() if each.pid == handle.pid]
    assert (listed.cmd, listed.args[-1], listed.envs) == ("/bin/bash", "echo $$; cat; echo end", {"A": "b"})
    again = sandbox.commands.connect(handle.pid)
    sandbox.commands.send_stdin(handle.pid, "one ")
    sandbox.commands.stream_input(handle.pid, ["two ", "three "])
    sandbox.commands.close_stdin(handle.pid)
    assert again.wait().stdout == "one two three end\n"
    assert handle.pid not in [each.pid for each in sandbox.commands.list()]
    assert sandbox.commands.connect(handle.pid).wait().exit_code == 0


def test_a_kill_says_whether_there_was_a_process(sandbox):
    handle = sandbox.commands.run("sleep 1000", background=True)
    with pytest.raises(e2b.InvalidArgumentException, match=r"stdin .* is not open"):
        sandbox.commands.send_stdin(handle.pid, "lost")
    assert handle.kill()
    with pytest.raises(e2b.CommandExitException, match="code -1"):
        handle.wait()
    assert (handle.kill(), sandbox.commands.kill(999_999)) == (False, False)
    with pytest.raises(e2b.NotFoundException):
        sandbox.commands.connect(999_999)


def test_a_time_out_kills_the_command(sandbox):
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 1001", timeout=0.5)
    eventually(lambda: all("sleep 1001" not in each.args for each in sandbox.commands.list()))


def test_a_terminal_is_resized_and_reconnected(sandbox):
    def until(handle, pattern):
        seen = b""
        for _, _, data in handle:
            if re.search(pattern, seen := seen + data):
                return handle.disconnect()
        raise AssertionError(seen)

    terminal = sandbox.pty.create(e2b.PtySize(rows=20, cols=70), timeout=0)
    sandbox.pty.send_stdin(terminal.pid, b"stty size\n")
    until(terminal, rb"20 70")
    again = sandbox.pty.connect(terminal.pid)
    sandbox.pty.resize(terminal.pid, e2b.PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"stty size\n")
    until(again, rb"30 100")
    assert sandbox.pty.kill(terminal.pid)
