"""`Repository`: an opened store, which its header ties to one key and one catalog."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from snapshot.catalog import Catalog
from snapshot.errors import Corrupt, NewerFormat, WrongCatalog, WrongKey
from snapshot.format import packs
from snapshot.format.keys import Keys
from snapshot.format.records import FORMAT
from snapshot.stores import ObjectStore
from snapshot.threads import TRANSFER, in_thread

_KEY = "header.json"


class _Versioned(msgspec.Struct):
    format: int


class _Header(_Versioned):
    id: str
    key_check: str

    @property
    def binding(self) -> str:
        return f"{self.id}:{self.key_check}"


@dataclass(frozen=True)
class Repository:
    store: ObjectStore
    catalog: Catalog
    keys: Keys
    binding: str  # the id that ties the store to its catalog, wherever either is moved

    @classmethod
    async def open(cls, store: ObjectStore, catalog: Catalog, key: bytes) -> "Repository":
        """Create or check the store's header. Raises WrongKey, NewerFormat or WrongCatalog."""
        keys = Keys(key)
        # The catalog is read first: whoever registered a pack had written the header before.
        state = await catalog.state()
        if (header := await _read_header(store)) is None:
            if state.registrations:
                raise WrongCatalog(
                    f"the records describe snapshots, but the store {store.url} has no {_KEY}; "
                    "give the store that they were written to"
                )
            if await _holds_packs(store) and await _read_header(store) is None:
                raise Corrupt(f"the store {store.url} holds snapshots but has lost its header", _KEY)
            # The catalog picks one id among processes that start together.
            proposal = secrets.token_hex(16)
            binding = await catalog.bind(f"{proposal}:{keys.check(proposal)}")
            header = _Header(FORMAT, *binding.split(":"))
            _check_key(store, header, keys)
            await in_thread(TRANSFER, store.put, _KEY, msgspec.json.encode(header))
            return cls(store, catalog, keys, binding)

        _check_key(store, header, keys)
        if state.binding is None and await _holds_packs(store) and (await catalog.state()).binding is None:
            raise WrongCatalog(
                f"the store {store.url} holds snapshots, but the records are empty; "
                "restore the records from a backup, or give a new store"
            )
        if await catalog.bind(header.binding) != header.binding:
            raise WrongCatalog(f"the records belong to another store than {store.url}")
        return cls(store, catalog, keys, header.binding)

    @staticmethod
    async def binding_of(store: ObjectStore) -> str | None:
        return header.binding if (header := await _read_header(store)) else None

    async def forget(self, snapshots: Sequence[str]) -> None:
        """Drop snapshots that nothing refers to any more, published or not."""
        await self.catalog.forget(snapshots)


async def _holds_packs(store: ObjectStore) -> bool:
    return await in_thread(TRANSFER, any, store.list(packs.FOLDER))


async def _read_header(store: ObjectStore) -> _Header | None:
    if (data := await in_thread(TRANSFER, store.get, _KEY)) is None:
        return None
    try:
        version = msgspec.json.decode(data, type=_Versioned).format
        if version > FORMAT:
            raise NewerFormat(
                f"the store {store.url} has format {version} and this release reads up to {FORMAT}; upgrade"
            )
        return msgspec.json.decode(data, type=_Header)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Corrupt(f"the header of the store {store.url} cannot be parsed: {error}", _KEY) from error


def _check_key(store: ObjectStore, header: _Header, keys: Keys) -> None:
    if header.key_check != keys.check(header.id):
        raise WrongKey(f"the store {store.url} was written with another encryption key")
