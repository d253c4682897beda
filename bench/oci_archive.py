"""Writes an image for this machine as an OCI archive."""

from __future__ import annotations

import hashlib
import json
import tarfile
from collections.abc import Sequence
from pathlib import Path

from substrate.images import oci


def write_oci_archive(path: Path, layers: Sequence[Path], environment: Sequence[str]) -> str:
    """Returns its reference. `layers` are tars, lowest first."""

    def document(content: object) -> Path:
        (file := layers[0].with_name("document")).write_text(json.dumps(content))
        return file

    def add_blob(file: Path) -> dict[str, object]:
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        archive.add(file, f"blobs/sha256/{digest}")
        return {"digest": f"sha256:{digest}", "size": file.stat().st_size}

    system, architecture = oci.platform_name().split("/")
    with tarfile.open(path, "w") as archive:
        config = add_blob(
            document({"os": system, "architecture": architecture, "config": {"Env": environment}})
        )
        manifest = add_blob(document({"config": config, "layers": [add_blob(layer) for layer in layers]}))
        archive.add(document({"manifests": [manifest]}), "index.json")
    return f"oci-archive:{path}"
