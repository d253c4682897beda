"""Counts the bytes that reach the store, whoever sends them, from SeaweedFS's own files."""

from __future__ import annotations

from bench.harness import Bench


def bytes_received(bench: Bench) -> int:
    """Its volumes are append-only, so this counts compaction too, and what has since been deleted."""
    return sum(volume.stat().st_size for volume in bench.scratch.rglob("*.dat"))
