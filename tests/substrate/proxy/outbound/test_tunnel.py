"""Connections that outlive a suspend, and those that must not."""

import hashlib
import random
import select
import socket
import threading
import time
from contextlib import ExitStack, closing

import pytest
from websockets.sync.client import connect
from websockets.sync.server import serve

from ax_api.demo.agents import python_packages
from tests.substrate.proxy.outbound.rig import (
    HOST,
    accept,
    greet,
    is_parked,
    listening,
    output,
    python,
    serving,
)
from tests.support.programs import eventually
from tests.support.relay import Relay

ANYWHERE = {"egress": [HOST]}
PRELUDE = f"import socket, sys; sock = socket.create_connection(({HOST!r}, int(sys.argv[1])))\n"
PRINTER = f"""{PRELUDE}
sock.send(b"request")
try:
    while data := sock.recv(100):
        print(data.decode())
    print("end")
except ConnectionResetError:
    print("reset")
"""


def printed(actor, last):
    eventually(lambda: last in actor.logs().decode().split())
    return actor.logs().decode().split()


def test_tls_survives_moves_in_both_directions_with_no_byte_lost(rig, tls):
    source = f"""{PRELUDE}
import ssl
sock = ssl.create_default_context(cadata=sys.argv[2]).wrap_socket(sock, server_hostname={HOST!r})
while data := sock.recv(65536):
    sock.sendall(data)
"""
    data, echoed = random.Random(1).randbytes(4 << 20), bytearray()
    with listening() as (listener, port):
        actor = rig.job(source, port, tls[1], access=ANYWHERE)
        with tls[0].wrap_socket(accept(listener), server_side=True) as connection:
            for start in range(0, len(data), 1 << 20):
                for at in range(start, start + (1 << 20), 1 << 18):
                    connection.sendall(data[at : at + (1 << 18)])
                    if at == start:
                        rig.move(actor)
                    while len(echoed) < at + (1 << 18):
                        echoed += connection.recv(1 << 20)
    assert echoed == data and actor.info().generation >= 4


def test_buffers_are_bounded_and_a_half_closed_connection_waits_for_a_resume(rig):
    source = f"""{PRELUDE}
import hashlib
sock.sendall(b"request"), sock.shutdown(socket.SHUT_WR)
print(hashlib.file_digest(sock.makefile("rb"), "sha256").hexdigest())
"""
    block, sent, digest = random.Random(2).randbytes(1 << 16), 0, hashlib.sha256()
    with listening() as (listener, port):
        actor = rig.job(source, port, access=ANYWHERE)
        with accept(listener) as connection:
            assert connection.makefile("rb").read() == b"request"
            actor.suspend()
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
            connection.settimeout(1.5)
            with pytest.raises(TimeoutError):
                while sent < 32 << 20:
                    sent += (count := connection.send(block))
                    digest.update(block[:count])
            assert is_parked(actor)
            actor.resume()
    printed(actor, digest.hexdigest())


def test_a_download_that_outruns_its_reader_loses_nothing_in_a_move(rig):
    source = f"""{PRELUDE}
import hashlib, os, time
print("waiting", flush=True)
while not os.path.exists("/tmp/go"):
    time.sleep(0.02)
print(hashlib.file_digest(sock.makefile("rb"), "sha256").hexdigest())
"""
    data = memoryview(random.Random(3).randbytes(48 << 20))
    with listening() as (listener, port):
        actor = rig.job(source, port, access=ANYWHERE)
        with accept(listener) as connection:
            printed(actor, "waiting")
            sent = 0
            while select.select([], [connection], [], 0.3)[1]:  # Until the buffers on the way are full.
                sent += connection.send(data[sent : sent + (1 << 16)])
                assert sent < len(data)
            rig.move(actor)
            actor.write_file("/tmp/go", b"")
            connection.sendall(data[sent:])
    printed(actor, hashlib.sha256(data).hexdigest())


def test_data_and_a_close_each_wake_a_parked_actor(rig):
    with listening() as (listener, port):
        actor = rig.job(PRINTER, port, access=ANYWHERE)
        with accept(listener) as connection:
            connection.recv(100)
            rig.park(actor)
            connection.send(b"reply")
            printed(actor, "reply")
            rig.park(actor)
    assert printed(actor, "end") == ["reply", "end"]
    assert [event.detail.split()[0] for event in actor.events() if event.kind == "woke"] == [
        "request",
        "poke",
        "poke",
    ]


def test_a_trickle_does_not_wake_an_actor_for_each_piece(rig):
    with listening() as (listener, port):
        actor = rig.job(PRINTER, port, access=ANYWHERE)
        with accept(listener) as connection:
            connection.recv(100)
            for _ in range(30):
                if actor.info().state == "Running":
                    rig.park(actor)
                connection.send(b".")
                time.sleep(0.2)
            parks = actor.info().generation
    assert "".join(printed(actor, "end")) == "." * 30 + "end"
    assert parks <= 5


