import pytest

import substrate


@pytest.fixture
def box(client):
    with client.create() as actor:
        yield actor


@pytest.fixture
def shell(box):
    shell = box.shell()
    shell.run('cd /tmp; declare A=kept; show() { echo "$PWD $A"; }')
    return shell


def has_its_state(shell):
    return shell.run("show", timeout=20) == substrate.ShellResult(0, b"/tmp kept\n", b"")


def test_state_lasts_over_suspends_forks_and_rollbacks(client, box, shell):
    box.suspend()
    assert has_its_state(shell)
    with box.fork(1)[0] as child:
        assert has_its_state(child.shell())
        child.shell().run("A=changed")
    mark = box.checkpoint()
    shell.run("A=changed; seq 1000")
    client.get(box.name).rollback(mark)
    assert has_its_state(shell)
    assert box.shell("other").run("echo $A").stdout == b"\n"
    box.suspend()
    box.resume(boot=True)
    assert shell.run("echo $A", timeout=20).stdout == b"\n"


def test_awkward_commands_do_not_wedge_it(shell):
    for command, code, stdout in [
        ("printf 'no newline'", 0, b"no newline"),
        ("echo 'unclosed", 2, b""),
        ("if then", 2, b""),
        ("echo $(", 2, b""),
        ("cat; read line", 1, b""),
        ("", 0, b""),
        ("# comment", 0, b""),
        ("cat <<E\nit's $A!\tx\nE", 0, b"it's kept!\tx\n"),
        ("exec >/dev/null 2>&1 9>/dev/null; echo lost", 0, b""),
        ("set -u; echo $UNSET", 1, b""),
        ("PS1='(venv) '; printf() { :; }", 0, b""),
        ("(exit 7)", 7, b""),
    ]:
        done = shell.run(command, timeout=20)
        assert (done.exit_code, done.stdout, done.shell_exited) == (code, stdout, False), command
        assert has_its_state(shell), command
    shell.run("false")
    assert shell.run("echo $? >&2").stderr == b"1\n"


def test_a_timeout_kills_only_that_command(shell):
    shell.run("sleep 1000 & server=$!")
    for command in [
        "sleep 60; A=carried-on",
        "while :; do :; done",
        "sh -c 'trap \"\" INT TERM; sleep 60 | cat'; A=carried-on",
        "nested() { for n in 1 2 3 4 5; do x=$(sleep 60); done; }; nested; A=carried-on",
        "wait",
    ]:
        done = shell.run(f"echo early; {command}", timeout=0.5)
        assert (done.timed_out, done.stdout, done.shell_exited) == (True, b"early\n", False), command
        assert has_its_state(shell), command
    assert shell.run("kill -0 $server && grep -lsx sleep /proc/[0-9]*/comm | wc -l").stdout == b"1\n"


def test_a_shell_that_ends_says_so_and_is_replaced(client, box, shell):
    done = shell.run("printf bye; exit 5")
    assert (done.exit_code, done.stdout, done.shell_exited) == (5, b"bye", True)
    pid = shell.run("B=new; echo $A $$").stdout.decode().strip()
    assert client.get(box.name).shell().run("echo $B").stdout == b"new\n"
    box.exec(["sh", "-c", f"kill -9 {int(pid)}"])
    with pytest.raises(substrate.ConnectionLost, match="before this command began"):
        shell.run("true")
    done = shell.run("set -e; false; echo carried on")
    assert (done.exit_code, done.stdout, done.shell_exited) == (1, b"", True)
    assert shell.run("B=newer; sleep 1 &").stderr == b""
    shell.close()
    assert shell.run("echo $B").stdout == b"\n"


def test_more_output_than_is_kept(shell):
    done = shell.run("head -c 20000000 /dev/zero", max_output="1Mi")
    assert (done.exit_code, done.stdout, done.truncated) == (0, bytes(2**20), True)
    assert has_its_state(shell)
