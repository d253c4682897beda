"""Registries that are not on loopback by name, reached through a proxy that leads only to our own."""

import select
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest

from substrate.errors import ImageError
from substrate.images import ImageCache
from substrate.images.pulling import pull
from substrate.provision.programs import conda_program
from tests.support.registry import build_image, layer, run_registry

NAME = "registry.test"


@contextmanager
def proxy_to(registry, monkeypatch):
    """Yields the request lines that the proxy saw."""
    seen = []

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            seen.append(self.request.recv(65536).partition(b"\r\n")[0].decode())
            with socket.create_connection(registry.host.split(":")) as upstream, suppress(OSError):
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                peers = {self.request: upstream, upstream: self.request}
                while (ready := select.select(peers, [], [], 10)[0]) and (data := ready[0].recv(65536)):
                    peers[ready[0]].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        for name in ("HTTPS_PROXY", "HTTP_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_address[1]}")
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        try:
            yield seen
        finally:
            server.shutdown()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    conda_program("skopeo", "skopeo")  # Before the proxy is in the way.
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    return ImageCache(tmp_path / "cache")


def test_https_goes_through_the_proxy_and_trusts_only_known_authorities(cache, tmp_path, monkeypatch):
    openssl = conda_program("openssl", "openssl")
    options = f"req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=DNS:{NAME}"
    pem = tmp_path / "tls.pem"
    pem.write_bytes(subprocess.check_output([openssl, *options.split(), "-keyout", "-"]))
    with run_registry(tmp_path, tls=pem) as registry, proxy_to(registry, monkeypatch) as seen:
        registry.push("app", build_image([layer({"file": b"secure"})]))
        with pytest.raises(ImageError, match="unknown authority"):
            pull(cache, f"{NAME}/app")
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        assert (pull(cache, f"{NAME}/app").rootfs / "file").read_bytes() == b"secure"
    assert set(seen) == {f"CONNECT {NAME}:443 HTTP/1.1"}


def test_plain_http_is_never_tried(cache, tmp_path, monkeypatch):
    with run_registry(tmp_path) as registry, proxy_to(registry, monkeypatch) as seen:
        registry.push("app", build_image([layer({"file": b""})]))
        with pytest.raises(ImageError, match="only a loopback registry may use plain HTTP"):
            pull(cache, f"{NAME}/app")
    assert set(seen) == {f"CONNECT {NAME}:443 HTTP/1.1"}
