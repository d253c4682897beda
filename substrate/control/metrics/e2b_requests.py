"""Counts the E2B endpoint's replies, in memory that its process shares with the server that is scraped."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING

from substrate.system import syscalls

if TYPE_CHECKING:
    from prometheus_client.core import Metric

KINDS = ("sandboxes", "templates", "commands", "files", "hosts")
OUTCOMES = ("ok", "refused", "failed")
_PLACES = {labels: place for place, labels in enumerate(product(KINDS, OUTCOMES))}


class E2BRequests:
    def __init__(self, descriptor: int | None = None) -> None:
        """The endpoint gives the `descriptor` of the server's instance."""
        self.descriptor = syscalls.memfd_create("e2b-requests") if descriptor is None else descriptor
        os.ftruncate(self.descriptor, 8 * len(_PLACES))
        self._counts = memoryview(mmap.mmap(self.descriptor, 0)).cast("Q")

    def count(self, kind: str, status: int) -> None:
        self._counts[_PLACES[kind, OUTCOMES[(status >= 400) + (status >= 500)]]] += 1

    def collect(self) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily  # The endpoint has no need of it.

        family = CounterMetricFamily("ax_e2b_requests", "Replies to E2B's SDKs.", labels=("kind", "outcome"))
        for labels, place in _PLACES.items():
            family.add_metric(labels, self._counts[place])
        yield family
