"""Notices that a fail-over of Redis lost acknowledged writes, and records that in the new primary.

Each client counts its writes in a key of its own. Replication keeps their order, so a primary with a lower
count than the client was told has lost writes: the client's, and all that others made after them.
`substrate.control.maintenance.recovery` is what the leader then does.
"""

from __future__ import annotations

import logging
import math
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from scheduler.records.scripts import KEY
from substrate.storage import keys

log = logging.getLogger(__name__)

Call = Callable[..., Awaitable[Any]]  # Sends one command, and returns its reply.

DELETED = math.inf  # In place of an actor's epoch.
COUNT_SECONDS = 7 * 86400  # How long Redis keeps the count of a client that no longer writes.
REMEMBERED_ACTIVATIONS = 20_000
SKIPPED_TERMS = 1000  # Terms may have been lost too, and no number may be used twice.
_BATCH = 500

# Ends the leader's term and every worker's lease, since both hold state that the records no longer match.
# A loss is reported once, however many clients find it. An empty Redis is refused elsewhere.
_REPORT = f"""
local lost, term, beats = unpack(KEYS)
if redis.call('EXISTS', term) == 0 or redis.call('HGET', lost, 'history') == ARGV[1] then return end
redis.call('HSET', lost, 'history', ARGV[1], 'reason', ARGV[2])
redis.call('HDEL', term, 'token')
redis.call('HINCRBY', term, 'number', {SKIPPED_TERMS})
redis.call('DEL', beats)
"""

_activations: deque[tuple[str, float]] = deque(maxlen=REMEMBERED_ACTIVATIONS)
seen_histories: set[str] = set()  # The replication ids of the primaries that this process has used.


def remember(actor_id: str, epoch: float) -> None:
    """Note that an actor reached this epoch, so that records which say less can be told from the truth."""
    if seen_histories:
        _activations.append((actor_id, epoch))


async def reason(redis: Any) -> str:
    """Why the records cannot be trusted. Empty if no loss is known, or it has been accepted."""
    return str(await redis.hget(keys.LOST_WRITES, "reason") or b"", "utf-8")


async def report(call: Call, history: str) -> None:
    """Record a loss in the primary whose replication id is `history`."""
    known = list(_activations)
    for start in range(0, len(known), _BATCH):
        scored = [word for actor, epoch in known[start : start + _BATCH] for word in (epoch, actor)]
        await call("ZADD", keys.REACHED_EPOCHS, "GT", *scored)
    why = (
        f"Redis lost acknowledged writes in a fail-over, which was noticed at "
        f"{time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime())} UTC. No actor wakes, and only the "
        "administrator's token works, until `ax gc --adopt` accepts the records as they are"
    )
    await call("EVAL", _REPORT, 3, keys.LOST_WRITES, KEY["term"], KEY["beats"], history, why)
    _activations.clear()
    log.error("%s", why)


class Witness:
    """One client's count of its acknowledged writes."""

    def __init__(self) -> None:
        self._key = keys.write_count(secrets.token_hex(8))
        self.counting = (("INCR", self._key), ("EXPIRE", self._key, COUNT_SECONDS))  # To send after a write.
        self._count, self._counted_at = 0, 0.0

    def acknowledge(self, count: int) -> None:
        self._count, self._counted_at = max(self._expected(), count), time.time()

    async def examine(self, call: Call, history: str) -> None:
        """Report a primary that lacks some of our writes. Nothing else may be sent to it before."""
        seen_histories.add(history)
        expected = self._expected()
        if int(await call("GET", self._key) or 0) < expected:
            await report(call, history)
            self._count = 0

    def _expected(self) -> int:
        return self._count if time.time() - self._counted_at < COUNT_SECONDS / 2 else 0
