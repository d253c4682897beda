"""What a worker is told when it starts."""

from __future__ import annotations

import msgspec

from snapshot import Limits
from substrate.storage.backend import Backend


class WorkerConfig(msgspec.Struct, frozen=True):
    name: str
    backend: Backend
    slots: int  # How many of its residents may run at once. 0: by its share of the node's cores.
    memory: int  # For its sandboxes. 0: its share of the node's.
    workers_on_node: int
    cache_bytes: int
    default_image: str
    environment: dict[str, str]  # The store's address and keys.
    directory: str  # For the cache and logs. Empty: a folder in the node's own cache.
    limits: Limits = Limits()
    max_residents: int = 4096
    release: str = ""  # The server's. Workers are replaced when it changes.
    # Filled in on the node.
    id: str = ""
    host: str = "127.0.0.1"
    pid: int = 0
