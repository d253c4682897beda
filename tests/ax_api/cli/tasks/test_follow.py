import re
import signal

from tests.support.command import task


def test_a_failed_task_fails_wait_but_not_watch(ax):
    ax("apply", "-f", "-", input=task("bad", "sh", "-c", "exit 3"))
    assert "is Failed: the command exited with code 3" in ax.fails(
        "wait", "task/bad", "--for=condition=completed"
    )
    assert ax("watch", "task", "bad").endswith('Task reached terminal phase "Failed".\n')
    described = ax("describe", "task", "bad")
    assert re.search(r"^Exit Code: +3$", described, re.MULTILINE)
    assert re.search(r"Warning +CommandFailed", described.partition("Events:")[2])


def test_a_pending_task_says_what_it_waits_for(ax):
    ax("apply", "-f", "-", input=task("stuck", workspaces=[{"name": "absent"}]))
    with ax.background("watch", "stuck") as watch:
        assert any(b"absent" in line for line in watch.stderr)
        watch.send_signal(signal.SIGINT)
        assert (watch.wait(10), watch.stderr.read().strip()) == (130, b"")
    assert re.search(
        "timed out.*Pending.*absent", ax.fails("wait", "stuck", "--for", "Ready", "--timeout", "0.2s")
    )
    assert "absent" in ax.fails("logs", "stuck")
    assert "not found" in ax.fails("watch", "task", "other")
