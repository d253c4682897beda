"""Checks callers' input before it enters a record."""

from __future__ import annotations

import math
from typing import Any

import msgspec

from scheduler.actor import Actor, NewActor
from scheduler.errors import Invalid


def require_storable(value: object, shape: Any) -> None:
    """Refuse what would otherwise spoil a whole batch, or be written and never read back."""
    try:
        msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=shape)
    except (msgspec.MsgspecError, TypeError, ValueError, OverflowError) as error:
        raise Invalid(f"this cannot be stored: {error}") from None


def expiry(ttl: float | None, now: float) -> float | None:
    if ttl is not None and not 0 < ttl < math.inf:
        raise Invalid(f"a time to live must be a positive number of seconds, not {ttl}")
    return None if ttl is None else now + ttl


def new_record(new: NewActor, id: str, now: float) -> Actor:
    require_storable(new, NewActor)
    for what, text in (("an atespace", new.atespace), ("a name", new.name)):
        if not text or not text.isprintable():
            raise Invalid(f"{what} must be printable and not empty, unlike {text!r}")
    if new.memory < 0:
        raise Invalid(f"memory cannot be negative, as {new.memory} is")
    needs = frozenset(new.needs)
    return Actor(
        id,
        new.atespace,
        new.name,
        bytes(new.spec),
        new.memory,
        created_at=now,
        kind=new.kind,
        labels=dict(new.labels),
        annotations=dict(new.annotations),
        expires_at=expiry(new.ttl, now),
        suspend_at_expiry=new.suspend_at_expiry,
        snapshot=new.snapshot or None,
        pins=tuple(new.pins),
        needs=frozenset() if new.snapshot else needs,
        ram_needs=needs if new.snapshot else frozenset(),
        needs_timer_wakes=new.needs_timer_wakes,
        priority=new.priority,
    )
