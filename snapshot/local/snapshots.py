"""`Snapshots`: a worker's entry point, which makes checkouts and manages the node's cache."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakSet

from snapshot.content.change_detection import mmap_updates_mtime
from snapshot.content.scan import Limits
from snapshot.local.cache import Cache
from snapshot.local.checkout import Checkout
from snapshot.local.checkout_builder import CheckoutBuilder
from snapshot.local.pruning import Pruner
from snapshot.local.shared_items import SharedItems
from snapshot.local.state import NodeResources, local_errors
from snapshot.repository import Repository
from snapshot.threads import CLEANUP, in_thread
from snapshot.transfer.publisher import Publisher


class Snapshots:
    """Makes checkouts for one worker process. All of a node's processes share `cache_dir`."""

    def __init__(
        self,
        repository: Repository,
        cache_dir: Path,
        cache_bytes: int,
        owner: str,
        *,
        limits: Limits | None = None,
        is_short_of_cpu: Callable[[], bool] = bool,
    ) -> None:
        self.limits = limits or Limits()
        with local_errors("open the snapshot cache"):
            cache = Cache(cache_dir, cache_bytes, owner)
            trust_stamps = mmap_updates_mtime(cache.work)
        publisher = Publisher(repository, is_short_of_cpu)
        self._resources = NodeResources(repository, publisher, cache, self.limits, trust_stamps)
        self._items = SharedItems(cache)
        self._checkouts: WeakSet[Checkout] = WeakSet()
        self._pruner = Pruner(cache, repository.catalog)
        self._anchor = os.open(cache_dir, os.O_PATH)  # Someone may delete the folder.

    async def checkout(
        self,
        snapshot_id: str,
        *,
        shared: bool,
        ram: bool = True,
        layers: Sequence[str] = (),
        seeds: Mapping[str, str] | None = None,
    ) -> Checkout:
        """Restore a snapshot. `shared`: others start from it too. `layers` and `seeds` add mounts."""
        with self._builder() as builder:
            files = await (builder.shared if shared else builder.private)(snapshot_id, ram)
            return self._track(await builder.finish(files, layers, seeds or {}))

    async def fresh(self, layers: Sequence[str], seeds: Mapping[str, str] | None = None) -> Checkout:
        """Empty layers, but for those that `seeds` maps to a snapshot with a layer at the same path."""
        with self._builder() as builder:
            return self._track(await builder.finish(builder.empty(), layers, seeds or {}))

    def free_bytes(self) -> int:
        """The free space on the cache's disk."""
        disk = os.fstatvfs(self._anchor)
        return disk.f_bavail * disk.f_frsize

    async def drop_unused(self) -> None:
        """Empty the node's cache of all that no checkout uses."""
        with local_errors("empty the snapshot cache"):
            await in_thread(CLEANUP, self._resources.cache.trim, 0)
        await _deletions_done()

    async def drop_ram_images(self, wanted: int) -> None:
        """Free about `wanted` bytes, from the RAM images that this process keeps of its residents."""
        for checkout in list(self._checkouts):
            if wanted > 0:
                wanted -= checkout.drop_ram_image()
        await _deletions_done()

    async def drop_forgotten(self) -> None:
        """Empty the node's cache of all that only forgotten snapshots need."""
        with local_errors("prune the snapshot cache"):
            await self._pruner.prune()
        await _deletions_done()

    def _track(self, checkout: Checkout) -> Checkout:
        self._checkouts.add(checkout)
        return checkout

    @contextmanager
    def _builder(self) -> Iterator[CheckoutBuilder]:
        builder = CheckoutBuilder(self._resources, self._items)
        with local_errors("restore the snapshot"):
            try:
                yield builder
            except BaseException:
                builder.abandon()
                raise


async def _deletions_done() -> None:
    await in_thread(CLEANUP, lambda: None)  # That pool runs its jobs in order.
