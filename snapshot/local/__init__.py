"""What a worker keeps on its node: the cache and the checkouts."""
