import json
import os
import subprocess

import pytest

from bench.seaweed import free_ports
from substrate.errors import ImageError, InvalidArgument
from substrate.images import ImageCache
from substrate.images.limits import Limits
from substrate.images.pulling import pull
from substrate.images.registry import parse_reference
from tests.support.registry import PASSWORD, USER, build_image, layer, multi_arch, run_registry, shell_layer

DIGEST = "sha256:" + "a" * 64


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with run_registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    with run_registry(tmp_path_factory.mktemp("private"), private=True) as running:
        running.push("secret", holding(b"private"))
        yield running


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    return ImageCache(tmp_path / "a: cache")


def holding(content, **options):
    return build_image([layer({"file": content})], **options)


def content_of(image):
    return (image.rootfs / "file").read_bytes()


def test_files_and_config_arrive(registry, cache, tmp_path):
    built = holding(b"hello", env={"A": "b=c", "PATH": "/opt"}, user="7:8", cwd="/srv")
    image = pull(cache, f" {registry.push('team/app:v1', built)}\n")
    assert content_of(image) == b"hello"
    assert (image.env, image.user, image.cwd) == ({"A": "b=c", "PATH": "/opt"}, "7:8", "/srv")
    assert pull(cache, built.save(tmp_path / "same.tar")) == image


def test_a_pulled_shell_runs(registry, cache):
    image = pull(cache, registry.push("shell", build_image([shell_layer()])))
    command = [
        "unshare",
        "-Ur",
        f"--root={image.rootfs}",
        "/bin/sh",
        "-c",
        "sleep 0 && ls -d /usr | cat && id -u",
    ]
    assert subprocess.check_output(command, env=image.env) == b"/usr\n0\n"


def test_a_tag_is_resolved_again_but_an_unchanged_image_is_not_fetched(registry, cache):
    reference = registry.push("moving", holding(b"one"))
    first = pull(cache, reference)
    requests = registry.log.read_text().count("/blobs/")
    assert pull(cache, reference, report=pytest.fail) == first
    assert registry.log.read_text().count("/blobs/") == requests
    registry.push("moving", holding(b"two"))
    assert content_of(pull(cache, reference)) == b"two"
    assert content_of(first) == b"one"


def test_a_digest_wins_over_its_tag_and_then_needs_no_registry(cache, tmp_path):
    with run_registry(tmp_path) as registry:
        old = holding(b"old")
        reference = f"{registry.push('pinned:v1', old)}@{old.descriptor['digest']}"
        registry.push("pinned:v1", holding(b"new"))
        image = pull(cache, reference)
    assert content_of(image) == b"old"
    assert pull(cache, reference) == image


def test_this_machines_build_is_chosen(registry, cache, tmp_path):
    foreign = holding(b"foreign", architecture="s390x")
    both = multi_arch(foreign, holding(b"ours"))
    assert content_of(pull(cache, registry.push("both", both))) == b"ours"
    assert content_of(pull(cache, both.save(tmp_path / "both.tar"))) == b"ours"
    for name, image in (("index", multi_arch(foreign)), ("single", foreign)):
        with pytest.raises(ImageError, match="linux/s390x"):
            pull(cache, registry.push(name, image))


def test_a_missing_tag_or_registry_is_named(registry, cache):
    with pytest.raises(ImageError, match=r"nothing:v9.*Check the image's name and tag"):
        pull(cache, f"{registry.host}/nothing:v9")
    with pytest.raises(ImageError, match="connection refused"):
        pull(cache, f"127.0.0.1:{free_ports(1)[0]}/app")


def test_an_oversized_image_is_refused_before_its_download(registry, tmp_path):
    reference = registry.push("large", holding(os.urandom(200_000)))
    with pytest.raises(ImageError, match="larger than the limit"):
        pull(ImageCache(tmp_path, Limits(size=100_000)), reference)
    assert "GET /v2/large/blobs" not in registry.log.read_text()


def test_a_private_image_needs_dockers_credentials(private, cache, tmp_path):
    reference = f"{private.host}/secret"
    with pytest.raises(ImageError, match="docker login"):
        pull(cache, reference)
    private.write_docker_config(tmp_path, password="not this one")
    with pytest.raises(ImageError, match="docker login") as failure:
        pull(cache, reference)
    assert "not this one" not in str(failure.value)
    private.write_docker_config(tmp_path)
    assert content_of(pull(cache, reference)) == b"private"


def test_a_hand_written_credentials_file(private, cache, tmp_path):
    config = {"auths": {f"http://{private.host}/v2/": {"username": USER, "password": PASSWORD}}}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert content_of(pull(cache, f"{private.host}/secret")) == b"private"
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ImageError, match=r"config\.json"):
        pull(cache, f"{private.host}/secret")


def test_a_credentials_store(private, cache, tmp_path, monkeypatch):
    helper = tmp_path / "docker-credential-test"
    answer = json.dumps({"Username": USER, "Secret": PASSWORD})
    helper.write_text(f"#!/bin/sh\n[ \"$(cat)\" = {private.host} ] && echo '{answer}'\n")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    (tmp_path / "config.json").write_text(json.dumps({"auths": {private.host: {}}, "credsStore": "test"}))
    assert content_of(pull(cache, f"{private.host}/secret")) == b"private"


@pytest.mark.parametrize(
    ("text", "repository", "tag"),
    [
        ("python", "docker.io/library/python", "latest"),
        ("python:3.12-slim", "docker.io/library/python", "3.12-slim"),
        ("docker://team/app", "docker.io/team/app", "latest"),
        ("index.docker.io/python", "docker.io/library/python", "latest"),
        ("localhost/app", "localhost/app", "latest"),
        (f"r.example:5000/a/b_c:V1@{DIGEST}", "r.example:5000/a/b_c", "V1"),
    ],
)
def test_references_are_read_as_docker_reads_them(text, repository, tag):
    reference = parse_reference(text)
    assert (reference.repository, reference.tag) == (repository, tag)


@pytest.mark.parametrize(
    "text", ["", "Python", "--help", "a b", "a:", "a@sha256:12", "dir:/etc", "a/../b", "a" * 600]
)
def test_a_bad_reference_is_refused(cache, text):
    with pytest.raises(InvalidArgument, match="not an image reference"):
        pull(cache, text)


def test_only_loopback_may_use_plain_http():
    for host in ("localhost", "localhost:5000", "127.0.0.2:80", "[::1]:5000", "[::1]"):
        assert parse_reference(f"{host}/app").is_loopback
    for host in ("10.0.0.1:5000", "127.0.0.1.example", "localhost.example", "printer.local"):
        assert not parse_reference(f"{host}/app").is_loopback
