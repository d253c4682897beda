"""`substrate.local()`: a throwaway cluster together with a client of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from substrate.client.blocking import Client
from substrate.client.endpoint import Endpoint


@contextmanager
def local(workers: int = 2, slots: int = 0, **settings: Any) -> Iterator[Client]:
    """A client of a private cluster, which is thrown away at the end with all its actors."""
    # Imported late, so that `from substrate import local` stays quick.
    from substrate.cluster.launch import ThrowawayCluster

    with (
        ThrowawayCluster(workers=workers, slots=slots, **settings) as cluster,
        Client(Endpoint.of_home(cluster.home)) as connected,
    ):
        yield connected
