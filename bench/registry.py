"""A real image registry on loopback, and images to push to it."""

from __future__ import annotations

import base64
import gzip
import hashlib
import io
import json
import tarfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from bench.seaweed import free_ports
from substrate.images.oci import TAG, platform_name
from substrate.provision import debian
from substrate.provision.cache import build_once, cache_dir
from substrate.system.child_process import ChildProcess

USER, PASSWORD = "tester", "open sesame"
PASSWORD_BCRYPT = "$2b$04$abcdefghijklmnopqrstuu/LVz6MZlItEy42I2juLihZ66HnQx/cy"
MEDIA = "application/vnd.oci.image"


@dataclass
class BuiltImage:
    """`blobs` holds everything by digest, each manifest after what it names."""

    descriptor: dict[str, Any] = field(default_factory=dict)
    blobs: dict[str, tuple[str, bytes]] = field(default_factory=dict)

    def add(self, media_type: str, content: object) -> dict[str, Any]:
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = _digest(content)
        self.blobs[digest] = media_type, content
        self.descriptor = {"mediaType": media_type, "digest": digest, "size": len(content)}
        return self.descriptor

    def save(self, path: Path, tag: str = "latest") -> str:
        """Write an OCI archive and return its reference."""
        index = {"schemaVersion": 2, "manifests": [self.descriptor | {"annotations": {TAG: tag}}]}
        files = {f"blobs/{digest.replace(':', '/')}": content for digest, (_, content) in self.blobs.items()}
        files |= {"index.json": json.dumps(index).encode(), "oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}
        with tarfile.open(path, "w") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        return f"oci-archive:{path}"


def build_image(
    layers: Sequence[bytes],
    *,
    env: Mapping[str, str] | None = None,
    user: str = "",
    cwd: str = "",
    entrypoint: list[str] | None = None,
    cmd: list[str] | None = None,
    architecture: str | None = None,
) -> BuiltImage:
    image = BuiltImage()
    target = {"os": "linux", "architecture": architecture or platform_name().partition("/")[2]}
    process = {
        "Env": [f"{name}={value}" for name, value in (env or {}).items()],
        "User": user,
        "WorkingDir": cwd,
        "Entrypoint": entrypoint,
        "Cmd": cmd,
    }
    unpacked = [_digest(gzip.decompress(each) if each.startswith(b"\x1f\x8b") else each) for each in layers]
    config = target | {"config": process, "rootfs": {"type": "layers", "diff_ids": unpacked}}
    manifest: dict[str, Any] = {
        "schemaVersion": 2,
        "mediaType": f"{MEDIA}.manifest.v1+json",
        "config": image.add(f"{MEDIA}.config.v1+json", config),
        "layers": [image.add(f"{MEDIA}.layer.v1.tar+gzip", each) for each in layers],
    }
    image.descriptor = image.add(manifest["mediaType"], manifest) | {"platform": target}
    return image


@dataclass
class Registry:
    host: str
    client: httpx.Client
    log: Path

    def push(self, name: str, image: BuiltImage) -> str:
        """Push as `NAME:TAG` and return the full reference."""
        repository, _, tag = name.partition(":")
        for digest, (media_type, content) in image.blobs.items():
            if ".manifest." in media_type or ".index." in media_type:
                label = (tag or "latest") if digest == image.descriptor["digest"] else digest
                url, headers = f"/v2/{repository}/manifests/{label}", {"Content-Type": media_type}
            else:
                upload = self.client.post(f"/v2/{repository}/blobs/uploads/").raise_for_status()
                url, headers = f"{upload.headers['Location']}&digest={digest}", {}
            self.client.put(url, content=content, headers=headers).raise_for_status()
        return f"{self.host}/{name}"

    def write_docker_config(self, folder: Path, password: str = PASSWORD) -> str:
        """Write what `docker login` would, and return the value for DOCKER_CONFIG."""
        login = {"auth": base64.b64encode(f"{USER}:{password}".encode()).decode()}
        (folder / "config.json").write_text(json.dumps({"auths": {self.host: login}}))
        return str(folder)


@contextmanager
def run_registry(folder: Path, *, private: bool = False, tls: Path | None = None) -> Iterator[Registry]:
    """Debian's docker-registry, with its data in `folder`. A private one wants USER and PASSWORD.

    `tls` is a PEM file that holds a certificate and its key.
    """
    files = build_once(
        cache_dir() / "programs" / "docker-registry",
        lambda draft: debian.unpack("docker-registry", debian.codename() or "stable", draft),
    )
    host = f"127.0.0.1:{free_ports(1)[0]}"
    config: dict[str, Any] = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": "data"}},
        "http": {"addr": host},
    }
    if tls:
        config["http"]["tls"] = {"certificate": str(tls), "key": str(tls)}
    if private:
        (folder / "htpasswd").write_text(f"{USER}:{PASSWORD_BCRYPT}\n")
        config["auth"] = {"htpasswd": {"realm": "test", "path": "htpasswd"}}
    (folder / "registry.yml").write_text(json.dumps(config))
    log = folder / "registry.log"
    command: list[str | Path] = [files / "usr/bin/docker-registry", "serve", "registry.yml"]
    process = ChildProcess(command, log=log, cwd=folder, env={"OTEL_TRACES_EXPORTER": "none"})
    url = f"{'https' if tls else 'http'}://{host}"
    try:
        with httpx.Client(
            base_url=url, auth=(USER, PASSWORD), trust_env=False, verify=False, timeout=60
        ) as client:
            _await_answer(client, process)
            yield Registry(host, client, log)
    finally:
        process.stop(grace=0)


def _await_answer(client: httpx.Client, process: ChildProcess) -> None:
    deadline = time.monotonic() + 30
    while process.running() and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            client.get("/v2/").raise_for_status()
            return
        time.sleep(0.02)
    raise RuntimeError(f"the registry did not start:\n{process.last_output()}")


def _digest(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()
