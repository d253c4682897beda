"""Traffic into and out of a sandbox."""

import ipaddress
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import e2b
import httpx
import pytest

from ax_api.e2b.network import Network, egress_rules
from substrate.model import egress_rules as rules
from tests.support.programs import eventually

SERVER = r"""
import json
from http.server import *
class Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        self.send_response(200)
        self.end_headers()
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.wfile.write(json.dumps([self.path, body, headers]).encode())
    def do_GET(self):
        self.wfile.write(b"HTTP/1.1 101 Go\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n")
        self.wfile.write(self.rfile.readline().upper())
ThreadingHTTPServer(("127.0.0.1", 3000), Echo).serve_forever()
"""


def test_a_host_reaches_its_port_and_gets_none_of_our_tokens(e2b_env):
    sandbox = e2b.Sandbox.create(network={"allow_public_traffic": False})
    sandbox.files.write("server.py", SERVER)
    sandbox.commands.run("python3 server.py", background=True, timeout=0)
    url, token = os.environ["E2B_SANDBOX_URL"], {"e2b-traffic-access-token": sandbox.traffic_access_token}
    assert sandbox.get_host(3000) == f"3000-{sandbox.sandbox_id}.{os.environ['E2B_DOMAIN']}"

    def post(port, headers):
        return httpx.post(
            f"{url}/a%2Fb?c=d", content="sent", headers={"host": sandbox.get_host(port)} | headers
        )

    eventually(lambda: post(3000, token).is_success)
    ours = {"x-access-token": sandbox._envd_access_token, "x-api-key": os.environ["E2B_API_KEY"]} | token
    path, body, headers = post(3000, ours | {"own": "kept", "ate-target-port": "7979"}).json()
    assert (path, body, headers["own"], headers["host"]) == (
        "/a%2Fb?c=d",
        "sent",
        "kept",
        sandbox.get_host(3000),
    )
    assert (headers.keys() & {*ours, "ate-token"}, headers["ate-target-port"]) == (set(), "3000")
    by_header = token | {"e2b-sandbox-id": sandbox.sandbox_id, "e2b-sandbox-port": "3000"}
    assert httpx.post(url, headers=by_header).json()[0] == "/"
    assert (post(3000, {}).status_code, post(7979, token).status_code) == (403, 403)
    assert "port is not open" in post(3001, token).json()["message"]

    upgrade = token | {"host": sandbox.get_host(3000), "connection": "Upgrade", "upgrade": "websocket"}
    with httpx.stream("GET", url, headers=upgrade) as reply:
        assert reply.status_code == 101
        reply.extensions["network_stream"].write(b"both ways\n")
        assert reply.extensions["network_stream"].read(100, 60) == b"BOTH WAYS\n"

    sandbox.pause()
    assert (post(3000, token).status_code, httpx.get(url, headers=upgrade).status_code) == (502, 502)


def test_rules_change_while_it_runs(e2b_env):
    class Hello(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hello) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        sandbox = e2b.Sandbox.create(allow_internet_access=False)
        fetch = (
            f"curl -s -m 20 -o /dev/null -w '%{{http_code}}' {rules.HOST_LOOPBACK}:{server.server_port}; true"
        )
        assert sandbox.commands.run(fetch).stdout != "204"
        sandbox.update_network({"allow_out": [rules.HOST_LOOPBACK], "deny_out": ["0.0.0.0/0"]})
        assert sandbox.commands.run(fetch).stdout == "204"
        assert sandbox.get_info().network["allow_out"] == [rules.HOST_LOOPBACK]
        sandbox.update_network({"deny_out": ["0.0.0.0/0"]})
        assert sandbox.commands.run(fetch).stdout != "204"
        server.shutdown()


@pytest.mark.parametrize(
    ("allow", "deny", "internet", "host", "address", "passes"),
    [
        ([], [], None, "example.com", "8.8.8.8", True),
        ([], [], None, "example.com", "10.0.0.1", False),
        (["0.0.0.0/0"], [], None, "10.0.0.1", "10.0.0.1", False),
        ([], [], False, "example.com", "8.8.8.8", False),
        ([], ["0.0.0.0/0"], None, "example.com", "2001:4860::1", False),
        (["*.example.com"], ["0.0.0.0/0"], None, "a.example.com", "8.8.8.8", True),
        (["*.example.com"], ["0.0.0.0/0"], None, "example.org", "8.8.8.8", False),
        ([], ["8.8.8.0/24"], None, "8.8.8.8", "8.8.8.8", False),
        ([], ["8.8.8.0/24"], None, "example.com", "8.8.8.8", False),
        ([], ["8.8.8.0/24"], None, "example.com", "64:ff9b::8.8.8.8", False),
        ([], ["8.8.8.0/24"], None, "example.com", "8.8.4.4", True),
        (["8.8.8.8"], ["8.8.8.0/24"], None, "example.com", "8.8.8.8", True),
        (["*.example.com"], ["8.8.8.0/24"], None, "a.example.com", "8.8.8.8", True),
    ],
)
def test_settings_become_rules_that_decide_as_e2b_does(allow, deny, internet, host, address, passes):
    parsed = rules.parse_rules(egress_rules(Network(allow, deny), internet))
    try:
        rules.require_match(parsed, host, 443)
        rules.check_address(parsed, host, 443, ipaddress.ip_address(address), False)
    except rules.Refused:
        assert not passes
    else:
        assert passes
