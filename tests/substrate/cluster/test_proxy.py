"""The embedded cluster's proxy, and the secrets of a joined one."""

import os
import signal
from unittest.mock import AsyncMock, Mock

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from bench.chaos.rig import proxies_of
from substrate import errors
from substrate.cluster.proxy.secrets import LeadersSecrets
from substrate.proto.control_pb2 import SecretKey
from tests.substrate.proxy.outbound.rig import HOST, Rig, accept, greet, listening, python, serving
from tests.support.programs import eventually

HOLD = """
import socket, sys
try:
    line = socket.create_connection((sys.argv[1], int(sys.argv[2])))
    line.sendall(b"hello")
    print(line.recv(9))
except ConnectionError:
    print("reset")
"""


def metric(cluster, name, **labels):
    text = httpx.get(f"http://{cluster.addresses['metrics']}/metrics", trust_env=False).text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def test_a_proxy_that_dies_resets_only_its_own_connections_and_is_started_again(cluster, client):
    (proxy,) = proxies_of(cluster.process.pid)
    lost = metric(cluster, "ax_proxies_lost_total")
    with listening() as (listener, port), serving(greet) as other_port:
        actor = client.create(command=["python3", "-m", "http.server", "8080"], port=8080, egress=[HOST])
        assert actor.request("GET", "/").status_code == 200
        command = actor.start(["python3", "-c", HOLD, HOST, str(port)])
        with accept(listener) as held:
            assert held.recv(9) == b"hello"
            assert held.getpeername() in [each.laddr for each in proxy.net_connections()]
            assert metric(cluster, "ax_proxy_connections", direction="outbound") >= 1
            assert metric(cluster, "ax_held_connections") >= 1
            assert metric(cluster, "ax_proxy_requests_total", proxy="proxy") >= 1

            os.kill(proxy.pid, signal.SIGKILL)
            assert command.wait().stdout == b"reset\n"
            assert python(actor, HOLD, HOST, other_port).startswith("b'HTTP")
    assert actor.request("GET", "/").status_code == 200
    assert actor.info().rollbacks == 0
    assert metric(cluster, "ax_proxies_lost_total") == lost + 1
    eventually(lambda: metric(cluster, "ax_proxies", condition="ready") == 1)


def test_no_port_of_the_server_or_the_proxy_can_be_reached(cluster, client):
    processes = [psutil.Process(cluster.process.pid), *proxies_of(cluster.process.pid)]
    listeners = (each for process in processes for each in process.net_connections("tcp"))
    ports = {each.laddr.port for each in listeners if each.status == psutil.CONN_LISTEN}
    assert len(ports) >= 5  # API, router, E2B, metrics, and the leader's for its peers.
    actor = client.create(egress=[HOST])
    for port in ports:
        assert python(actor, HOLD, HOST, port) == "reset\n"
    rig = Rig(client)
    expected = {f"{HOST}:{port}" for port in ports}
    eventually(
        lambda: {each.destination for each in rig.call("GetActor", rig.ref(actor)).usage.refusals} == expected
    )


async def test_a_mounted_secret_follows_the_leader_and_holds_while_there_is_none():
    leader = Mock(is_linked=True, call=AsyncMock(side_effect=["old", "new", errors.NotFound("gone"), "back"]))
    secrets, source = LeadersSecrets(Mock(), b"key", leader), SecretKey(name="model", key="key")
    assert [await secrets.text("a", source) for _ in range(2)] == ["old", "new"]

    leader.is_linked, leader.wait_for_contact = False, AsyncMock()
    assert await secrets.text("a", source) == "new"
    leader.wait_for_contact.side_effect = errors.Unavailable("cut off")
    with pytest.raises(errors.Unavailable):
        await secrets.text("a", source)

    leader.is_linked = True
    with pytest.raises(errors.NotFound):
        await secrets.text("a", source)
    leader.is_linked = False
    assert await secrets.text("a", source) == "back"
