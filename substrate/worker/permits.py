"""Limits how many sandbox operations, downloads and uploads a worker runs at once."""

from __future__ import annotations

import time
from contextlib import AbstractAsyncContextManager

from substrate.worker.sandbox.admission import Admission
from substrate.worker.sandbox.process_tree import watch_cpu

TRANSFERS_PER_STEP = 4  # They spend much of their time waiting for the store.


class Permits:
    def __init__(self, cores: int, workers_on_node: int) -> None:
        width = max(1, cores // max(2, workers_on_node))
        self.background_limit = width + 1  # So that one save uploads while the next is captured.
        self.sandbox = Admission(width)  # For creates, restores and RAM images.
        self._downloads = Admission(TRANSFERS_PER_STEP * width)
        self._uploads = Admission(TRANSFERS_PER_STEP * width)

    def download(self, size: int) -> AbstractAsyncContextManager[None]:
        # Transfers share this process's threads, so they count as stalled only when all of it is idle.
        return self._downloads.permit(size, watch_cpu(time.process_time))

    def upload(self, size: int) -> AbstractAsyncContextManager[None]:
        return self._uploads.permit(size, watch_cpu(time.process_time))
