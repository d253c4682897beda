"""States of TCP connections that a restore would not carry on from. No I/O.

They pass by themselves, as a rule within milliseconds. Only the image can tell: an earlier look leaves a gap.
"""

from __future__ import annotations

from substrate.worker.sandbox.gvisor.kernel_image import CHUNKED, KernelImage, Value

ENDPOINT, SENDER, RECEIVER, QUEUE = (
    f"pkg/tcpip/transport/tcp.{name}" for name in ("Endpoint", "sender", "receiver", "segmentQueue")
)
ESTABLISHED, SYN_SENT, SYN_RECV, FIN_WAIT1, FIN_WAIT2 = 1, 2, 3, 4, 5
RECEIVING = (ESTABLISHED, FIN_WAIT1, FIN_WAIT2)


def problem(image: KernelImage) -> str | None:
    if image.encoding == CHUNKED:  # Release 20240729. The later ones that we accept restore both of these.
        if any(image.matching(ENDPOINT, lambda endpoint: endpoint["state"].number in (SYN_SENT, SYN_RECV))):
            return "a process is still opening a TCP connection"  # The restore would deadlock.
        if _has_queued_segment(image):
            return "a TCP segment is still being delivered"  # Nothing would take it off the queue.
    if _awaits_retransmission(image):
        return "a TCP connection is waiting to send lost data again"  # No release restores that timer.
    return None


def _has_queued_segment(image: KernelImage) -> bool:
    owners = {queue["ep"].target for queue in image.matching(QUEUE, _is_filled)}
    waiting = image.matching(ENDPOINT, lambda it: it.object_id in owners and it["state"].number in RECEIVING)
    return bool(owners) and any(waiting)


def _is_filled(queue: Value) -> bool:
    return bool(queue["list"]["head"].target and queue["ep"].target)


def _awaits_retransmission(image: KernelImage) -> bool:
    """Whether a connection would stall after a restore. Both ends of each are in the sandbox."""
    senders = {sender["ep"].target: sender for sender in image.matching(SENDER, _needs_timer)}
    if not senders:
        return False
    peers = {_ports(each)[::-1]: each for each in image.matching(ENDPOINT, _would_stay_silent)}
    received = {each["ep"].target: _next_expected(each) for each in image.matching(RECEIVER, _next_expected)}

    def is_stalled(endpoint: Value) -> bool:
        sender, peer = senders.get(endpoint.object_id), peers.get(_ports(endpoint))
        if not sender or not peer:
            return False
        # If only an acknowledgement was lost, the next write starts the timer.
        all_arrived = received.get(peer.object_id, 0) == sender["TCPSenderState"]["SndNxt"].number
        return not all_arrived or bool(sender["writeNext"].target)

    return any(image.matching(ENDPOINT, is_stalled))


def _needs_timer(sender: Value) -> bool:
    """Whether a connection has data that is not acknowledged, or that waits for a closed window."""
    state = sender["TCPSenderState"]
    unacknowledged = state["SndUna"].number != state["SndNxt"].number
    return bool(
        (unacknowledged or (not state["SndWnd"].number and sender["writeNext"].target))
        and sender["ep"].target
    )


def _would_stay_silent(endpoint: Value) -> bool:
    """Whether a receiver has room, and so would send no window update to restart its sender."""
    if endpoint["state"].number not in RECEIVING or not all(_ports(endpoint)):
        return False
    size = endpoint["ops"]["receiveBufferSize"]["value"].number
    free = size - endpoint["rcvMemUsed"]["value"].number
    window = min(free // 2, size // 2 - endpoint["TCPRcvBufState"]["RcvBufUsed"].number)
    return window >= min(endpoint["amss"].number, size // 4)


def _next_expected(receiver: Value) -> int:
    return receiver["ep"].target and receiver["TCPReceiverState"]["RcvNxt"].number


def _ports(endpoint: Value) -> tuple[int, ...]:
    id = endpoint["TransportEndpointInfo"]["ID"]
    return id["LocalPort"].number, id["RemotePort"].number
