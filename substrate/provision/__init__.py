"""Programs that we fetch on first use, without root, and the user's cache that holds them."""

from substrate.provision.cache import Report, cache_dir

__all__ = ["Report", "cache_dir"]