def test_a_fork_and_a_rollback_reset_the_connection_and_replay_nothing(rig):
    with listening() as (listener, port):
        actor = rig.job(PRINTER, port, access=ANYWHERE)
        with accept(listener) as connection:
            assert connection.recv(100) == b"request"
            mark = actor.checkpoint()
            (fork,) = actor.fork(1)
            assert printed(fork, "reset") == ["reset"]
            connection.send(b"reply")
            printed(actor, "reply")
            actor.rollback(mark)
            with pytest.raises(ConnectionResetError):
                connection.recv(100)
        assert printed(actor, "reset") == ["reset"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_an_actors_own_time_out_fires_at_its_next_timer_wake(rig):
    source = f"{PRELUDE}sock.settimeout(2)\ntry: sock.recv(1)\nexcept TimeoutError: print('late')"
    with listening() as (listener, port):
        actor = rig.job(source, port, access=ANYWHERE)
        with accept(listener):
            others = [rig.client.create() for _ in range(4)]
            for other in others:
                other.resume()
            eventually(lambda: actor.info().generation)
            others[-1].delete()
            assert printed(actor, "late") == ["late"]


def test_idle_websockets_in_both_directions_pin_no_slot(cluster, rig):
    """Six actors on four slots, each relaying between an inbound and an outbound WebSocket."""
    source = f"""
import sys; sys.path.append("/workspace/packages")
from websockets.sync.client import connect
from websockets.sync.server import serve
def relay(inbound):
    with connect("ws://{HOST}:" + sys.argv[1], ping_interval=None) as outbound:
        for message in inbound:
            outbound.send(message), inbound.send(outbound.recv())
serve(relay, "", 8080, ping_interval=None).serve_forever()
"""

    def shout(connection):
        for message in connection:
            connection.send(message.upper())

    with serve(shout, "127.0.0.1", 0, ping_interval=None) as outside, ExitStack() as opened:
        threading.Thread(target=outside.serve_forever, daemon=True).start()
        first = rig.client.create(egress=[HOST])
        output(first, "tar", "-x", "--no-same-owner", stdin=python_packages("websockets").read_bytes())
        first.start(["python3", "-c", source, str(outside.socket.getsockname()[1])])
        eventually(lambda: first.exec(["sh", "-c", ": <>/dev/tcp/127.0.0.1/8080"]).exit_code == 0)
        actors, sockets = [first, *first.fork(5)], []
        for actor in actors:
            target = f"{rig.client.atespace}/{actor.name}"
            headers = {
                "ate-target-actor": target,
                "ate-target-port": "8080",
                "ate-token": cluster.endpoint.token,
            }
            url = f"ws://{cluster.addresses['router']}"
            sockets.append(
                opened.enter_context(
                    connect(url, additional_headers=headers, ping_interval=None, open_timeout=60, proxy=None)
                )
            )
        for word in ("one", "two"):
            for number, each in enumerate(sockets):
                each.send(f"{word} {number}")
            assert [each.recv(60) for each in sockets] == [f"{word.upper()} {number}" for number in range(6)]
        assert sum(event.detail.startswith("poke") for actor in actors for event in actor.events()) >= 2


def test_a_chain_of_actors_that_call_each_other_is_longer_than_the_pool(cluster, client):
    """Each holds its caller's request while it calls the next, through a balancer in front of the router."""
    source = """
import http.server, os, urllib.request
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        _, callee, *rest = self.path.split("/")
        body = b"end"
        if callee:
            headers = {"ate-target-actor": os.environ["SPACE"] + callee, "ate-token": os.environ["TOKEN"]}
            asked = urllib.request.Request(os.environ["URL"] + "/".join(rest), headers=headers)
            body = callee.encode() + b" " + urllib.request.urlopen(asked).read()
        self.send_response(200), self.end_headers(), self.wfile.write(body)
http.server.HTTPServer(("", 8080), Handler).serve_forever()
"""
    with closing(Relay(f"//{cluster.addresses['router']}")) as balancer:
        url = balancer.url.replace("127.0.0.1", HOST)
        env = {"SPACE": f"{client.atespace}/", "TOKEN": cluster.endpoint.token, "URL": f"{url}/"}
        command = ["python3", "-c", source]
        client.create_template("link", command=command, port=8080, env=env, egress=[HOST], golden=True)
        first, *_ = [client.create(name, template="link") for name in "abcdef"]
        assert first.request("GET", "/b/c/d/e/f").text == "b c d e f end"
    assert first.info().generation > 0


def test_many_connections_over_many_cycles_never_hang(client):
    """The narrow range of ports makes new connections meet the remains of old ones."""
    source = f"""
import socket, sys
open("/proc/sys/net/ipv4/ip_local_port_range", "w").write("20000 20299")
for number in range(40):
    with socket.create_connection(({HOST!r}, int(sys.argv[1])), 20) as sock:
        sock.send(b"?")
        if number % 2:
            sock.shutdown(socket.SHUT_WR)
        print(sock.makefile("rb").read()[-7:].decode())
"""
    with serving(greet) as port:
        actor = client.create(egress=[f"{HOST}:{port}"])
        for _ in range(8):
            assert python(actor, source, port).split() == ["outside"] * 40
            actor.suspend()
