"""The endpoint's process. The server starts it at the first connection, and passes it the socket."""

from __future__ import annotations

import logging
import os
import socket
import sys
from functools import partial
from pathlib import Path
from typing import Any, cast

import uvicorn

from ax_api.e2b.app import Application
from ax_api.e2b.clients import Clients
from ax_api.e2b.hosts import Upgrade
from ax_api.e2b.keys import Keys
from ax_api.e2b.web import State
from substrate.control.metrics.e2b_requests import E2BRequests
from substrate.system.gc_tuning import collect_less_often
from substrate.system.json_logging import log_as_json

IDLE_SECONDS = 620  # Longer than the SDKs keep an idle connection, so that none is closed as it is reused.


def main() -> None:
    descriptor, counts, log_file, disk_limit, certificate, key = sys.argv[1:]
    log_as_json(Path(log_file))
    logging.captureWarnings(True)
    clients = Clients(os.environ["AX_SERVER"], os.environ.pop("AX_TOKEN"))
    application = Application(
        State(Keys(bytes.fromhex(os.environ.pop("AX_E2B_KEY"))), clients, int(disk_limit)),
        E2BRequests(int(counts)),
    )
    config = uvicorn.Config(
        application,
        loop="uvloop",
        http="httptools",
        ws=cast(Any, partial(Upgrade, application.request_state)),
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=IDLE_SECONDS,
        backlog=4096,
        ssl_certfile=certificate or None,
        ssl_keyfile=key or None,
    )
    collect_less_often()
    uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    main()
