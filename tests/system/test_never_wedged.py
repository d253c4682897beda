"""One actor's trouble, or one caller's suspend, leaves nobody waiting for good."""

import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

import substrate
from bench.chaos.rig import sandboxes_of, spares_of
from tests.support.cluster import Cluster
from tests.support.command import Command, task
from tests.support.programs import eventually

ECHO = """
import socket
with socket.create_server(("127.0.0.1", 7000)) as server:
    while True:
        with server.accept()[0] as caller:
            while data := caller.recv(100):
                caller.sendall(data)
"""


def worker_of(client, actor):
    return next(worker for worker in client.workers() if worker.name == actor.info().worker)


def sandbox_of(client, actor):
    """A pre-created one has fewer processes. The actor must be its worker's only one, or the busiest."""
    worker = worker_of(client, actor).pid
    return max(
        set(sandboxes_of(worker)) - set(spares_of(worker).values()),
        key=lambda sandbox: len(sandbox.children(True)),
    )


def make_unsaveable(client, actor):
    """As if it held nearly as many files open as the node allows. gVisor needs some to spare for a save."""
    actor.exec(["true"])
    sandbox = sandbox_of(client, actor)
    sandbox.rlimit(psutil.RLIMIT_NOFILE, (sandbox.num_fds() + 80,) * 2)


def test_an_unsaveable_actor_blocks_nobody_and_its_files_outlive_its_worker(tmp_path):
    with Cluster(tmp_path, workers=1, slots=1, checkpoint_every=2) as cluster, cluster.connect() as client:
        stuck = client.create("stuck")
        stuck.shell().run("kept=ram; echo old > note")
        stuck.suspend()
        make_unsaveable(client, stuck)
        stuck.write_file("note", "new")
        with pytest.raises(substrate.SuspendFailed, match=r"files open.*Its files are stored"):
            stuck.suspend()
        assert "files open" in stuck.info().unsaveable
        assert "Unsaveable:" in cluster.ax("describe", "actor", "stuck").stdout

        with client.create() as other:
            assert other.exec(["echo", "ran"]).stdout == b"ran\n"
        assert stuck.shell().run("echo $kept").stdout == b"ram\n"
        stuck.write_file("note", "newest")
        generation = stuck.info().generation
        stuck.write_file("after", "")
        eventually(lambda: stuck.info().generation > generation)

        os.kill(worker_of(client, stuck).pid, signal.SIGKILL)
        eventually(lambda: stuck.info().rollbacks)
        stuck = client.get("stuck")
        assert stuck.read_file("note") == b"newest"
        reason = next(event.detail for event in stuck.events() if event.kind == "rolled-back")
        stuck.rollback(reason.split()[-1])
        assert stuck.shell().run("echo $kept; cat note").stdout == b"ram\nold\n"

        stuck.suspend()
        job = client.create(
            "job", command=["sh", "-c", "echo ran >> runs; until [ -e go ]; do sleep 0.1; done; exit 7"]
        )
        make_unsaveable(client, job)
        job.write_file("go", "")
        eventually(lambda: job.info().exit_code == 7)
        os.kill(worker_of(client, job).pid, signal.SIGKILL)
        eventually(lambda: job.info().rollbacks)
        job = client.get("job")
        assert job.exec(["sh", "-c", "sleep 0.3; cat runs"]).stdout == b"ran\n"
        job.suspend()
        assert job.info().exit_code == 7

        with ThreadPoolExecutor() as pool, client.create() as queued:
            holding = pool.submit(stuck.exec, ["sh", "-c", "touch held; until [ -e go ]; do sleep 0.1; done"])
            eventually(lambda: stuck.exec(["test", "-e", "held"]).exit_code == 0)
            waiting = pool.submit(queued.exec, ["true"])
            eventually(lambda: "1 in a call" in queued.info().waiting)
            stuck.write_file("go", "")
            assert (holding.result().exit_code, waiting.result().exit_code) == (0, 0)


def test_sandboxes_get_less_cpu_than_their_worker(client):
    with client.create() as box:
        box.exec(["true"])
        worker = psutil.Process(worker_of(client, box).pid)
        running = sandbox_of(client, box)
        assert min(each.nice() for each in (running, *running.children())) > worker.nice()


@pytest.mark.parametrize("call", ["exec", "shell", "wait", "write"])
def test_a_call_in_progress_finishes_after_another_callers_suspend(client, call):
    script, suspended = "touch began; sleep 1; echo done", threading.Event()

    def slowly():
        yield b"do"
        box.exec(["touch", "began"])
        suspended.wait(60)
        yield b"ne\n"

    pieces = slowly()
    calls = {
        "exec": lambda: box.exec(["sh", "-c", script], timeout=30).stdout,
        "shell": lambda: box.shell().run(script, timeout=30).stdout,
        "wait": lambda: box.start(["sh", "-c", script]).wait().stdout,
        "write": lambda: (
            box.write_file("file", SimpleNamespace(read=lambda _: next(pieces, b""))),
            box.read_file("file"),
        )[1],
    }
    with client.create() as box, ThreadPoolExecutor() as pool:
        running = pool.submit(calls[call])
        eventually(lambda: box.exec(["test", "-e", "began"]).exit_code == 0)
        box.suspend()
        suspended.set()
        assert running.result(60) == b"done\n"


def test_a_request_on_an_open_tunnel_wakes_a_suspended_actor(cluster, client, atespace):
    box = client.create(command=["python3", "-c", ECHO], port=7000)
    with Command(cluster, atespace) as ax, ax.background("tunnel", "actor", box.name, "0:7000") as tunnel:
        port = int(tunnel.stdout.readline().split(b"127.0.0.1:")[1].split()[0])
        with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
            for word in (b"one", b"two", b"three"):
                connection.sendall(word)
                assert connection.recv(100) == word
                box.suspend()


def test_ssh_says_that_its_task_was_suspended_and_goes_on_after_a_resume(cluster, atespace):
    with Command(cluster, atespace) as ax:
        ax("apply", "-f", "-", input=task("t", "sleep", "600", debug=True))
        ax("watch", "task", "t")
        with ax.terminal("ssh", "t") as terminal:
            terminal.type("kept=ye; echo ${kept}p\n")
            terminal.expect("yep")
            ax("suspend", "task", "t")
            terminal.expect("t was suspended")
            terminal.type("echo ${kept}s\n")
            time.sleep(0.5)
            assert ax.json("get", "task", "t")["status"]["phase"] == "Suspended"
            ax("resume", "task", "t")
            terminal.expect("yes")


def test_a_delete_that_meets_a_checkpoint_still_sends_sigterm(client):
    script = (
        "trap 'echo terminated; exit' TERM; head -c 100M /dev/urandom > /tmp/x; echo ready; sleep 600 & wait"
    )
    box = client.create(command=["sh", "-c", script])
    box.resume()
    eventually(lambda: b"ready" in box.logs())
    with ThreadPoolExecutor() as pool:
        lines = box.follow_logs()
        next(lines)
        followed = pool.submit(b"".join, lines)
        checkpoint = pool.submit(box.checkpoint)
        time.sleep(0.1)
        box.delete()
        checkpoint.exception()
        assert b"terminated" in followed.result(60)
