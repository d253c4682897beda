"""Users' annotations: free text on an actor's record, kept apart from ours by a prefix. No I/O."""

from __future__ import annotations

from collections.abc import Mapping

from substrate.errors import InvalidArgument

PREFIX = "user:"
MAX_BYTES = 256 << 10  # Each write of the record carries them.


def check(annotations: Mapping[str, str]) -> dict[str, str]:
    if sum(len(key.encode()) + len(value.encode()) for key, value in annotations.items()) > MAX_BYTES:
        raise InvalidArgument(f"an actor's annotations are over the limit of {MAX_BYTES >> 10} KiB")
    return dict(annotations)


def to_store(given: Mapping[str, str], stored: Mapping[str, str]) -> dict[str, str]:
    """What to merge into a record whose annotations are `stored`."""
    check({key: value for key, value in (shown(stored) | dict(given)).items() if value})
    return {PREFIX + key: value for key, value in given.items()}


def shown(stored: Mapping[str, str]) -> dict[str, str]:
    return {
        key.removeprefix(PREFIX): value for key, value in stored.items() if key.startswith(PREFIX) and value
    }
