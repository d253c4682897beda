"""A batch of Tasks, as a user works through it."""

import re

from ax_api.proto.ax_pb2 import GetTaskRequest
from tests.support.command import task

SCRIPT = "echo one; echo two $AX_ATTEMPT; echo $0 > result; [ $0 != bad -o $AX_ATTEMPT = 3 ] || exit 7"


def test_wait_for_all_see_which_failed_and_run_those_again(ax, tmp_path):
    names, spec = ("bad", "good"), {"labels": {"batch": "7"}, "outputs": ["result"], "retries": 1}
    ax("apply", "-f", "-", input="---\n".join(task(name, "sh", "-c", SCRIPT, name, **spec) for name in names))
    with ax.background("logs", "-f", "-l", "batch=7") as following:
        done = ax.run("wait", "-l", "batch=7")
        assert b"[bad] two 1\n[bad] one\n[bad] two 2\n" in following.stdout.read().replace(
            b"[good] one\n", b""
        ).replace(b"[good] two 1\n", b"")
    assert (done.returncode, done.stdout) == (1, b"task.ax.io/good condition met\n")
    assert done.stderr.decode().splitlines() == [
        "2 Tasks: 1 Completed, 1 Failed",
        "Error: 1 of 2 Tasks did not become Completed",
        '  task "bad" is Failed: the command exited with code 7',
    ]
    assert ax("logs", "-l", "batch=7", "--tail", "1") == "[bad] two 2\n[good] two 1\n"
    assert "`ax rerun bad`" in ax.fails("resume", "bad")
    assert "is Completed" in ax.fails("suspend", "good")

    with ax.background("get", "tasks", "--phase", "failed", "-w") as watching:
        header, row = (watching.stdout.readline().decode().split() for _ in range(2))
        shown = dict(zip(header, row, strict=True))
        assert [shown[column] for column in ("NAME", "REASON", "EXIT-CODE", "ATTEMPTS", "TOKENS")] == [
            "bad",
            "CommandFailed",
            "7",
            "2",
            "0",
        ]
        assert ax("rerun", "task", "-l", "batch=7", "--failed") == "task.ax.io/bad queued to run again\n"
        assert re.match(rb"bad +\S+ +(Pending|Running|Completed)", watching.stdout.readline())
    ax("wait", "tasks", "--all")
    assert ax("outputs", "-l", "batch=7", "-o", "out", cwd=tmp_path) == "out/bad/result\nout/good/result\n"
    assert [(tmp_path / "out" / name / "result").read_text() for name in names] == ["bad\n", "good\n"]


def test_applying_a_file_suspends_or_resumes_only_if_that_has_changed_or_it_restarts(ax):
    def apply(**spec):
        return ax("apply", "-f", "-", input=task("a", gateway={"name": "absent"}, **spec)).split()[1]

    def is_suspended():
        return ax.session.ax.GetTask(GetTaskRequest(atespace=ax.atespace, name="a")).spec.suspend

    apply()
    assert ax("suspend", "a") == "task.ax.io/a suspending\n"
    assert (apply(), is_suspended()) == ("unchanged", True)
    assert (apply(debug=True), is_suspended()) == ("configured", True)
    apply(suspend=True)
    assert (apply(), is_suspended()) == ("configured", False)
    ax("suspend", "a")
    assert (apply(env=[{"name": "A", "value": "restarts"}]), is_suspended()) == ("configured", False)
