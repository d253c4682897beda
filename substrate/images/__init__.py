"""Root images: immutable trees, named by digest, that any node can rebuild from the store."""

from substrate.images.cache import ImageCache
from substrate.images.default import runtime_command
from substrate.images.image import Image, image_folders

__all__ = ["Image", "ImageCache", "image_folders", "runtime_command"]
