"""Ends the TIME-WAIT of closed TCP sockets. No I/O.

A restore starts each one's minute afresh. In an actor that never stays awake so long they pile up, slow down
every save and wake, and at last use up its ports. The state guards against late packets, and a sandbox has
no network to delay any.
"""

from __future__ import annotations

from substrate.worker.sandbox.gvisor.defects.tcp import ENDPOINT
from substrate.worker.sandbox.gvisor.kernel_image import CHUNKED, Edit, KernelImage, Kind

TIME_WAIT, CLOSE = 6, 7
PROTOCOL = "pkg/tcpip/transport/tcp.protocol"


def repairs(image: KernelImage) -> list[Edit]:
    if image.encoding == CHUNKED:  # Release 20240729 builds a new stack, and leaves closed sockets out.
        waiting = image.matching(ENDPOINT, lambda it: it["state"].number == TIME_WAIT and it["closed"].number)
        return [endpoint["state"].replaced(Kind.UINT, CLOSE) for endpoint in waiting]
    # Later ones save the stack, with the length of the wait.
    protocols = image.matching(PROTOCOL, lambda it: it["timeWaitTimeout"].number)
    return [protocol["timeWaitTimeout"].replaced(Kind.NIL) for protocol in protocols]
