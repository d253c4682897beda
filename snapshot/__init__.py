"""Saves RAM images and file trees to an object store and back. See docs/internals/snapshot-format.md."""

from snapshot.catalog import CatalogState, Location, Publication
from snapshot.content.copy_up import copy_up_folder
from snapshot.content.scan import Limits
from snapshot.errors import Corrupt, NewerFormat, SnapshotError, StoreError, TooLarge, WrongCatalog, WrongKey
from snapshot.local.checkout import Checkout, Layer
from snapshot.local.snapshots import Snapshots
from snapshot.maintenance.checking import check
from snapshot.maintenance.collection import Collector, CollectReport
from snapshot.repository import Repository
from snapshot.stores import ObjectStore, StoredObject, open_store
from snapshot.transfer.images import StoredImage

__all__ = [
    "CatalogState",
    "Checkout",
    "CollectReport",
    "Collector",
    "Corrupt",
    "Layer",
    "Limits",
    "Location",
    "NewerFormat",
    "ObjectStore",
    "Publication",
    "Repository",
    "SnapshotError",
    "Snapshots",
    "StoreError",
    "StoredImage",
    "StoredObject",
    "TooLarge",
    "WrongCatalog",
    "WrongKey",
    "check",
    "copy_up_folder",
    "open_store",
]
