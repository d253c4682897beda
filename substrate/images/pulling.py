"""Turns an image in a registry, or in a file that Docker saved, into one of ours."""

from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from substrate.errors import ImageError
from substrate.images import layers, oci, saved
from substrate.images.cache import ImageCache, failing_as, read_pointer, write_pointer
from substrate.images.image import Image
from substrate.images.manifest import Layer, Manifest
from substrate.images.registry import STALL_SECONDS, Reference, Registry, RegistryUnavailable, parse_reference
from substrate.provision.cache import Report, announce, staging

RECHECK_SECONDS = 10.0  # For a registry to say what a tag names, when we have an image to fall back on.


def pull(cache: ImageCache, reference: str, report: Report | None = None) -> Image:
    """The image that a registry reference, or `docker-archive:PATH[:NAME]`, names now. It is stored too."""
    reference, puller = reference.strip(), _Puller(cache, report)
    with failing_as(f"cannot pull {reference[:300]!r}"):
        if saved.is_archive(reference):
            return puller.from_archive(reference.partition(":")[2])
        parsed = parse_reference(reference)
        return puller.from_digest(parsed, parsed.digest) if parsed.digest else puller.from_tag(parsed)


class _Puller:
    def __init__(self, cache: ImageCache, report: Report | None) -> None:
        self._cache, self._report = cache, report

    def from_archive(self, location: str) -> Image:
        with saved.open_saved(location) as image:

            def convert(scratch: Path) -> Image:
                announce(self._report, f"Unpacking {location}")
                return self._add(image.contents(self._cache.limits), {}, scratch)

            return self._converted_once(image.id, convert)

    def from_tag(self, reference: Reference) -> Image:
        """The image that a tag names. While the registry is unavailable, the one that it named last."""
        name = f"{reference.repository}:{reference.tag}"
        pointer = self._cache.pointer(f"{oci.platform_name()} {name}")
        last = read_pointer(pointer)
        try:
            registry = Registry(reference, self._report)
            manifest = registry.resolve_tag(RECHECK_SECONDS if last else STALL_SECONDS)
        except RegistryUnavailable as error:
            if not (image := self._stored(pointer)):
                raise
            announce(self._report, f"Using the cached {name}: {error}")
            return image
        except ImageError:
            pointer.unlink(missing_ok=True)  # Or the next outage would undo the refusal.
            raise
        if (image := self.from_digest(reference, manifest)).digest != last:
            with staging(pointer) as scratch:
                write_pointer(pointer, image.digest, scratch)
        return image

    def from_digest(self, reference: Reference, manifest: str) -> Image:
        known: dict[str, Layer] = {}

        def pointer_of(blob: str) -> Path:
            # A registry lets a manifest name only blobs that its author has. Another's word is not taken.
            return self._cache.pointer(f"blob {reference.host} {blob}")

        def is_known(blob: str) -> bool:
            if (noted := read_pointer(pointer_of(blob))) and self._cache.store:
                layer = msgspec.json.decode(noted, type=Layer)
                known.update({blob: layer} if self._cache.is_stored(layer) else {})
            return blob in known

        def convert(scratch: Path) -> Image:
            announce(self._report, f"Pulling {reference.repository}@{manifest[:19]}")
            Registry(reference, self._report).download(
                manifest, scratch / "layout", self._cache.limits, is_known
            )
            layout = oci.Layout(lambda name: (scratch / "layout" / name).open("rb"))
            image = self._add(contents := layout.contents(layout.entries()[0].digest), known, scratch)
            assert image.manifest
            for blob, layer in zip(contents.blobs, image.manifest.layers, strict=True):
                write_pointer(pointer_of(blob.digest), msgspec.json.encode(layer).decode(), scratch)
            return image

        # With the repository in the key, knowing a private image's digest is not enough to get it.
        return self._converted_once(f"{reference.repository}@{manifest}", convert)

    def _add(self, contents: oci.Contents, known: Mapping[str, Layer], scratch: Path) -> Image:
        by_blob, archives = dict(known), dict[Layer, Path]()
        for number, blob in enumerate(contents.blobs):
            if blob.digest not in by_blob:
                with blob.content as content:
                    layer = layers.compress(content, archive := scratch / str(number), self._cache.limits)
                by_blob[blob.digest], archives[layer] = layer, archive
                self._cache.limits.check(sum(each.size for each in by_blob.values()))
        manifest = Manifest(contents.config, tuple(by_blob[blob.digest] for blob in contents.blobs))
        return self._cache.add(manifest, archives)

    def _converted_once(self, manifest: str, convert: Callable[[Path], Image]) -> Image:
        """The image that `manifest` names for ever. If we lack it, `convert` runs in a scratch folder."""
        source = f"{oci.platform_name()} {manifest}"
        pointer = self._cache.pointer(f"{source} in layers")
        if image := self._stored(pointer):
            return image
        try:
            with staging(pointer) as scratch, failing_as():
                image = self._stored(pointer) or convert(scratch)
                write_pointer(pointer, image.digest, scratch)
                return image
        except ImageError:
            # A copy by release 0.1.0 lacks ENTRYPOINT and CMD, so it is only a fallback.
            if image := self._stored(self._cache.pointer(source)):
                return image
            raise

    def _stored(self, pointer: Path) -> Image | None:
        """The image that the pointer names, if this machine and the store have all of it between them."""
        cache, digest = self._cache, read_pointer(pointer)
        if digest and (image := cache.find(digest)):
            return image if cache.share(image) else None
        return cache.get(digest) if digest and cache.is_in_store(digest) else None
