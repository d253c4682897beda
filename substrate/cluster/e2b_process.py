"""Runs the E2B endpoint in a process of its own, from the first connection to its port on.

Until then it costs a socket. Its work, such as the encoding of output, stays off the server's event loop.
"""

from __future__ import annotations

import asyncio
import hmac
import logging
import os
import sys
from pathlib import Path

from substrate.cluster.home import Home
from substrate.cluster.listeners import Listeners
from substrate.control.metrics.e2b_requests import E2BRequests
from substrate.model.settings import Settings
from substrate.system.child_process import ChildProcess, inheritable

log = logging.getLogger(__name__)

MODULE = "ax_api.e2b"
POLL_SECONDS = 0.5


async def serve_e2b(
    settings: Settings,
    listeners: Listeners,
    home: Home,
    grpc_socket: Path,
    key: bytes,
    token: str,
    requests: E2BRequests,
) -> None:
    """Serve until cancelled. If the process ends, the next connection starts another."""
    api, router = listeners.plain_addresses
    if settings.embedded:  # It always leads, so calls can skip the API port's relay.
        api = f"unix:{grpc_socket}"
    sealing_key = hmac.digest(key, b"e2b tokens", "sha512").hex()
    env = os.environ | {"AX_SERVER": api, "AX_ROUTER": router, "AX_TOKEN": token, "AX_E2B_KEY": sealing_key}
    log_file = home.log_file.with_name("e2b.log")
    while True:
        await _until_readable(listeners.e2b.fileno())
        with inheritable(listeners.e2b, requests.descriptor) as descriptors:
            arguments = (*descriptors, log_file, settings.disk_limit, settings.tls_cert, settings.tls_key)
            process = ChildProcess(
                [sys.executable, "-P", "-m", MODULE, *map(str, arguments)],
                log=log_file.with_name("e2b-output.log"),
                cwd=home.path,
                env=env,
                descriptors=descriptors,
            )
        try:
            while process.running():
                await asyncio.sleep(POLL_SECONDS)
            log.error("the E2B endpoint ended: %s", process.last_output())
        finally:
            process.stop(0)  # It holds nothing that a grace period could save.


async def _until_readable(descriptor: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)
