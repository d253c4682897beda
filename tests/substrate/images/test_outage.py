"""A tag whose image is cached, while its registry is down, limits us, or refuses us."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from redis.asyncio import Redis

from snapshot import Repository, open_store
from substrate.errors import ImageError
from substrate.images import ImageCache, pulling
from substrate.images.pulling import pull
from substrate.provision.programs import conda_program
from substrate.storage import images as stored
from substrate.storage.catalog import RedisCatalog
from tests.support.registry import build_image, layer, run_registry

IMAGE = build_image([layer({"file": b"one"})])


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    conda_program("skopeo", "skopeo")
    return ImageCache(tmp_path / "cache")


@contextmanager
def answering(host, status):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/v2/" else status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", int(host.rpartition(":")[2])), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def test_an_outage_is_outlasted_and_a_refusal_is_obeyed(cache, tmp_path, monkeypatch):
    with run_registry(tmp_path) as registry:
        references = {status: registry.push(f"app:v{status}", IMAGE) for status in (401, 403, 404)}
        (image,) = {pull(cache, reference) for reference in references.values()}
    reports = []
    assert pull(cache, references[404], reports.append) == image and "cached" in reports[0]
    for unknown in ("app:other", "other:v404"):
        with pytest.raises(ImageError, match="connection refused"):
            pull(cache, f"{registry.host}/{unknown}")
    with monkeypatch.context() as patch:
        patch.setattr(pulling, "RECHECK_SECONDS", 0.5)
        for status in (429, 503):
            with answering(registry.host, status):
                assert pull(cache, references[404]) == image
    for status, reference in references.items():
        with answering(registry.host, status), pytest.raises(ImageError):
            pull(cache, reference)
        with pytest.raises(ImageError, match="connection refused"):
            pull(cache, reference)


async def test_a_server_asks_about_a_tag_once_in_a_while(cache, tmp_path, redis_url, monkeypatch):
    async with Redis.from_url(redis_url) as redis:
        repository = await Repository.open(
            open_store(str(tmp_path / "store")), RedisCatalog(redis), bytes(32)
        )
        images = stored.StoredImages(repository, redis, cache.directory)
        with run_registry(tmp_path) as registry:
            monkeypatch.setattr(stored, "TAG_SECONDS", 600)
            first = await images.add(reference := registry.push("app", IMAGE))
            registry.push("app", newer := build_image([layer({"file": b"two"})]))
            assert await images.add(reference) == first
            monkeypatch.setattr(stored, "TAG_SECONDS", 0)
            assert (second := await images.add(reference)) != first
        monkeypatch.setattr(stored, "TAG_SECONDS", 600)
        assert await images.add(IMAGE.save(tmp_path / "file.tar")) == first
        assert await images.add(newer.save(tmp_path / "file.tar")) == second
