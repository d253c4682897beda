import pytest

import substrate
from tests.support.programs import eventually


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


def test_a_handle_finds_the_shell_that_another_started_after_a_boot(client, box, shell):
    shell.run("seq 10000; seq 10000 >&2")
    box.suspend()
    box.resume(boot=True)
    client.get(box.name).shell().run("A=new")
    assert shell.run("echo $A; echo once >>ran; cat ran", timeout=20).stdout == b"new\nonce\n"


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


def transcript(shell, *commands):
    results = [shell.run(command, timeout=20) for command in commands]
    assert not any(done.shell_exited or done.timed_out for done in results), results
    return [(done.exit_code, done.stdout.decode(), done.stderr.decode().lstrip("+ ")) for done in results]


def test_options_apply_to_the_users_commands_alone(shell):
    assert transcript(
        shell, "set -euo pipefail", "test -f missing && echo found", "echo $?", "! true", ""
    ) == [*[(0, "", ""), (1, "", ""), (0, "1\n", ""), (1, "", ""), (0, "", "")]]
    assert transcript(shell, "set -xCf", "echo hi", "set +x -v", "echo ho", "set +v") == [
        *[(0, "", ""), (0, "hi\n", "echo hi\n"), (0, "", "set +x -v\n"), (0, "ho\n", "echo ho\n")],
        (0, "", "set +v\n"),
    ]
    done = shell.run("sleep 60; A=carried-on", timeout=0.5)
    assert (done.timed_out, done.shell_exited) == (True, False)
    assert has_its_state(shell)
    assert shell.run("false").shell_exited


def test_traps_fire_for_the_users_commands_alone(shell):
    assert transcript(shell, "trap 'echo failed' ERR", "false", "false && true", "trap - ERR") == [
        *[(0, "", ""), (1, "failed\n", ""), (1, "", ""), (0, "", "")]
    ]
    results = transcript(shell, "trap 'echo next: $BASH_COMMAND' DEBUG", "true", "trap - DEBUG", "true")
    assert [stdout for _, stdout, _ in results] == ["", "next: true\n", "next: trap - DEBUG\n", ""]
    shell.run("trap 'echo usr1' USR1; trap 'echo int' INT; trap 'echo bye' EXIT")
    done = shell.run("while :; do sleep 60; done", timeout=0.5)
    assert (done.timed_out, done.stdout, done.shell_exited) == (True, b"", False)
    assert transcript(shell, "kill -USR1 $$; trap -p INT") == [(0, "usr1\ntrap -- 'echo int' SIGINT\n", "")]
    assert shell.run("exit").stdout == b"bye\n"


def test_descriptors_that_exec_opened_last(shell):
    shell.run("exec 3>&1 4>&2 8>eight 9>nine {high}>high; set -- one two")
    assert transcript(shell, "echo $1 >&3; echo $2 >&4; for n in 8 9 $high; do echo x >&$n; done") == [
        (0, "one\n", "two\n")
    ]
    assert shell.run("cat eight nine high").stdout == b"x\nx\nx\n"


def test_no_function_or_alias_gets_in_its_way(client, box, shell):
    names = "command builtin eval exec printf echo trap kill test ulimit return set . : source"
    shell.run(f'for name in {names}; do \\eval "alias $name=false"; done; IFS=a; PATH=/nowhere')
    shell.run("; ".join(f"function {name} {{ /usr/bin/false; }}" for name in names.split()))
    assert transcript(shell, "/usr/bin/echo $A", "(exit 3)") == [(0, "kept\n", ""), (3, "", "")]
    assert not shell.run("/usr/bin/sleep 60", timeout=0.5).shell_exited
    shell.run("unset IFS; unset -f $(compgen -A function)", timeout=20)
    assert transcript(client.get(box.name).shell(), "/usr/bin/echo $A") == [(0, "kept\n", "")]


def test_a_job_prints_only_into_the_command_that_started_it(box, shell):
    shell.run("(while :; do echo out; echo err >&2; : >>beat; sleep 0.02; done) &")
    wait = "for n in 1 2 3; do rm -f beat; until [ -e beat ]; do sleep 0.02; done; done; echo mine"
    assert transcript(shell, wait) == [(0, "mine\n", "")]
    box.suspend()
    assert transcript(shell, wait) == [(0, "mine\n", "")]


def test_each_fork_has_random_numbers_of_its_own(box, shell):
    draw = "echo $RANDOM $RANDOM $RANDOM $RANDOM"
    seeded = shell.run(f"RANDOM=7; {draw}").stdout
    shell.run("RANDOM=7")
    drawn = {child.shell().run(draw).stdout for child in box.fork(2)}
    assert len(drawn - {seeded}) == 2
    assert shell.run(draw).stdout == seeded


def test_nothing_of_ours_is_exported_and_closing_ends_every_job(box, shell):
    shell.run("set -am; sleep 777 &")
    assert transcript(shell, "env | grep -c __ax") == [(1, "0\n", "")]
    shell.close()
    eventually(lambda: box.exec(["pgrep", "-x", "sleep"]).exit_code == 1)
