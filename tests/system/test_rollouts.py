"""What a researcher relies on when branching a sandbox."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.support.programs import eventually

IN_RAY_TASKS = """
import sys
from pathlib import Path
import substrate
from substrate.cluster.ray_runtime import RayRuntime

runtime = RayRuntime(Path(sys.argv[1]))
runtime.start()
import ray

@ray.remote
def episode(child, word):
    return child.exec(["sh", "-c", 'cat greeting; echo " $0"', word]).stdout.decode()

with substrate.connect(atespace=sys.argv[2]) as client, client.create() as box:
    box.write_file("greeting", "hello")
    print(*ray.get([episode.remote(child, word) for child, word in zip(box.fork(2), "ab")]), sep="", end="")
runtime.stop()
"""


def test_handles_work_in_ray_tasks(cluster, client, tmp_path):
    command = [sys.executable, "-c", IN_RAY_TASKS, tmp_path / "ray", client.atespace]
    done = subprocess.run(command, env=cluster.environ, capture_output=True, text=True)
    assert done.stdout == "hello a\nhello b\n", done.stderr


def test_a_thousand_children_add_no_data_outlive_their_parent_and_know_who_they_are(cluster, client):
    def packs():
        return {path.name for path in (cluster.home / "store" / "packs").rglob("*") if path.is_file()}

    parent = client.create(persist=["/testbed"])
    parent.write_file("/testbed/shared", "from the parent")
    parent.suspend()
    before = packs()
    first, *_, last = parent.fork(1000, labels={"brood": "big"})
    assert len(packs() - before) <= 2  # Collection may repack meanwhile.
    parent.delete()
    first.write_file("/testbed/shared", "changed")
    first.suspend()
    assert (first.read_file("/testbed/shared"), last.read_file("/testbed/shared")) == (
        b"changed",
        b"from the parent",
    )
    identity = last.exec(["sh", "-c", "curl -sS $AX_METADATA_URL/metadata/v1alpha1/actor"])
    assert json.loads(identity.stdout)["name"] == last.name
    assert client.delete_actors({"brood": "big"}) == 1000


def test_a_parkable_command_outlives_a_suspend_and_a_log_can_be_followed(client):
    job = client.create(command=["sh", "-c", "echo one; until [ -e go ]; do sleep 0.1; done; echo two"])
    job.resume()
    eventually(lambda: job.logs() == b"one\n")
    with ThreadPoolExecutor(1) as caller:
        script = "touch began; until [ -e go ]; do sleep 0.1; done; echo on"
        done = caller.submit(job.exec, ["sh", "-c", script], parkable=True)
        eventually(lambda: job.exec(["test", "-e", "began"]).exit_code == 0)
        job.suspend()
        job.write_file("go", "")
        assert done.result().stdout == b"on\n"
    assert b"".join(job.follow_logs()) == b"one\ntwo\n"
    assert job.info().exit_code == 0
