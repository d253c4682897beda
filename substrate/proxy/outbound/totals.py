"""Token totals by atespace, Model and labels, which outlast the actors. The ledger writes them."""

from __future__ import annotations

from collections.abc import Mapping
from operator import add
from typing import Any

import msgspec

from substrate.proto import control_pb2 as pb
from substrate.storage import keys

PAGE = 1000
RECENT = 1024
# Those that the platform sets differ for each actor, and would make a total for each.
_OWN_LABELS = ("ax.io/", "workspace.ax.io/")

Counts = tuple[int, int, int]  # Calls, prompt tokens and completion tokens.


def total_name(atespace: str, model: str, labels: Mapping[str, str]) -> str:
    chosen = {key: labels[key] for key in sorted(labels) if not key.startswith(_OWN_LABELS)}
    return f"{atespace}/{msgspec.json.encode([model, chosen]).decode()}"


class Totals:
    """Turns charges into new totals. Writing a total twice does no harm, as adding to one twice would."""

    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._charges: dict[str, Counts] = {}
        self._recent: dict[str, Counts] = {}

    @property
    def has_charges(self) -> bool:
        return bool(self._charges)

    def charge(self, name: str, prompt: int, completion: int) -> None:
        self._charges[name] = _sum(self._charges.get(name, (0, 0, 0)), (1, prompt, completion))

    async def take(self, unsaved: Mapping[str, Counts]) -> dict[str, Counts]:
        """The totals that have changed. Requires that no write is under way, and that they are written."""
        if len(self._recent) > RECENT:
            self._recent = dict(unsaved)
        names = list(self._charges)
        if unknown := [name for name in names if name not in self._recent]:
            for name, stored in zip(
                unknown, await self._redis.hmget(keys.TOKEN_TOTALS, unknown), strict=True
            ):
                self._recent[name] = _decode(stored) if stored else (0, 0, 0)
        changed = {name: _sum(self._recent[name], self._charges.pop(name)) for name in names}
        self._recent |= changed
        return changed

    async def page(self, atespace: str | None, cursor: int) -> tuple[int, list[pb.TokenTotal]]:
        """Some totals, and the cursor of the next page, which is 0 after the last. One may come twice."""
        cursor, found = await self._redis.hscan(keys.TOKEN_TOTALS, cursor, f"{atespace or '*'}/*", PAGE)
        return cursor, [_shown(name, _decode(stored)) for name, stored in found.items()]


def _sum(first: Counts, second: Counts) -> Counts:
    calls, prompt, completion = map(add, first, second)
    return calls, prompt, completion


def _decode(stored: bytes) -> Counts:
    return msgspec.msgpack.decode(stored, type=Counts)


def _shown(name: bytes, counts: Counts) -> pb.TokenTotal:
    atespace, _, rest = name.partition(b"/")
    model, labels = msgspec.json.decode(rest)
    total = pb.TokenTotal(atespace=atespace.decode(), model=model, labels=labels)
    total.calls, total.prompt_tokens, total.completion_tokens = counts
    return total
