"""The disk that twenty images on one 1 GB base take, and what a high stack of layers costs a wake."""

from __future__ import annotations

import random
import subprocess
import tarfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import zstandard

from bench.harness import Bench, timed
from bench.oci_archive import write_oci_archive
from snapshot import ObjectStore, StoredImage, open_store
from substrate.client.blocking import Actor, Client
from substrate.images import ImageCache
from substrate.provision.cache import remove_tree

IMAGES = 20
BASE_BYTES = 1_000_000_000
OWN_FILES, OWN_FILE_BYTES = 200, 20_000
HIGH_STACK = 120
ENVIRONMENT = ["PATH=/usr/bin"]


@dataclass
class DiskUse:
    """In bytes: ours, and that of each layer once, compressed for the store and unpacked for a node."""

    store: int
    store_baseline: int
    node: int
    node_baseline: int


def run(bench: Bench) -> None:
    base = _base_layer(bench.scratch / "base.tar", 0 if bench.quick else BASE_BYTES)
    own = [own_layer(bench.scratch, number, OWN_FILES) for number in range(bench.rounds(IMAGES))]
    with bench.cluster(store=(url := bench.s3.url())) as (_, client):
        use = disk_use(client, open_store(url), bench.scratch, base, own)
        name, once = f"{len(own)} images on one base", "each layer once"
        bench.compare(
            f"{name}, in the store", "MB", use.store / 1e6, use.store_baseline / 1e6, once, at_most=1.2
        )
        bench.compare(f"{name}, on a node", "MB", use.node / 1e6, use.node_baseline / 1e6, once, at_most=1.2)

        small = [own_layer(bench.scratch, IMAGES + number, 1) for number in range(HIGH_STACK - 1)]
        boxes = [_started(client, bench.scratch, stack) for stack in ([base, *small], [base])]
        high, flat = zip(
            *([_wake_seconds(box) for box in boxes] for _ in range(bench.rounds(30))), strict=True
        )
        name = f"wake and run a command on {HIGH_STACK} layers (gvisor, cached), p50"
        bench.compare(name, "s", median(high), median(flat), "one layer", at_most=1.2)


def disk_use(client: Client, store: ObjectStore, scratch: Path, base: Path, own: Sequence[Path]) -> DiskUse:
    """Run a sandbox on `base` with each of the layers in `own`, and measure what that adds."""
    earlier, folders = {each.key for each in store.list(StoredImage.FOLDER)}, set[Path]()
    for layer in own:
        with _started(client, scratch, [base, layer]) as box:
            assert box.read_file("/app/name").decode() == layer.stem
            image = ImageCache().find(box.info().spec.image_digest)
            assert image
            folders |= {image.folder, *(lower.parent for lower in image.lowers)}
    stored = sum(each.size for each in store.list(StoredImage.FOLDER) if each.key not in earlier)
    compressed = 0
    for layer in (base, *own):
        (target := scratch / "unpacked" / layer.stem).mkdir(parents=True)
        subprocess.run(["tar", "-xf", layer, "-C", target], check=True)
        with layer.open("rb") as content:
            compressed += sum(map(len, zstandard.ZstdCompressor().read_to_iter(content)))
    use = DiskUse(stored, compressed, _on_disk(folders), _on_disk([scratch / "unpacked"]))
    remove_tree(scratch / "unpacked")
    return use


def own_layer(scratch: Path, number: int, files: int) -> Path:
    (app := scratch / "app").mkdir()
    (app / "name").write_text(name := f"own-{number}")
    for each in range(files):
        (app / f"{number}-{each}").write_bytes(random.Random(f"{number} {each}").randbytes(OWN_FILE_BYTES))
    with tarfile.open(path := scratch / f"{name}.tar", "w") as tar:
        tar.add(app, "app", filter=lambda member: member.replace(mtime=0, deep=False))
    remove_tree(app)
    return path


def _base_layer(path: Path, least_bytes: int) -> Path:
    """The default image's files, and more copies of them until the layer is large enough."""
    root = ImageCache().default().rootfs
    with tarfile.open(path, "w") as tar:
        tar.add(root, ".")
        while (size := path.stat().st_size) < least_bytes:
            tar.inodes.clear()  # type: ignore[attr-defined]  # Or some files would become links.
            tar.add(root / "usr", f"opt/copy-{size}")
    return path


def _started(client: Client, scratch: Path, layers: Sequence[Path]) -> Actor:
    return client.create(image=write_oci_archive(scratch / "image.tar", layers, ENVIRONMENT))


def _wake_seconds(box: Actor) -> float:
    box.exec(["true"])
    box.suspend()
    return timed(lambda: box.exec(["true"]))


def _on_disk(folders: Iterable[Path]) -> int:
    listing = subprocess.check_output(["du", "--summarize", "--total", "--block-size=1", *folders], text=True)
    return int(listing.splitlines()[-1].split()[0])
