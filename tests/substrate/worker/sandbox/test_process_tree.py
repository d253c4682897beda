import os
import signal
import subprocess

from substrate.worker.sandbox import process_tree
from substrate.worker.sandbox.process_tree import ProcessTree


def test_more_children_are_listed_than_fit_on_a_page():
    script = "for n in $(seq 1100); do sleep 60 & done; echo; wait"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True) as shell:
        try:
            shell.stdout.readline()
            tree = ProcessTree(shell.pid)
            assert len(tree.members()) == 1101
            tree.forget()
        finally:
            os.killpg(shell.pid, signal.SIGKILL)


def test_a_machine_whose_load_cannot_be_read_counts_as_quiet(monkeypatch):
    monkeypatch.setattr(process_tree, "read_proc", lambda _: b"")
    assert process_tree.machine_is_quiet() and not process_tree.is_short_of_cpu()
