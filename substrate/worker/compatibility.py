"""What a RAM image needs of the worker that restores it."""

from __future__ import annotations

import hashlib
import platform
import re
from pathlib import Path

import msgspec
from redis.asyncio import Redis

from substrate.errors import Incompatible
from substrate.guest import frames
from substrate.storage import keys
from substrate.worker.multiplexer import StoredStreams

# x86 lists the kernel's own mitigations beside the instruction sets, and those change with its upgrades.
_X86_INSTRUCTIONS = re.compile(
    r"sse.*|ssse3|pni|avx.*|amx.*|v?aes|v?pclmulqdq|sha_ni|bmi\d|adx|abm|fma4?|f16c|movbe|popcnt|cx16|gfni"
    r"|rdrand|rdseed|rdpid|rdtscp|xsave.*|fsgsbase|erms|fsrm|clflushopt|clwb|rtm|pku"
)


class SnapshotMeta(msgspec.Struct):
    guest_protocol: int = frames.VERSION
    files_version: int = 0  # As in the spec that the actor ran with.
    streams: StoredStreams | msgspec.UnsetType = msgspec.UNSET


def require_known_guest(meta: bytes) -> None:
    version = msgspec.json.decode(meta, type=SnapshotMeta).guest_protocol
    if version > frames.VERSION:
        raise Incompatible(
            f"its guest speaks protocol {version}, and this release only up to {frames.VERSION}: upgrade"
        )


def cpu_features(cpuinfo: str, machine: str) -> frozenset[str]:
    line = re.search(r"^(flags|Features)\s*:(.*)$", cpuinfo, re.MULTILINE)
    features = line[2].split() if line else []
    return frozenset(
        [machine, *(f for f in features if machine != "x86_64" or _X86_INSTRUCTIONS.fullmatch(f))]
    )


async def cpu_labels(redis: Redis) -> tuple[str, frozenset[str]]:
    """A short label for this CPU, and the labels of all the cluster's CPUs that it has every feature of."""
    own = cpu_features(Path("/proc/cpuinfo").read_text(), platform.machine())
    listed = " ".join(sorted(own))
    label = "cpu:" + hashlib.sha256(listed.encode()).hexdigest()[:8]
    await redis.hset(keys.CPU_FEATURES, label, listed)
    known = msgspec.convert(await redis.hgetall(keys.CPU_FEATURES), dict[bytes, bytes])
    return label, frozenset(
        name.decode() for name, needed in known.items() if set(needed.decode().split()) <= own
    )
