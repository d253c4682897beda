"""One client of the cluster for each API key in use."""

from __future__ import annotations

from ax_api.e2b import api_keys
from substrate import aio
from substrate.model.token_hashes import digest_of, stand_in


class Clients:
    def __init__(self, server: str, administrators_token: str) -> None:
        self._server, self._administrators_token = server, administrators_token
        self._by_key: dict[tuple[str, str], aio.Client] = {}

    async def get(self, api_key: str) -> aio.Client:
        """Only a key that was once valid is kept. The cluster checks its token again at every call."""
        atespace, token = key = api_keys.decode(api_key)
        if key not in self._by_key:
            self._by_key[key] = await aio.connect(self._server, token=token, atespace=atespace)
        return self._by_key[key]

    async def administrator(self, atespace: str = "default") -> aio.Client:
        """For requests that carry no key: those to a signed URL or to a sandbox's host."""
        return await self.get(api_keys.encode(atespace, self._administrators_token))

    async def by_key_id(self, key_id: str) -> aio.Client:
        """A client with that key's rights and its name in the audit log."""
        atespace, _, digest = key_id.partition(":")
        token = stand_in(self._administrators_token, bytes.fromhex(digest))
        return await self.get(api_keys.encode(atespace, token))


def key_id_of(client: aio.Client) -> str:
    """Names the client's API key by its token's hash, from which the key cannot be had."""
    return f"{client.atespace}:{digest_of(client.endpoint.token).hex()}"
