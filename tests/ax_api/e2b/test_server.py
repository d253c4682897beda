"""The endpoint's process: when it runs, and what outlives it."""

import os
import ssl
import subprocess
import sys

import e2b
import httpx
import psutil
import pytest

from substrate import InvalidArgument
from substrate.model.settings import Settings
from tests.support.certificates import write_certificate
from tests.support.cluster import Cluster
from tests.support.e2b import variables
from tests.support.programs import alive, eventually, family

RECONNECT = """
import sys, e2b
sandbox, pid = e2b.Sandbox.connect(sys.argv[1]), int(sys.argv[2])
commands = sandbox.commands
commands.send_stdin(pid, "still here")
commands.close_stdin(pid)
print(commands.connect(pid).wait().stdout, sandbox.get_info().metadata, commands.run("echo -n $A").stdout)
"""


def endpoints(cluster):
    def is_endpoint(process):
        try:
            return "ax_api.e2b" in process.cmdline()
        except psutil.Error:
            return False

    return list(filter(is_endpoint, family(cluster.process.pid)))


def test_it_starts_on_demand_and_sandboxes_outlive_it_and_the_server(tmp_path, monkeypatch):
    def point(cluster):
        for name, value in variables(cluster).items():
            monkeypatch.setenv(name, value)

    with Cluster(tmp_path, workers=1, idle_timeout=1) as cluster, cluster.connect() as client:
        point(cluster)
        assert endpoints(cluster) == []
        sandbox = e2b.Sandbox.create(metadata={"kept": "yes"}, envs={"A": "1"})
        watcher = sandbox.files.watch_dir(".")
        sandbox.files.write("file", "content")
        signed = httpx.URL(sandbox.download_url("file"))
        eventually(lambda: client.get(sandbox.sandbox_id).info().tier == "stored")
        assert (sandbox.is_running(), sandbox.get_info().state) == (True, e2b.SandboxState.RUNNING)

        first = endpoints(cluster)
        max(first, key=lambda process: process.memory_info().rss).kill()
        eventually(lambda: not alive(first))
        assert watcher.get_new_events()[0].name == "file"
        cat = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
        last = endpoints(cluster)
    eventually(lambda: not alive(last))

    certificate = str(write_certificate(tmp_path / "certificate.pem"))
    monkeypatch.setenv("AX_CA_FILE", certificate)
    with Cluster(tmp_path, workers=1, tls_cert=certificate, tls_key=certificate) as cluster:
        point(cluster)
        moved = signed.copy_with(scheme="https", port=httpx.URL(os.environ["E2B_SANDBOX_URL"]).port)
        assert httpx.get(moved, verify=ssl.create_default_context(cafile=certificate)).text == "content"
        # In a new process, since the package reads whom to trust only once.
        command = [sys.executable, "-c", RECONNECT, sandbox.sandbox_id, str(cat.pid)]
        printed = subprocess.check_output(command, env=os.environ | {"SSL_CERT_FILE": certificate}, text=True)
        assert printed == "still here {'kept': 'yes'} 1\n"


def test_its_port_neither_clashes_with_another_clusters_nor_sends_keys_in_the_clear():
    assert Settings("home").e2b_address == "127.0.0.1:8002"
    assert Settings("home", router_listen="127.0.0.1:9001").e2b_address == "127.0.0.1:0"
    with pytest.raises(InvalidArgument, match="in the clear"):
        Settings("home", e2b_listen="0.0.0.0:8002").validate()
