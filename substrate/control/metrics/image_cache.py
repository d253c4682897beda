"""What this machine's cache of images holds, and the room that it has left."""

import shutil
from collections.abc import Iterator
from contextlib import suppress

from prometheus_client.core import GaugeMetricFamily, Metric

from substrate.images import ImageCache, eviction


def read_image_cache() -> Iterator[Metric]:
    directory = ImageCache().directory
    with suppress(FileNotFoundError):
        free, (images, layers) = shutil.disk_usage(directory).free, eviction.count(directory)
        yield GaugeMetricFamily("ax_image_cache_free_bytes", "Free on the cache's disk.", free)
        yield GaugeMetricFamily("ax_image_cache_images", "Images in the cache.", images)
        yield GaugeMetricFamily("ax_image_cache_layers", "Unpacked layers in the cache.", layers)
