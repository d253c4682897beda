"""Root images: immutable trees, named by digest, that any node can rebuild from one archive."""

from substrate.images.cache import ImageCache
from substrate.images.default import runtime_command
from substrate.images.image import Image, image_folder, resolve_user

__all__ = ["Image", "ImageCache", "image_folder", "resolve_user", "runtime_command"]
