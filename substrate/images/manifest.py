"""An image of format 2: a JSON document that names its layers. Its digest is that document's SHA-256."""

import hashlib
from dataclasses import dataclass

import msgspec

from substrate.errors import ImageError

FORMAT = 2
MAX_LAYERS = 512
# One part in the store. Collection would take a larger file for an archive, and delete its layers.
MAX_BYTES = 4 << 20
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# One mount names under 200 folders. So above this height, several layers are unpacked into each.
SINGLE_LAYERS = 100
LAYERS_PER_FOLDER = 10


class ImageConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    """An image's settings, each named after its Dockerfile instruction."""

    env: dict[str, str] = {}
    user: str = ""  # `name` or `uid`, either with `:group`, or empty for root.
    cwd: str = "/"
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    shell: tuple[str, ...] = ()
    labels: dict[str, str] = {}
    on_build: tuple[str, ...] = ()


class Layer(msgspec.Struct, frozen=True):
    digest: str  # The SHA-256 of its uncompressed tar, in hex.
    size: int  # Of that tar.

    @property
    def stored_name(self) -> str:
        return f"layer:{self.digest}"


@dataclass(frozen=True)
class LayerFolder:
    """Layers that are unpacked together. What they come to depends on all below them, and so does `id`."""

    id: str
    layers: tuple[Layer, ...]


class Manifest(msgspec.Struct, frozen=True):
    config: ImageConfig
    layers: tuple[Layer, ...] = ()  # Lowest first.
    base: str = ""  # The digest of an image of format 1 that lies under the layers.
    atespace: str = ""  # The only one that may use it. Empty for an image that was pulled, or is built in.
    format: int = FORMAT

    def encode(self) -> bytes:
        return msgspec.json.encode(self, order="deterministic")

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.encode()).hexdigest()

    @property
    def parts(self) -> tuple[str, ...]:
        """The names in the store of all that the image needs, apart from this document."""
        return (*filter(None, [self.base]), *(layer.stored_name for layer in self.layers))

    def folders(self) -> list[LayerFolder]:
        """The folders that a node unpacks the layers into, lowest first."""
        groups: list[tuple[Layer, ...]] = [(layer,) for layer in self.layers[:SINGLE_LAYERS]]
        starts = range(SINGLE_LAYERS, len(self.layers), LAYERS_PER_FOLDER)
        groups += [self.layers[start : start + LAYERS_PER_FOLDER] for start in starts]
        if not groups and not self.base:
            groups = [()]  # An overlay needs a folder, even for an empty image.
        folders, below = [], self.base
        for group in groups:
            below = hashlib.sha256(" ".join([below, *(each.digest for each in group)]).encode()).hexdigest()
            folders.append(LayerFolder(below, group))
        return folders


class _Versioned(msgspec.Struct):
    format: int


def decode(document: bytes) -> Manifest:
    if (found := msgspec.json.decode(document, type=_Versioned).format) != FORMAT:
        raise ImageError(
            f"its format is {found}, and this release reads up to {FORMAT}: upgrade ax-substrate"
        )
    return msgspec.json.decode(document, type=Manifest)


def is_manifest(start: bytes) -> bool:
    """Whether a stored image that starts so is a manifest, and not an archive of format 1."""
    return start.startswith(b"{")


def check(manifest: Manifest) -> None:
    check_height(len(manifest.layers))
    if len(manifest.encode()) > MAX_BYTES:
        raise ImageError(f"its settings and its list of layers are over the limit of {MAX_BYTES >> 20} MiB")


def check_height(layers: int) -> None:
    if layers > MAX_LAYERS:
        raise ImageError(f"it has more than the limit of {MAX_LAYERS} layers")
