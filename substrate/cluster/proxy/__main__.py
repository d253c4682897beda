"""A proxy's process. Its arguments are descriptors: a socket to its parent, and then the router's."""

from __future__ import annotations

import asyncio
import logging
import os
import resource
import signal
import socket
import sys
from pathlib import Path

import msgspec
import uvloop

from substrate.cluster.proxy.config import ProxyConfig
from substrate.cluster.proxy.process import Proxy, in_memory
from substrate.model.error_mapping import as_user_error
from substrate.proxy.outbound.own_ports import mark_own_process
from substrate.storage.backend import connect_redis
from substrate.system.gc_tuning import collect_less_often, keep_no_large_buffers
from substrate.system.json_logging import log_as_json
from substrate.worker.watchdog import exit_when_stuck

log = logging.getLogger("substrate.cluster.proxy")


async def serve(config: ProxyConfig, control: socket.socket, routers: list[socket.socket]) -> None:
    exit_when_stuck(asyncio.get_running_loop())
    await Proxy(config, await connect_redis(config.redis_url), routers).run(control)


def main() -> None:
    control, *routers = (socket.socket(fileno=int(each)) for each in sys.argv[1:])
    with control.makefile("rb") as lines:
        config = msgspec.json.decode(lines.readline(), type=ProxyConfig)
    if config.embedded:  # A service manager signals every process, but the server must suspend actors first.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if config.authorities:
        os.environ["SSL_CERT_FILE"] = in_memory(config.authorities)
    mark_own_process()
    log_as_json(Path(config.log_file))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    collect_less_often()
    keep_no_large_buffers()
    try:
        uvloop.new_event_loop().run_until_complete(serve(config, control, routers))
    except Exception as error:
        log.exception("the proxy failed")
        print(as_user_error(error) or repr(error), flush=True)
        os._exit(1)
    os._exit(0)  # Without waiting for threads, such as that of a slow name look-up.


if __name__ == "__main__":
    main()
