"""Preview URLs, opened as a browser opens them: the name leads to loopback, and no header is ours."""

import json
import socket
from urllib.parse import quote, urlsplit

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidHandshake
from websockets.sync.client import connect

import substrate

SERVER = r"""
import base64, hashlib, json, socketserver

class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        if not self.rfile.readline():
            return
        lines = [line.decode().strip().split(": ", 1) for line in iter(self.rfile.readline, b"\r\n")]
        headers = {name.lower(): value for name, value in lines}
        if key := headers.get("sec-websocket-key"):
            digest = hashlib.sha1(key.encode() + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest()
            self.wfile.write(b"HTTP/1.1 101 Go\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n")
            self.wfile.write(b"Sec-WebSocket-Accept: %s\r\n\r\n" % base64.b64encode(digest))
            while self.rfile.read(6):  # An empty message.
                self.wfile.write(b"\x81%c%s" % (len(headers["origin"]), headers["origin"].encode()))
        else:
            self.wfile.write(b"HTTP/1.0 302 Found\r\nLocation: http://localhost:8000/next\r\n\r\n")
            self.wfile.write(json.dumps(headers).encode())

socketserver.ThreadingTCPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""


def get(url, **headers):
    parts = urlsplit(url)
    return httpx.get(f"http://127.0.0.1:{parts.port}/", headers={"host": parts.netloc} | headers, timeout=120)


def websocket(url):
    sock = socket.create_connection(("127.0.0.1", urlsplit(url).port))
    return connect(url.replace("http", "ws", 1), sock=sock, origin=url, open_timeout=120, close_timeout=0)


def test_a_url_wakes_its_actor_opens_one_port_and_ends(cluster, client):
    box = client.create(command=["python3", "-c", SERVER], port=8000)
    url = box.url(8000)
    other = cluster.ax("-a", client.atespace, "url", box.name, 8000, "--ttl", "10m").stdout.strip()
    assert url != other and urlsplit(url).hostname.endswith(".localhost")

    reply = get(url, origin=other, referer=f"{url}/page", cookie=f"back={quote(url, safe='')}")
    assert (reply.headers["ate-tier"], reply.headers["location"]) == ("new", f"{url[5:]}/next")
    assert (reply.json()["host"], reply.json()["referer"]) == ("localhost:8000", "http://localhost:8000/page")
    assert not any(each[12:68] in json.dumps(reply.json()) for each in (url, other))
    assert get(url.replace("8000-", "8001-", 1)).status_code == 401
    assert get(url[:12] + "ab"[url[12] == "a"] + url[13:]).status_code == 401

    with websocket(other) as held:
        box.suspend()
        held.send("")
        assert held.recv(120) == "http://localhost:8000"
        short = box.url(8000, ttl=2)
        # A very slow machine refuses even the handshake.
        with pytest.raises((ConnectionClosed, InvalidHandshake)), websocket(short) as expiring:
            expiring.recv(120)
        assert (get(short).status_code, get(short).text) == (401, "this preview URL has expired\n")
        box.delete()
        with pytest.raises(ConnectionClosed):
            held.recv(120)
    client.create(box.name, command=["python3", "-c", SERVER], port=8000)
    assert get(url).status_code == 404


def test_a_url_ends_with_the_token_that_made_it(cluster, client):
    box, place = client.create(command=["python3", "-c", SERVER], port=8000), ("-a", client.atespace)

    def new_url():
        token = cluster.ax("token", "create", "sharer", *place).stdout.strip()
        with substrate.connect(cluster.endpoint.server, token=token, atespace=client.atespace) as own:
            return own.get(box.name).url(8000)

    with websocket(url := new_url()) as held:
        cluster.ax("token", "revoke", "sharer", *place)
        with pytest.raises(ConnectionClosed):
            held.recv(120)
    assert [get(each).status_code for each in (new_url(), box.url(8000), url)] == [302, 302, 401]


def test_what_gets_no_url(client):
    box = client.create()
    with pytest.raises(substrate.PermissionDenied, match="metadata"):
        box.url(7979)
    for port, ttl in [(0, "1h"), (70000, "1h"), (80, 0), (80, None), (80, "31d")]:
        with pytest.raises(substrate.InvalidArgument):
            box.url(port, ttl)
