"""Address literals, on a cluster whose dialer is a fake that leads every address to loopback."""

import os

from bench.chaos.rig import proxies_of
from tests.substrate.proxy.outbound.rig import Rig, accept, greet, listening, python, serving
from tests.substrate.proxy.outbound.test_tunnel import printed
from tests.support.cluster import Cluster

FAKE_DIALER = """
import asyncio, os
open(os.path.join(os.path.dirname(__file__), f"faked-{os.getpid()}"), "w").close()
connect = asyncio.open_connection
asyncio.open_connection = lambda host, port, **options: connect("127.0.0.1", port, **options)
"""
FETCH = """
import socket, sys
family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
own = socket.create_server(("", int(sys.argv[2])), family=family)
try:
    sock = socket.create_connection((sys.argv[1], int(sys.argv[2])), 30)
    sock.send(b"?")
    print(sock.recv(99)[-7:].decode())
except ConnectionResetError:
    print("reset")
"""


def test_literals_follow_the_rules_and_are_held_across_a_suspend(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAKE_DIALER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with (
        Cluster(tmp_path / "home", workers=1) as cluster,
        cluster.connect() as client,
        serving(greet) as port,
        listening() as (listener, held),
    ):
        (proxy,) = proxies_of(cluster.process.pid)
        assert (tmp_path / f"faked-{proxy.pid}").exists(), "the proxy would dial real addresses"
        rig, actor = Rig(client), client.create()
        actor.resume()
        rig.grant(actor, egress=["198.51.100.0/25"])
        for address in ("198.51.100.7", "198.51.100.8"):
            assert python(actor, FETCH, address, port) == "outside\n"
            assert python(actor, FETCH, "198.51.100.200", port) == "reset\n"
            actor.suspend()
        assert [(each.rule, each.count) for each in actor.info().usage.refusals] == [
            (f"198.51.100.200:{port}", 2)
        ]

        waiter = rig.job(FETCH, "198.51.100.9", held, access={"egress": [f"198.51.100.9:{held}"]})
        with accept(listener) as connection:
            connection.recv(1)
            rig.park(waiter)
            connection.send(b"reply")
            assert printed(waiter, "reply") == ["reply"]

        # IPv6: a rule with a port, one without, and a small range.
        rules = [f"[2001:db8::1]:{port}", "2001:db8::2", f"[2001:db8:1::/126]:{port}", "2001:db8:2::/48"]
        rig.grant(actor, egress=rules)
        for _ in range(2):
            actor.suspend()
            for address in ("2001:db8::1", "2001:db8::2", "2001:db8:1::3"):
                assert python(actor, FETCH, address, port) == "outside\n"
        assert python(actor, FETCH, "2001:db8::1", held) == "reset\n"
        assert actor.info().usage.refusals[-1].rule == f"[2001:db8::1]:{held}"

        waiter = rig.job(FETCH, "2001:db8::9", held, access={"egress": ["2001:db8::9"]})
        with accept(listener) as connection:
            connection.recv(1)
            rig.park(waiter)
            connection.send(b"reply")
            assert printed(waiter, "reply") == ["reply"]

        # Its RAM image has sockets on addresses that no rule names any more.
        rig.grant(actor, egress=[])
        for _ in range(2):
            actor.suspend()
            assert python(actor, "print(1)") == "1\n"
        assert actor.info().rollbacks == 0
