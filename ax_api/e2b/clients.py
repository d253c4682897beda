"""One client of the cluster for each API key in use."""

from __future__ import annotations

from ax_api.e2b import api_keys
from substrate import aio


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


def key_of(client: aio.Client) -> str:
    return api_keys.encode(client.atespace, client.endpoint.token)
