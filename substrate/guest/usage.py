"""Reports the memory and disk that a sandbox uses, as its own programs see them."""

from __future__ import annotations

import json
import os

from .channel import Request, Stream


async def report(stream: Stream, request: Request) -> None:
    with open("/proc/meminfo", "rb") as file:
        memory = {words[0]: int(words[1]) << 10 for words in map(bytes.split, file)}
    disk = os.statvfs("/")
    usage = {
        "memory_used": memory[b"MemTotal:"] - memory[b"MemAvailable:"],
        "memory_cached": memory[b"Cached:"],
        "disk_used": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
    }
    await stream.write(json.dumps(usage).encode())
