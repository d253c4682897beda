"""A worker: slots for sandboxes, in namespaces of its own, under a Ray actor."""
