import socket
import time
from contextlib import contextmanager

import httpx
import pytest

from bench.locust import runner
from bench.locust.programs import Expected, WrongState
from bench.seaweed import free_ports
from tests.support.programs import eventually, family


@contextmanager
def locust(cluster, atespace, samples, *arguments):
    process = runner.start(cluster.endpoint, samples, ("--atespace", atespace, *arguments))
    try:
        yield process
    finally:
        process.terminate()  # A shell's background jobs ignore SIGINT.
        try:
            process.wait(120)
        finally:
            for each in family(process.pid) if process.poll() is None else ():
                each.kill()
            print(samples.with_suffix(".log").read_text())


def assert_nothing_is_left(cluster, client):
    eventually(lambda: not client.actors() and not client.templates(), 120)
    eventually(lambda: "locust-" not in cluster.ax("get", "tasks", "--atespace", client.atespace).stdout)


def test_every_user_class_runs_headless_in_several_processes(cluster, client, atespace, tmp_path):
    samples, (port,) = tmp_path / "samples", free_ports(1)
    options = (
        f"--headless --processes 2 --master-bind-port {port} --master-port {port} -u 5 -r 5 --period 0.5"
    )
    sizes = "--heap-mib 8 --churn-mib 1 --actors-per-user 2 --suspend-after-reply"
    wanted = {
        ("SuspendResume", "resume", "cached"),
        ("SuspendResume", "request", "running"),
        ("WakeByRequest", "request", "cached"),
        ("MemoryHeavy", "request", "cached"),
        ("PythonActor", "resume", "cached"),
        ("PythonActor", "call", "running"),
        ("TaskLifeCycle", "delete", "running"),
    }

    def is_done():
        seen = runner.read(samples)
        assert process.poll() is None and [sample for sample in seen if sample.failure] == []
        return wanted <= {(sample.user, sample.operation, sample.tier) for sample in seen}

    with locust(cluster, atespace, samples, *options.split(), *sizes.split()) as process:
        eventually(is_done, 120)
        time.sleep(7)  # Its processes report to the one that prints every 3 s.
    assert process.returncode == 0
    assert "MemoryHeavy: gvisor, cached" in samples.with_suffix(".log").read_text()
    assert_nothing_is_left(cluster, client)


def test_the_web_page_runs_a_test_and_shows_a_wrong_state_as_a_failure(cluster, client, atespace, tmp_path):
    samples, (port,) = tmp_path / "samples", free_ports(1)

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (
        locust(cluster, atespace, samples, "--web-port", port, "--period", 0.1, "PythonActor"),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as web,
    ):
        eventually(is_listening)
        assert "heap_mib" in web.get("/").text.replace("-", "_")
        form = {"user_count": 1, "spawn_rate": 1, "host": cluster.endpoint.server}
        assert web.post("/swarm", data=form).json()["success"]
        eventually(lambda: any(sample.operation == "call" for sample in runner.read(samples)))
        client.actors()[0].call.visit("not from locust")
        (error,) = eventually(lambda: web.get("/stats/requests").json()["errors"])
        assert (error["name"], error["occurrences"]) == ("PythonActor: python, running", 1)
        assert "wrong count and journal" in error["error"]
        assert web.post("/stop").json()["success"]
        assert_nothing_is_left(cluster, client)
    assert "web interface at http://127.0.0.1:" in samples.with_suffix(".log").read_text()


@pytest.mark.parametrize("damage", [{"secret": "other"}, {"count": 1}, {"journal": "b"}])
def test_each_part_of_the_state_is_checked(damage):
    expected = Expected()
    expected.check({"secret": "s", "count": 1, "journal": "a"}, "a")
    with pytest.raises(WrongState, match=next(iter(damage))):
        expected.check({"secret": "s", "count": 2, "journal": "ab"} | damage, "b")


def test_a_damaged_heap_is_a_wrong_state():
    with pytest.raises(WrongState, match="intact"):
        Expected().check({"secret": "s", "count": 1, "intact": False})
