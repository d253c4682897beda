"""Sizes, CPU amounts and durations as people write them."""

from __future__ import annotations

import math
import re
from decimal import Decimal

from substrate.errors import InvalidArgument

MAX_PRIORITY = 1000  # And as far below 0.

_NUMBER = r"(?:\d+\.?\d*|\.\d+)"
_QUANTITY = re.compile(rf"\+?({_NUMBER}(?:[eE][-+]?\d{{1,2}})?)\s*([A-Za-z]*)", re.ASCII)
_DURATION_PART = re.compile(rf"({_NUMBER})(ns|us|µs|ms|s|m|h|d)", re.ASCII)
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "B": 1, "k": 1000, "kB": 1000} | {
    letter + suffix: base**power
    for power, letter in enumerate("KMGTP", start=1)
    for suffix, base in (("", 1000), ("B", 1000), ("i", 1024), ("iB", 1024))
}


def parse_size(size: str | int) -> int:
    """Bytes, from a number or a Kubernetes quantity such as `512Mi`."""
    match = _QUANTITY.fullmatch(str(size).strip())
    if match and match[2] in _BYTES and (count := math.ceil(Decimal(match[1]) * _BYTES[match[2]])) < 2**62:
        return count
    raise InvalidArgument(f"{size!r} is not a size: write it like 512Mi, 2Gi or 1000000")


def parse_cpu(cpu: str | float) -> float:
    """Cores, from a number or a Kubernetes quantity such as `500m`."""
    match = _QUANTITY.fullmatch(str(cpu).strip())
    if match and match[2] in ("", "m"):
        return float(match[1]) / (1000 if match[2] else 1)
    raise InvalidArgument(f"{cpu!r} is not an amount of CPU: write it like 2, 0.5 or 500m")


def parse_duration(duration: str | float) -> float:
    """Seconds, from a number of them or a Go duration such as `1h30m`."""
    text = str(duration).strip()
    if re.fullmatch(_NUMBER, text, re.ASCII):
        return float(text)
    if text and not _DURATION_PART.sub("", text):
        return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))
    raise InvalidArgument(f"{duration!r} is not a duration: write it like 90s, 10m or 1h30m")


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
